"""Keep a GPU from new jobs while a worker that was given up on may still be on it.

Several may have shared it, so it returns only when all of them are gone. Each change is one
statement, since an admin may lift the quarantine at any moment.
"""

from django.db.models import F, QuerySet, TextField, Value
from django.db.models.functions import Concat, Replace, Trim

from portal.cluster.models import Gpu
from portal.core.prepared import prepared
from portal.jobs.models import Worker


def impose(worker: Worker) -> int:
    """Returns the number of its GPUs."""
    keys = Concat(F("quarantined_for"), Value(f" {worker.key}"), output_field=TextField())
    return Gpu.objects.filter(claims__worker=worker).update(quarantined_for=Trim(keys))


def lift_for_those_gone() -> None:
    """Their agents have confirmed it at last."""
    if not (keys := {key for each in _quarantined_for() for key in each.split()}):
        return
    gone = Worker.objects.filter(key__in=keys, ended_at__isnull=False)
    for pk, key in gone.values_list("pk", "key"):
        rest = Replace(F("quarantined_for"), Value(key), output_field=TextField())
        Gpu.objects.filter(claims__worker=pk).update(quarantined_for=Trim(rest))


@prepared
def _quarantined_for() -> QuerySet[Gpu, str]:
    return Gpu.objects.exclude(quarantined_for="").values_list("quarantined_for", flat=True)
