"""Whose turn it is: teams by weight, then the users within a team, then the oldest job."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator

from scheduler.model import Job, Policy, Snapshot
from scheduler.quota import Quotas


def decay(age_s: float, policy: Policy) -> float:
    return math.exp2(-max(age_s, 0.0) / policy.half_life_s)


def decayed_seconds(start: float, end: float, now: float, policy: Policy) -> float:
    """What holding one GPU from `start` to `end` still counts for at `now`."""
    return max(decay(now - end, policy) - decay(now - start, policy), 0.0) * _mean_life_s(policy)


def _mean_life_s(policy: Policy) -> float:
    return policy.half_life_s / math.log(2)


def turns(snapshot: Snapshot, policy: Policy, quotas: Quotas) -> Iterator[Job]:
    """Every queued job once. What the caller starts in between counts against the next turn.

    A standing is the GPUs held now plus the decayed average held before, so it does not
    matter into how many jobs the work is split.
    """
    past: dict[tuple[str, str], float] = defaultdict(float)
    team_past: dict[str, float] = defaultdict(float)
    for (team, user), gpu_seconds in sorted(snapshot.usage.items()):
        past[team, user] = gpu_seconds / _mean_life_s(policy)
        team_past[team] += past[team, user]

    queues: dict[str, dict[str, deque[Job]]] = defaultdict(lambda: defaultdict(deque))
    for job in sorted(snapshot.queue, key=lambda job: (job.submitted_at, job.id)):
        queues[job.team][job.user].append(job)

    def user_standing(team: str, user: str) -> tuple[float, float, int, str]:
        oldest = queues[team][user][0]
        used = quotas.by_member[team, user] + past[team, user]
        return used, oldest.submitted_at, oldest.id, user

    users = {team: sorted(user_standing(team, user) for user in queues[team]) for team in queues}

    def team_standing(name: str) -> tuple[bool, float, tuple[float, int], str]:
        team, held = snapshot.team(name), quotas.by_team[name]
        used = (held + team_past[name]) / team.weight
        return held >= team.guaranteed_gpus, used, users[name][0][1:3], name

    teams = sorted(map(team_standing, queues))
    while teams:
        team = heapq.heappop(teams)[-1]
        user = heapq.heappop(users[team])[-1]
        yield queues[team][user].popleft()
        if queues[team][user]:
            heapq.heappush(users[team], user_standing(team, user))
        if users[team]:
            heapq.heappush(teams, team_standing(team))
