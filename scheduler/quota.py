"""Hard caps on the GPUs that a team or a user holds at once."""

from collections import Counter

from scheduler import words
from scheduler.model import Job, Reason, Snapshot

UNLIMITED = 1 << 30


class Quotas:
    def __init__(self, snapshot: Snapshot) -> None:
        self._user_caps = snapshot.user_caps
        self._team_caps = {
            name: team.max_gpus
            for name, team in snapshot.teams.items()
            if team.max_gpus is not None
        }
        self._by_team: Counter[str] = Counter()
        self._by_user: Counter[str] = Counter()
        self.in_force = bool(self._user_caps or self._team_caps)
        for run in snapshot.running if self.in_force else ():
            self.add(run.job, run.gpus)

    def add(self, job: Job, gpus: int) -> None:
        if job.team in self._team_caps:
            self._by_team[job.team] += gpus
        if job.user in self._user_caps:
            self._by_user[job.user] += gpus

    def room(self, job: Job) -> int:
        """How many more GPUs its team and owner may hold."""
        room = UNLIMITED
        if (cap := self._team_caps.get(job.team)) is not None:
            room = cap - self._by_team[job.team]
        if (cap := self._user_caps.get(job.user)) is not None:
            room = min(room, cap - self._by_user[job.user])
        return max(room, 0)

    def refusal(self, job: Job, gpus: int) -> Reason | None:
        """The cap that this many more GPUs would break."""
        if not self.in_force or gpus <= self.room(job):
            return None
        code, who = "team_cap", f"Team {job.team}"
        held, cap = self._by_team[job.team], self._team_caps.get(job.team, UNLIMITED)
        if held + gpus <= cap:
            code, who = "user_cap", f"User {job.user}"
            held, cap = self._by_user[job.user], self._user_caps[job.user]
        limit = words.count(cap, "GPU")
        if gpus > cap:
            return Reason(
                code,
                f"{who} may hold at most {limit}, and this job needs {gpus}. "
                + (f"Ask for {cap} or fewer, or ask" if cap else "Ask")
                + " an admin to raise the cap.",
            )
        return Reason(
            code, f"{who} holds {held} of its cap of {limit}; this job needs {gpus} more."
        )
