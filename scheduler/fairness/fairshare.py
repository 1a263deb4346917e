"""Fair share: whose job goes next, and how many GPUs each user is due.

Teams share the cluster by their weights, and a team's users share its part equally.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from scheduler.fairness.amounts import thousandths
from scheduler.fairness.lines import Line, Turns, lines
from scheduler.fairness.quota import UNLIMITED
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Policy, Request, Run, Snapshot
from scheduler.placement.cluster import Cluster
from scheduler.placement.holdings import Member as Member
from scheduler.placement.holdings import Tally, holdings

# Past use counts half. In full, whoever had an idle cluster alone would get nothing once it filled.
PAST_WEIGHT = 0.5

_Standing = tuple[float, int, Member]  # the oldest job breaks a tie


def decay(age_s: float, policy: Policy) -> float:
    return math.exp2(-max(age_s, 0.0) / policy.half_life_s)


def decayed_seconds(start: float, end: float, now: float, policy: Policy) -> float:
    """What holding one GPU from `start` to `end` still counts for at `now`."""
    return max(decay(now - end, policy) - decay(now - start, policy), 0.0) * _mean_life_s(policy)


def _mean_life_s(policy: Policy) -> float:
    return policy.half_life_s / math.log(2)


class Shares:
    """Ranks teams and users by their standing: the lowest goes next.

    A standing is the GPUs held now, plus half of the average held in the recent past. So it does
    not matter into how many jobs the work is split, or how long they claim to be.

    GPUs are counted in thousandths.
    """

    def __init__(self, snapshot: Snapshot, policy: Policy, cluster: Cluster) -> None:
        self._snapshot, self._cluster, self._gpus = snapshot, cluster, cluster.gpus * WHOLE_GPU
        running = holdings(cluster, snapshot.running, policy.short_s)
        self._at_first, self._growth = running.gpus, running.growth
        queue = lines(snapshot.queue)
        self._lines, self.requests = queue.by_member, queue.requests
        self.waiting = {member: line.jobs for member, line in queue.by_member.items()}
        self.held = Tally(running.gpus)
        self.held_by_team: dict[str, int] = defaultdict(int)
        for (team, _), gpus in running.gpus.items():
            self.held_by_team[team] += gpus
        self._mean_life_s, self._mean_price = _mean_life_s(policy), cluster.mean_price

    def _past(self, member: Member) -> float:
        """The GPUs that it held on average in the recent past."""
        gpus = self._snapshot.usage.get(member, 0.0) / self._mean_life_s / self._mean_price
        return gpus * WHOLE_GPU

    @cached_property
    def _team_past(self) -> dict[str, float]:
        found: dict[str, float] = defaultdict(float)
        for member in sorted(self._snapshot.usage):
            found[member[0]] += self._past(member)
        return found

    def add(self, job: Job, gpus: int) -> None:
        self.held[job.team, job.user] += gpus
        self.held_by_team[job.team] += gpus

    def least(self, request: Request) -> int:
        """The least that a job with this request holds."""
        return thousandths(self._cluster, request, request.least)

    def lacks(self, member: Member) -> float:
        return self.due[member] - self.held[member]

    def can_spare(self, run: Run) -> bool:
        """Whether its owner keeps their share without it, rounded down to a GPU or to its size."""
        member, step = (run.job.team, run.job.user), min(run.thousandths, WHOLE_GPU) or WHOLE_GPU
        return self.held[member] - run.thousandths >= self.due.get(member, 0) // step * step

    def has_waiting_share(self, member: Member) -> bool:
        """Whether any of the user's waiting jobs asks for a part of a GPU."""
        return bool(self._lines[member].shares)

    def in_fair_order(
        self,
        order: Callable[[Job], Any],
        skip: Callable[[Job], bool],
        members: Iterable[Member] | None = None,
        pretend: bool = False,
        skip_alike: Callable[[Job], bool] = lambda _: False,
    ) -> Iterator[Job]:
        """Yield queued jobs in fair order. `order` sorts one user's jobs, as `Turns` says.

        A job that the caller starts meanwhile counts against its owner's next turn. With `pretend`,
        every job that is yielded counts as started. `skip_alike` passes over a whole sweep at once,
        so it must not look at a job's id or arrival.
        """
        extra: dict[Member | str, int] = defaultdict(int)
        turns: dict[Member, Turns] = {}  # put in order when first needed
        users: dict[str, list[_Standing]] = defaultdict(list)
        for member in self.waiting if members is None else members:
            oldest = self.waiting[member][0].id
            heapq.heappush(users[member[0]], (self._standing(member, 0), oldest, member))

        def place(name: str) -> tuple[object, int, str]:
            standing = self._team_standing(name, extra[name]) if len(users) > 1 else 0
            return standing, users[name][0][1], name

        teams = sorted(map(place, users))
        while teams:
            name = heapq.heappop(teams)[-1]
            _, oldest, member = heapq.heappop(users[name])
            if member not in turns:
                turns[member] = Turns(self._lines[member], order, skip, skip_alike)
            if job := turns[member].next():
                yield job
                if pretend:
                    extra[member] += (least := self.least(job.request))
                    extra[name] += least
                if turns[member].has_more():
                    standing = self._standing(member, extra[member])
                    heapq.heappush(users[name], (standing, oldest, member))
            if users[name]:
                heapq.heappush(teams, place(name))

    def _standing(self, member: Member, extra: int) -> float:
        """Negative for those below their own guarantee, who come first."""
        held, guarantee = self.held[member] + extra, self._own_guarantee(member)
        return held / guarantee - 1 if held < guarantee else held + PAST_WEIGHT * self._past(member)

    def _team_standing(self, name: str, extra: int) -> tuple[bool, float]:
        """Teams below their guarantee come first."""
        team, held = self._snapshot.team(name), self.held_by_team[name] + extra
        if held < (guarantee := team.guarantee * WHOLE_GPU):
            return False, held / guarantee
        return True, (held - guarantee + self._lent_before(name)) / team.weight

    @cached_property
    def due(self) -> Mapping[Member, float]:
        """The GPUs that each user would hold if all were handed out afresh in fair order."""
        wanted, own, teams = self._wanted(), {}, {}
        for name, users in wanted.items():
            team = self._snapshot.team(name)
            gpus = min(sum(users.values()), _at_most(team.max_gpus))
            own[name], teams[name] = min(gpus, team.guarantee * WHOLE_GPU), gpus
        gets: Mapping[str, float] = teams
        if sum(teams.values()) > self._gpus:
            beyond = {
                name: _Demand(
                    gpus - own[name], self._snapshot.team(name).weight, self._lent_before(name)
                )
                for name, gpus in teams.items()
            }
            lent = _divide(max(self._gpus - sum(own.values()), 0), beyond)
            gets = {name: own[name] + lent[name] for name in teams}
        due: dict[Member, float] = {}
        for name, users in wanted.items():
            is_enough = gets[name] >= sum(users.values())
            due.update(users if is_enough else self._within_team(gets[name], users))
        return due

    def _wanted(self) -> dict[str, dict[Member, int]]:
        """By team, the most GPUs that each user could hold."""
        snapshot, lines, growth = self._snapshot, self._lines, self._growth
        found: dict[str, dict[Member, int]] = defaultdict(dict)
        for member in sorted({*self._at_first, *lines}):
            team, user = member
            gpus = self._at_first.get(member, 0)
            if not (snapshot.user(user).out_of_budget or snapshot.team(team).out_of_budget):
                gpus += growth.get(member, 0) + (
                    self._demand(lines[member]) if member in lines else 0
                )
            found[team][member] = min(gpus, _at_most(snapshot.user_caps.get(user)))
        return found

    def _demand(self, line: Line) -> int:
        return line.demand + sum([self.least(each) * jobs for each, jobs in line.shares.items()])

    def _own_guarantee(self, member: Member) -> int:
        return self._snapshot.user(member[1]).guaranteed_gpus * WHOLE_GPU

    def _within_team(self, gpus: float, wanted: Mapping[Member, int]) -> dict[Member, float]:
        """Divide a team's GPUs: its users' own guarantees first, then the rest by standing."""
        demands = {m: _Demand(n, 1.0, PAST_WEIGHT * self._past(m)) for m, n in wanted.items()}
        if not self._snapshot.users:
            return _divide(gpus, demands)
        sure = {m: min(a.gpus, self._own_guarantee(m)) for m, a in demands.items()}
        if (needed := sum(sure.values())) > gpus:
            return {member: gpus * part / needed for member, part in sure.items()}
        more = {m: _Demand(a.gpus - sure[m], 1.0, a.past + sure[m]) for m, a in demands.items()}
        return {m: sure[m] + part for m, part in _divide(gpus - needed, more).items()}

    def _lent_before(self, team: str) -> float:
        guarantee = self._snapshot.team(team).guarantee * WHOLE_GPU
        return PAST_WEIGHT * max(self._team_past[team] - guarantee, 0)


def _at_most(cap: int | None) -> int:
    return UNLIMITED if cap is None else cap * WHOLE_GPU


class _Demand(NamedTuple):
    gpus: float
    weight: float
    past: float


def _divide(gpus: float, demands: Mapping[Any, _Demand]) -> dict[Any, float]:
    """Divide GPUs by water-filling: each gets level x weight - past, up to its demand."""
    if len(demands) == 1 or sum([demand.gpus for demand in demands.values()]) <= gpus:
        return {key: round(min(demand.gpus, gpus), 3) for key, demand in demands.items()}
    bends = sorted(
        bend
        for demand in demands.values()
        for bend in (
            (demand.past / demand.weight, demand.weight),
            ((demand.past + demand.gpus) / demand.weight, -demand.weight),
        )
    )
    level = slope = 0.0
    for at, change in bends:
        if slope > 1e-9 and slope * (at - level) >= gpus:
            level += gpus / slope
            break
        gpus -= slope * (at - level)
        level, slope = at, slope + change
    return {
        key: round(min(max(level * demand.weight - demand.past, 0), demand.gpus), 3)
        for key, demand in demands.items()
    }
