"""Take a faulty GPU or node out of service, and notify admins and its jobs' owners once."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from portal.cluster import services as inventory
from portal.cluster.models import Gpu, Node
from portal.jobs.models import Job, Worker
from portal.notifications import services as notices

JUST_ENDED = timedelta(seconds=15)  # a fault often kills the job before its sample arrives


@transaction.atomic
def take_out(device: Gpu | Node, fault: str) -> None:
    if inventory.mark_faulty(device, fault):
        _notify([device], f"{device} is out of service", fault)


def tell_of_missing(gpus: list[Gpu]) -> None:
    if gpus:
        which = f"GPU {', '.join(str(gpu.index) for gpu in gpus)} of {gpus[0].node}"
        _notify(gpus, f"{which} stopped answering", "It is out of service until it answers again.")


def tell_of_not_ready(gpus: list[Gpu]) -> None:
    if gpus:
        indices = dict.fromkeys(str(gpu.index) for gpu in gpus)
        title = f"GPU {', '.join(indices)} of {gpus[0].node} cannot take new jobs"
        notices.alert_admins(title, f"{gpus[0].not_ready} The node's doctor has the remedy.")


def jobs_on(devices: Iterable[Gpu | Node]) -> list[Job]:
    """The jobs that are on these devices, or were until a moment ago."""
    there = Q(claims__gpu__in=[each for each in devices if isinstance(each, Gpu)])
    there |= Q(node__in=[each for each in devices if isinstance(each, Node)])
    workers = _recent_workers().filter(there)
    return list(Job.objects.filter(pk__in=workers.values("attempt__job")).select_related("owner"))


def jobs_at(gpu: Gpu, moment: datetime) -> list[Job]:
    """Those that ran on it then. By now, a job that crashed has made way for the next."""
    workers = _recent_workers().filter(claims__gpu=gpu, started_at__lte=moment)
    found = list(workers.select_related("attempt__job").order_by("started_at"))
    running = [each for each in found if not each.ended_at or each.ended_at >= moment]
    return [each.attempt.job for each in running or found[-1:]]  # the driver may tell it late


def _recent_workers() -> QuerySet[Worker]:
    recent = Q(released_at=None) | Q(released_at__gt=timezone.now() - JUST_ENDED)
    return Worker.objects.filter(recent)


def _notify(devices: Iterable[Gpu | Node], title: str, text: str) -> None:
    notices.alert_admins(title, text)
    for job in jobs_on(devices):
        fate = "is queued again" if job.resources.interruptible else "runs on, as far as it can"
        outcome = "" if job.has_ended else f" The job {fate}."
        notices.alert_owner(job, "met a hardware fault", f"{title}. {text}{outcome}")
