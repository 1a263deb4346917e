"""The limits that bind at submission. Those on GPUs held are the scheduler's."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from django.conf import settings
from django.db.models import QuerySet
from rest_framework.serializers import ValidationError

from gpuyard.units import format_duration
from portal.cluster.models import ClusterOptions
from portal.jobs import default_queue_limits
from portal.jobs.models import Job, State
from portal.people.models import Team, User
from scheduler import wording


def apply_longest_run(values: dict[str, Any], owner: User, team: Team) -> None:
    """The shortest that applies is also the default."""
    rules = [(settings.MAX_TIME_LIMIT_S, "Jobs here"), (owner.max_time_limit_s, "Your jobs")]
    rules += [(team.max_time_limit_s, f"Jobs of team {team}")]
    if values.get("interactive"):
        rules += [(ClusterOptions.current().max_interactive_s, "Interactive jobs")]
    if found := [(limit_s, whose) for limit_s, whose in rules if limit_s]:
        longest, whose = min(found)
        limit = values.setdefault("time_limit_s", longest)
        if limit is None or limit > longest:
            text = f"{whose} may run for at most {longest:,} s ({format_duration(longest)})."
            raise ValidationError({"time_limit_s": [text]})


def queued(holder: User | Team) -> QuerySet[Job]:
    return holder.jobs.filter(state=State.QUEUED, parent=None)


def check_queue(job: Job, lock: bool = False) -> None:
    """With `lock`, as `take_room`."""
    if lock:
        take_room([job])
    else:
        _check_quotas([job], lock)


def take_room(jobs: Sequence[Job]) -> None:
    """For one owner's, in the transaction that stores them, so two requests cannot both pass."""
    default_queue_limits.take_room(jobs)
    _check_quotas(jobs, lock=True)


def _check_quotas(jobs: Sequence[Job], lock: bool) -> None:
    own = [job.pk for job in jobs if job.pk]
    for holder, most, coming in _queue_limits(jobs):
        if lock:
            holder._meta.model._base_manager.select_for_update(no_key=True).get(pk=holder.pk)
        room = most - queued(holder).exclude(pk__in=own).count()
        if coming > room:
            who = f"Team {holder}" if isinstance(holder, Team) else "You"
            text = (
                f"{who} may have at most {wording.count(most, 'job')} in the queue"
                f"{default_queue_limits.shortfall(room, coming)}. "
                "Wait for one to start, cancel one, or submit a sweep, which counts as one."
            )
            raise ValidationError({"non_field_errors": [text]}, code="queue_full")


def has_queue_limit(job: Job) -> bool:
    return any(_queue_limits([job]))


def _queue_limits(jobs: Sequence[Job]) -> Iterator[tuple[User | Team, int, int]]:
    """With how many of the jobs each is for. In the order in which the tick locks them."""
    owner, by_team = jobs[0].owner, Counter(job.team.name for job in jobs)
    if owner.max_queued_jobs is not None:
        yield owner, owner.max_queued_jobs, len(jobs)
    limited = {job.team.name: job.team for job in jobs if job.team.max_queued_jobs is not None}
    # Only the database knows how it sorts names.
    for team in Team.objects.filter(name__in=limited) if len(limited) > 1 else limited.values():
        if team.max_queued_jobs is not None:
            yield team, team.max_queued_jobs, by_team[team.name]
