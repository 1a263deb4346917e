"""Reading jobs, for pages, REST and reports."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import django_filters
from django.core.exceptions import ValidationError
from django.db.models import Count, Exists, OuterRef, Prefetch, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.http import QueryDict
from django_filters.utils import translate_validation

from portal.cluster.models import ClusterOptions
from portal.cluster.options import zone_named
from portal.core.prepared import prepared
from portal.core.validation import refuse_unknown
from portal.jobs import external_jobs
from portal.jobs.models import Attempt, GpuClaim, Job, Outcome, State, Worker
from portal.jobs.search import MOST_CHARACTERS, Search, validate_words
from portal.people.models import User

# Into lists: filling a related manager costs a query's building for each row.
ATTEMPTS, _WORKERS, _CLAIMS = (
    Prefetch(path, rows, to_attr=f"all_{path.rpartition('__')[2]}")
    for path, rows in (
        ("attempts", Attempt.objects.select_related(*external_jobs.relations())),
        ("all_attempts__workers", Worker.objects.select_related("node")),
        ("all_attempts__all_workers__claims", GpuClaim.objects.select_related("gpu")),
    )
)
_FAILURES = ("signal", "host_memory", "gpu_memory", "launch_error", "lost", "lease")


def with_placements() -> QuerySet[Job]:
    """In a fixed number of queries, however many jobs."""
    jobs = Job.objects.select_related("owner", "team", "snapshot", "sweep", "estimate")
    return jobs.prefetch_related("parent__snapshot", ATTEMPTS, _WORKERS, _CLAIMS)


def waiting() -> QuerySet[Job]:
    """The longest in line first, with a sweep in place of its tasks."""
    queued = Q(state=State.QUEUED) | Q(pk__in=_running_sweeps_that_wait())
    return Job.objects.filter(queued, parent=None).order_by(
        Coalesce("queued_at", "submitted_at"), "id"
    )


@prepared
def _running_sweeps_that_wait() -> QuerySet[Job, int]:
    has_waiting_task = Exists(Job.objects.filter(parent=OuterRef("pk"), state=State.QUEUED))
    sweeps = Job.objects.filter(has_waiting_task, is_sweep=True, state=State.RUNNING)
    return sweeps.order_by().values_list("pk", flat=True)


@prepared
def workers_of(attempt: int) -> QuerySet[Worker]:
    return Worker.objects.filter(attempt=attempt).select_related("node")


def find_worker(job: Job, attempt: int | None, rank: int) -> Worker | None:
    """Of the latest attempt, unless one is named."""
    attempts = job.attempts.all() if attempt is None else job.attempts.filter(number=attempt)
    chosen = attempts.last()
    return chosen.workers.filter(rank=rank).first() if chosen else None


def first_to_fail(attempt: Attempt) -> Worker | None:
    """The worker whose log has the cause. Its peers were stopped, or failed for want of it."""
    if attempt.outcome in (Outcome.SUCCEEDED, Outcome.CANCELLED, Outcome.PREEMPTED):
        return None
    failures = [(at, w.rank, w) for w in attempt.all_workers if (at := _failed_at(w))]
    return min(failures)[2] if failures else None


def _failed_at(worker: Worker) -> datetime | None:
    if worker.cause in _FAILURES or (worker.cause == "exit" and worker.exit_code):
        return worker.ending_at or worker.ended_at
    if not worker.cause and worker.lease_ended_at:
        return worker.leased_at
    return None


class ByHolder(NamedTuple):
    """A count by the id of each team and of each user."""

    team: Counter[int]
    owner: Counter[int]


def queued_jobs() -> ByHolder:
    jobs = Job.objects.filter(state=State.QUEUED, is_sweep=False).order_by()
    queued = ByHolder(Counter(), Counter())
    for team, owner, number in jobs.values_list("team", "owner").annotate(Count("id")):
        queued.team[team] += number
        queued.owner[owner] += number
    return queued


def matching(user: User, filters: Mapping[str, Any]) -> QuerySet[Job]:
    """The jobs that a list with these filters shows to `user`. A bad filter raises."""
    refuse_unknown(filters, JobFilter.base_filters, "filter")
    if not isinstance(filters, QueryDict) and isinstance(filters.get("state"), str):
        filters = {**filters, "state": [filters["state"]]}
    found = JobFilter(filters, Job.objects.all(), searcher=user)
    if not found.is_valid():
        raise translate_validation(found.errors)
    jobs: QuerySet[Job] = found.qs
    return jobs


def _validate_zone(name: str) -> None:
    if not zone_named(name):
        raise ValidationError("Name a zone such as Europe/Paris, or UTC.")


class JobFilter(django_filters.FilterSet):  # type: ignore[misc]
    """Only by what the searcher sees, or a filter would give the rest away."""

    state = django_filters.MultipleChoiceFilter(choices=State.choices, distinct=False)
    owner = django_filters.CharFilter(label="Owner username", method="of_owner")
    team = django_filters.CharFilter("team__name")
    name = django_filters.CharFilter("given_name")
    node = django_filters.CharFilter(method="on_node")
    parent = django_filters.NumberFilter(
        label="The tasks of this sweep", decimal_places=0, max_digits=18
    )
    task_index = django_filters.NumberFilter(decimal_places=0, max_digits=9)
    top_level = django_filters.BooleanFilter("parent", "isnull", label="Without sweeps' tasks")
    # These come last, since they work on what the others have left.
    search = django_filters.CharFilter(
        method="by_words",
        label="Ids, days, and parts of names, owners, and your own commands and grid values",
        max_length=MOST_CHARACTERS,
        validators=[validate_words],
    )
    time_zone = django_filters.CharFilter(
        method=lambda jobs, *_: jobs,
        label="Of the days in `search`. Default: the cluster's",
        validators=[_validate_zone],
    )
    fold_sweeps = django_filters.BooleanFilter(
        method="folded", label="Without the tasks of a sweep that is listed itself"
    )

    def __init__(self, *args: Any, searcher: User | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self.searcher = searcher or self.request.user

    def of_owner(self, jobs: QuerySet[Job], _name: str, username: str) -> QuerySet[Job]:
        """With a join, PostgreSQL would read everybody's jobs until it had a page of these."""
        return jobs.filter(owner=Subquery(User.objects.filter(username=username).values("pk")))

    def on_node(self, jobs: QuerySet[Job], _name: str, node: str) -> Any:
        return jobs.filter(pk__in=Worker.objects.filter(node__name=node).values("attempt__job"))

    def by_words(self, jobs: QuerySet[Job], _name: str, text: str) -> QuerySet[Job]:
        given = self.form.cleaned_data
        named = zone_named(given["time_zone"])
        zone = ZoneInfo(named) if named else ClusterOptions.current().zone
        return Search(self.searcher, zone, one_owner=given["owner"]).among(jobs, text)

    def folded(self, jobs: QuerySet[Job], _name: str, fold: bool) -> QuerySet[Job]:
        return jobs.exclude(parent__in=jobs.filter(is_sweep=True).values("pk")) if fold else jobs
