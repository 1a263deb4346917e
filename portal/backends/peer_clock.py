"""How far a peer's clock is off. A report that merely waited for the portal says nothing of it."""

import time

TOLERANCE_S = 2.0


class PeerClock:
    """For one session. A peer sends a report only once its last one has been answered."""

    def __init__(self) -> None:
        self._heard_at, self._behind_s = time.time(), 0.0

    def hear(self, sent_at: float) -> None:
        """It was sent between the last one and now. The estimate moves only as far as it must."""
        earliest, self._heard_at = self._heard_at, time.time()
        self._behind_s = min(max(self._behind_s, earliest - sent_at), self._heard_at - sent_at)

    @property
    def shift_s(self) -> float:
        """What to add to the peer's times."""
        return self._behind_s if abs(self._behind_s) > TOLERANCE_S else 0
