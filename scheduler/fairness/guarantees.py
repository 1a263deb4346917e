"""Guarantees: what each team is owed, which runs borrow it, and which jobs may borrow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from scheduler.fairness.bookings import BookingWindows
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Policy, Run, Slots, Snapshot
from scheduler.placement.cluster import ANY, Cluster
from scheduler.placement.holdings import Tally, by_kind, holdings, is_firm

_Key = tuple[str, str]  # team and kind


class _Count:
    """Thousandths of a GPU by team and kind.

    What shares leave of a GPU is of no use to a whole job, so it counts as theirs too. Where teams
    share a GPU, it counts for the one with the largest guarantee.
    """

    def __init__(self, cluster: Cluster, due: Tally[_Key]) -> None:
        self._cluster, self._due = cluster, due
        self.of: Tally[_Key] = Tally()
        self.beyond: Tally[str] = Tally()  # by kind, what all teams hold beyond their guarantees
        self.shared: dict[str, Tally[str]] = defaultdict(Tally)  # by UUID and team

    def change(self, team: str, kind: str, by: int) -> None:
        had, due = self.of[team, kind], self._due[team, kind]
        self.of[team, kind] = had + by
        self.beyond[kind] += max(had + by, due) - max(had, due)

    def add(self, team: str, slots: Slots, sign: int) -> None:
        for kind, amount in by_kind(self._cluster, slots):
            self.change(team, kind, sign * amount)
        for slot in slots:
            for uuid in slot.gpus if slot.share < WHOLE_GPU else ():
                self._count_rest(uuid, -1)
                self.shared[uuid][team] += sign * slot.share
                self._count_rest(uuid, 1)

    def begin(self, amounts: Mapping[_Key, int], shared_runs: Iterable[Run]) -> None:
        """Count the running jobs. `amounts` is what they hold themselves."""
        for key, amount in amounts.items():
            self.change(*key, amount)
        for run in shared_runs:
            if 0 < run.thousandths < WHOLE_GPU:
                shares, team = self.shared[run.slots[0].gpus[0]], run.job.team
                shares[team] = shares.get(team, 0) + run.thousandths
        rests: dict[_Key, int] = defaultdict(int)
        for uuid, shares in self.shared.items():
            if (rest := WHOLE_GPU - sum(shares.values())) > 0:
                rests[self._keeper(shares), self._cluster.type_of.get(uuid, ANY)] += rest
        for (team, gpu_type), rest in rests.items():
            for kind in {ANY, gpu_type}:
                self.change(team, kind, rest)

    def _count_rest(self, uuid: str, sign: int) -> None:
        shares = self.shared[uuid]
        if any(shares.values()):
            team, rest = self._keeper(shares), max(WHOLE_GPU - sum(shares.values()), 0)
            for kind in {ANY, self._cluster.type_of.get(uuid, ANY)}:
                self.change(team, kind, sign * rest)

    def _keeper(self, shares: Mapping[str, int]) -> str:
        """The team for which the rest of a shared GPU counts."""
        if len(shares) == 1:
            return next(iter(shares))
        return max((self._due[team, ANY], team) for team, share in shares.items() if share)[1]


class Guarantees:
    """Counts thousandths of a GPU by team and kind. A kind is a GPU type, or ANY for the total.

    A job is firm if its GPUs cannot be taken back soon: it may not be preempted, and is not short.
    Firm jobs may hold their own team's guarantee and the GPUs that nobody is guaranteed, but never
    borrow.
    """

    def __init__(self, snapshot: Snapshot, policy: Policy, cluster: Cluster) -> None:
        self._snapshot, self._short_s, self._cluster = snapshot, policy.short_s, cluster
        self._due = _due(snapshot, cluster) if policy.name == "default" else Tally()
        self.in_force = bool(self._due)
        self._unpromised = {
            kind: (cluster.working[kind] if kind else cluster.gpus) * WHOLE_GPU
            for _, kind in sorted(self._due, key=lambda key: key[1])
        }
        for (_, kind), amount in self._due.items():
            self._unpromised[kind] -= amount
        self._held, self._firm = _Count(cluster, self._due), _Count(cluster, self._due)
        if self.in_force:
            running = holdings(cluster, snapshot.running, policy.short_s)
            runs = snapshot.running if running.shared else ()
            shared = [run for run in runs if run.job.request.is_shared and not run.stopping]
            self._held.begin(running.of_team, shared)
            self._firm.begin(running.firm, (run for run in shared if self.is_firm(run.job)))

    def is_firm(self, job: Job) -> bool:
        return is_firm(job, self._short_s)

    def add(self, job: Job, slots: Slots, sign: int) -> None:
        if self.in_force:
            self._held.add(job.team, slots, sign)
            if self.is_firm(job):
                self._firm.add(job.team, slots, sign)

    def barring(self, job: Job, amount: int, gpu_type: str) -> str | None:
        """The kind of GPU that this firm job would take from another team's guarantee, if any.

        For a share, it depends on the card too, so only `barring_on` has the last word.
        """
        if not self.in_force or not amount or not self.is_firm(job):
            return None
        if job.request.is_shared and any(self._begun()):
            return None
        return self._lacking(job.team, max(amount, WHOLE_GPU), gpu_type)

    def barring_on(self, job: Job, slots: Slots) -> str | None:
        """As `barring`, for these very slots."""
        if not self.in_force or not self.is_firm(job):
            return None
        before = {kind: self._spare(kind) for kind in self._unpromised}
        self._firm.add(job.team, slots, 1)
        barred = next(
            (kind for kind, was in before.items() if self._spare(kind) < min(was, 0)), None
        )
        self._firm.add(job.team, slots, -1)
        return barred

    def must_join(self, job: Job) -> list[str]:
        """If this firm share may not begin just any GPU, those that have firm shares already."""
        is_free = not self.is_firm(job) or self._lacking(job.team, WHOLE_GPU, ANY) is None
        return [] if is_free else list(self._begun())

    def within_reach(self, team: str, kind: str) -> int:
        """How much more of this kind the team's firm jobs may hold."""
        own = self._due[team, kind] - self._firm.of[team, kind]
        return max(own, 0) + max(self._spare(kind), 0)

    def owed(self, team: str) -> dict[str, int]:
        """The part of its guarantee that the team does not hold now, by kind."""
        asked = self._snapshot.team(team)
        due = {**asked.guaranteed_by_type, ANY: asked.guaranteed_gpus}
        short = {kind: gpus * WHOLE_GPU - self._held.of[team, kind] for kind, gpus in due.items()}
        return {kind: amount for kind, amount in short.items() if amount > 0 and self.in_force}

    def borrows(self, run: Run, kind: str) -> bool:
        """Whether the run's team holds more of this kind than it is guaranteed."""
        team, kinds = run.job.team, dict(self._amounts(run)) if kind == ANY else [kind]
        return all(self._held.of[team, each] > self._due[team, each] for each in kinds)

    def can_spare(self, run: Run) -> bool:
        """Whether the run's team would still hold all of its guarantee without the run."""
        team, held = run.job.team, self._held.of
        return all(held[team, kind] - n >= self._due[team, kind] for kind, n in self._amounts(run))

    def _begun(self) -> Iterator[str]:
        shared = self._firm.shared.items()
        return (uuid for uuid, shares in shared if 0 < sum(shares.values()) < WHOLE_GPU)

    def _amounts(self, run: Run) -> list[tuple[str, int]]:
        """What the run holds of each kind that some team is guaranteed."""
        if len(self._unpromised) < 2:
            return [(ANY, run.thousandths)] if self.in_force else []
        return [each for each in by_kind(self._cluster, run.slots) if each[0] in self._unpromised]

    def _lacking(self, team: str, amount: int, gpu_type: str) -> str | None:
        kinds = (ANY, gpu_type) if gpu_type else self._unpromised
        guarded = (kind for kind in kinds if kind in self._unpromised)
        return next((kind for kind in guarded if amount > self.within_reach(team, kind)), None)

    def _spare(self, kind: str) -> int:
        """What nobody is guaranteed and no firm job holds."""
        return self._unpromised[kind] - self._firm.beyond[kind]


def _due(snapshot: Snapshot, cluster: Cluster) -> Tally[_Key]:
    due: Tally[_Key] = Tally()
    for name, team in snapshot.teams.items():
        if gpus := team.guarantee:
            due[name, ANY] = gpus * WHOLE_GPU
        for kind, gpus in team.guaranteed_by_type.items():
            if gpus:
                due[name, kind] = gpus * WHOLE_GPU
    for window in BookingWindows(snapshot).open if due and snapshot.windows else ():
        # While it lasts, a team's booking adds to its guarantee.
        for uuid in window.gpus & cluster.type_of.keys() if window.team else ():
            for kind in (ANY, cluster.type_of[uuid]):
                due[window.team or "", kind] += WHOLE_GPU
    return due
