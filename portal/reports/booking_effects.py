"""Whom each reservation or maintenance holds up, and what it promises but cannot give."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils import timezone

from portal.backends import base as backends
from portal.cluster import queries as inventory
from portal.cluster.models import ClusterOptions, Gpu, NodeState
from portal.people.models import Team
from portal.scheduling import snapshot
from portal.scheduling.bookings import queries
from portal.scheduling.bookings.models import Booking
from scheduler import model, wording
from scheduler.fairness.bookings import LAST_DAYS, BookingWindows, may_overrun
from scheduler.placement.cluster import index
from scheduler.placement.options import option_finder

MOST_NAMED = 5


@dataclass(frozen=True)
class Effects:
    row: Booking
    window: model.BookingWindow
    is_near: bool  # its last days have begun, or it has
    waiting: Sequence[model.Job] = ()  # queued, and kept off what it has
    running: Sequence[model.Job] = ()  # may still run there when it begins; nothing stops them
    warnings: Sequence[str] = ()  # why its team would not get all that it was promised

    @property
    def last_days_from(self) -> datetime:
        return self.row.starts_at - timedelta(days=LAST_DAYS)

    @property
    def overrunning(self) -> list[model.Job]:
        """Those worth a warning: far ahead, a job with no limit will most likely have ended."""
        return [job for job in self.running if self.is_near or job.has_own_limit]

    @property
    def held_up(self) -> list[str]:
        """In sentences, for whoever books it."""
        sentences = []
        if self.waiting:
            sentences.append(f"It holds up {_whose(self.waiting, 'waiting job')}.")
        if self.overrunning:
            sentences.append(
                f"{_whose(self.overrunning, 'running job')} may still be there when it begins. "
                "The owners are told, and nothing stops such a job by itself."
            )
        return sentences


def of(rows: Iterable[Booking]) -> list[Effects]:
    """As things are now. One that has ended has none."""
    if not (rows := list(rows)):
        return []
    now, zone = timezone.now(), ClusterOptions.current().zone
    state, _ = snapshot.load(inventory.current_nodes(), now, usage={}, with_speeds=False)
    windows, unplaced = BookingWindows(state, snapshot.policy().min_run_s), backends.queued(now)
    runs = [run for run in state.running if run.job.id not in unplaced]
    barred = [(job, {window.label for window in windows.barring(job)}) for job in state.queue]
    found = []
    for row in rows:
        window = queries.as_window(row, zone)
        if row.ends_at <= now:
            found.append(Effects(row, window, is_near=False))
            continue
        kept_off = [job for job, labels in barred if window.label in labels]
        requests = {job.request for job in kept_off}
        wanting = {request for request in requests if _could_use(request, window, state)}
        found.append(
            Effects(
                row,
                window,
                is_near=row.starts_at - now <= timedelta(days=LAST_DAYS),
                waiting=[job for job in kept_off if job.request in wanting],
                running=[run.job for run in runs if may_overrun(run, window)],
                warnings=[*_missing(row), *_above_caps(row, row.team)] if row.team else (),
            )
        )
    return found


def coming(now: datetime) -> list[Effects]:
    return of(queries.all_coming(now))


def _could_use(request: model.Request, window: model.BookingWindow, state: model.Snapshot) -> bool:
    """Whether the window has something that suits it, on a node that is large enough."""
    cluster = index(state.nodes)
    if not (shapes := option_finder(cluster).shapes(request)):
        return False
    part = 1 if request.distributed else shapes[-1].gpus // (shapes[-1].nodes or 1)
    for node in cluster.each(cluster.nodes_of(window.gpus) | cluster.mask(window.nodes)):
        suitable = {gpu.uuid for gpu in node.gpus if request.most and request.accepts(gpu)}
        has_gpus = len(suitable) >= part and not suitable.isdisjoint(window.gpus)
        if request.may_use(node) and (has_gpus if request.least else node.name in window.nodes):
            return True
    return False


def _missing(row: Booking) -> Iterator[str]:
    gpus = row.all_gpus
    if (gone := row.promised_gpus - len(gpus)) > 0:
        promised = wording.count(row.promised_gpus, "GPU")
        yield f"Of its {promised}, {wording.are(gone)} no longer there."
    for node in {*row.nodes.all(), *(gpu.node for gpu in row.gpus.all())}:
        if node.retired_at:
            yield f"{node} has been retired."
    if out := [f"{gpu} {trouble}" for gpu in gpus if (trouble := _trouble(gpu))]:
        booked = wording.count(len(gpus), "GPU")
        yield f"Of its {booked}, {wording.are(len(out))} out of service now: {_some(out)}."


def _trouble(gpu: Gpu) -> str:
    troubles = {
        "is faulty": gpu.fault or gpu.missing_since or gpu.quarantined_for,
        "is drained": gpu.drain_reason,
        "is used outside the portal": gpu.outsiders,
        "is on a node that takes no jobs": gpu.node.is_out,
        "is not ready": gpu.not_ready,
        "is on a silent node": gpu.node.state == NodeState.SILENT,
    }
    return next((text for text, applies in troubles.items() if applies), "")


def _above_caps(row: Booking, team: Team) -> Iterator[str]:
    types = Counter(gpu.type for gpu in row.all_gpus)
    caps = [("GPU", team.max_gpus, types.total())]
    caps += [(f"{kind} GPU", team.max_by_type.get(kind), gpus) for kind, gpus in types.items()]
    for noun, cap, gpus in caps:
        if cap is not None and gpus > cap:
            yield (
                f"Team {team} may hold at most {wording.count(cap, noun)}, so it cannot use all "
                f"{gpus} unless its cap is raised."
            )


def _whose(jobs: Sequence[model.Job], noun: str) -> str:
    return f"{wording.count(len(jobs), noun)} (of {_some(sorted({job.user for job in jobs}))})"


def _some(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
