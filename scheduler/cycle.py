"""One round of scheduling."""

from scheduler import admission, explain, fairshare
from scheduler.ledger import Ledger
from scheduler.model import Job, Placement, Plan, Policy, Reason, Request, Snapshot
from scheduler.placement import Shape, Shapes, place
from scheduler.quota import Quotas


def decide(snapshot: Snapshot, policy: Policy) -> Plan:
    """Which queued jobs start where, and why each of the others waits."""
    cycle = _Cycle(snapshot)
    starts, left = [], []
    for job in fairshare.turns(snapshot, policy, cycle.quotas):
        if placement := cycle.start(job):
            starts.append(placement)
        else:
            left.append(job)
    # Reasons come last, so that their numbers describe the cluster as the plan leaves it.
    return Plan(tuple(starts), {job.id: cycle.reason(job) for job in left})


class _Cycle:
    def __init__(self, snapshot: Snapshot) -> None:
        self.quotas = Quotas(snapshot)
        self._free = Ledger.free(snapshot)
        self._working = Ledger.working(snapshot.nodes)
        self._shapes = Shapes(Ledger.installed(snapshot.nodes))
        # Room only shrinks within a round, so what did not fit once will not fit again.
        self._no_room: set[tuple[Request, Shape]] = set()
        self._reasons: dict[Request, Reason] = {}

    def start(self, job: Job) -> Placement | None:
        for shape in self._shapes.of(job.request):
            if (job.request, shape) in self._no_room:
                continue
            if self.quotas.refusal(job.team, job.user, shape.gpus):
                continue
            if slots := place(job.request, shape, self._free):
                placement = Placement(job.id, job.team, job.user, slots)
                self._free.take(placement)
                self.quotas.take(placement)
                return placement
            self._no_room.add((job.request, shape))
        return None

    def reason(self, job: Job) -> Reason:
        shapes = self._shapes.of(job.request)
        if shapes and (cap := self.quotas.refusal(job.team, job.user, shapes[-1].gpus)):
            return cap
        if job.request not in self._reasons:
            self._reasons[job.request] = self._why_no_room(job.request, shapes)
        return self._reasons[job.request]

    def _why_no_room(self, request: Request, shapes: list[Shape]) -> Reason:
        installed = self._shapes.installed
        if not shapes:
            cause = admission.misfit(request, min(request.gpu_counts), installed)
            return Reason("no_longer_fits", f"The cluster has changed. {cause.text}")
        return explain.why_no_room(request, shapes[-1], self._free, self._working, installed)
