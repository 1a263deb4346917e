"""Caps on the GPUs that a team or a user holds at once. A spent budget is a cap of 0."""

from collections import defaultdict
from collections.abc import Iterable

from scheduler import wording
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Reason, Slots, Snapshot, Team, User, gpu_thousandths
from scheduler.placement.cluster import ANY, index
from scheduler.placement.holdings import by_kind

UNLIMITED = 1 << 40

_Holder = tuple[str, str]  # "team" or "user", and the name


class Quotas:
    """Counts thousandths of a GPU by holder and kind: a GPU type, or ANY for the total."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._caps: dict[tuple[_Holder, str], int] = {}
        self._spent: set[_Holder] = set()
        for name, team in snapshot.teams.items():
            if team.max_gpus is not None or team.max_by_type or team.out_of_budget:
                self._note(("team", name), team.max_gpus, team)
        for name in {*snapshot.user_caps, *snapshot.users}:
            self._note(("user", name), snapshot.user_caps.get(name), snapshot.user(name))
        self._held: dict[tuple[_Holder, str], int] = defaultdict(int)
        self.in_force = bool(self._caps)
        self.by_type = any(kind for _, kind in self._caps)
        self._cluster = index(snapshot.nodes) if self.by_type else None
        self._capped = capped = {name for (_, name), _ in self._caps}
        for run in snapshot.running if capped else ():
            if run.job.team in capped or run.job.user in capped:  # no other count is ever read
                self.add(run.job, run.slots, 1)

    def _note(self, holder: _Holder, cap: int | None, limits: Team | User) -> None:
        self._caps.update({(holder, kind): n * WHOLE_GPU for kind, n in limits.max_by_type.items()})
        if limits.out_of_budget:
            self._spent.add(holder)
            self._caps[holder, ANY] = 0
        elif cap is not None:
            self._caps[holder, ANY] = cap * WHOLE_GPU

    def add(self, job: Job, slots: Slots, sign: int) -> None:
        for kind, amount in self._counts(slots).items() if self.in_force else ():
            for holder in _holders(job):
                self._held[holder, kind] += sign * amount

    def room(self, job: Job, kind: str = ANY) -> int:
        """How much more of this kind the job's team and owner may hold."""
        room = UNLIMITED
        is_capped = job.team in self._capped or job.user in self._capped
        for holder in _holders(job) if is_capped else ():
            if (cap := self._caps.get((holder, kind))) is not None:
                room = min(room, cap - self._held[holder, kind])
        return max(room, 0)

    def permits(self, job: Job, amount: int, gpu_type: str) -> bool:
        return amount <= self.room(job) and (not self.by_type or amount <= self.room(job, gpu_type))

    def allows(self, job: Job, slots: Slots) -> bool:
        counts = self._counts(slots).items() if self.in_force else ()
        return all(amount <= self.room(job, kind) for kind, amount in counts)

    def refusal(self, job: Job, amount: int, kind: str = ANY) -> Reason | None:
        """The limit that so much more of this kind would break."""
        is_capped = job.team in self._capped or job.user in self._capped
        for holder in _holders(job) if is_capped and amount else ():
            held, cap = self._held[holder, kind], self._caps.get((holder, kind), UNLIMITED)
            if held + amount > cap:
                return self._reason(holder, kind, amount)
        return None

    def refusal_on_every(self, job: Job, placements: Iterable[Slots]) -> Reason | None:
        """If every placement breaks a cap, the cap that the first one breaks."""
        broken = [
            [
                no
                for kind, amount in self._counts(slots).items()
                if (no := self.refusal(job, amount, kind))
            ]
            for slots in placements
        ]
        return broken[0][0] if broken and all(broken) else None

    def _reason(self, holder: _Holder, kind: str, amount: int) -> Reason:
        code, who = f"{holder[0]}_cap", f"{holder[0].title()} {holder[1]}"
        if holder in self._spent and not kind:
            return Reason(
                "budget_spent",
                f"{who} has spent 100% of this month's budget. "
                "GPU jobs start again next month, or once an admin raises it.",
            )
        held, cap = wording.figure(self._held[holder, kind]), self._caps[holder, kind]
        limit, needs = wording.amount(cap, f"{kind} GPU".strip()), wording.figure(amount)
        if amount > cap:
            return Reason(
                code,
                f"{who} may hold at most {limit}, and this job needs {needs}. "
                + (f"Ask for {wording.figure(cap)} or fewer, or ask" if cap else "Ask")
                + " an admin to raise the cap.",
            )
        return Reason(
            code, f"{who} holds {held} of its cap of {limit}; this job needs {needs} more."
        )

    def _counts(self, slots: Slots) -> dict[str, int]:
        if self._cluster is None:
            return {ANY: gpu_thousandths(slots)}
        return dict(reversed(by_kind(self._cluster, slots)))  # a type's cap is named first


def _holders(job: Job) -> tuple[_Holder, _Holder]:
    return ("team", job.team), ("user", job.user)
