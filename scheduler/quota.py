"""Hard caps on the GPUs that a team or a user holds at once."""

from collections import Counter

from scheduler import words
from scheduler.model import Placement, Reason, Snapshot


class Quotas:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.by_team: Counter[str] = Counter()
        self.by_user: Counter[str] = Counter()
        self.by_member: Counter[tuple[str, str]] = Counter()
        for placement in snapshot.running:
            self.take(placement)

    def take(self, placement: Placement) -> None:
        self.by_team[placement.team] += placement.gpu_count
        self.by_user[placement.user] += placement.gpu_count
        self.by_member[placement.team, placement.user] += placement.gpu_count

    def refusal(self, team: str, user: str, gpus: int) -> Reason | None:
        """The cap that this many more GPUs would break."""
        for code, who, held, cap in (
            ("team_cap", f"Team {team}", self.by_team[team], self._snapshot.team(team).max_gpus),
            ("user_cap", f"User {user}", self.by_user[user], self._snapshot.user_caps.get(user)),
        ):
            if gpus == 0 or cap is None or held + gpus <= cap:
                continue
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
        return None
