"""What each claim uses of its GPU: the card's sample for a whole one, its own part for a share."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from agents.protocol.messages import Sample, ShareUse
from scheduler.gpu_shares import WHOLE_GPU

_UNKNOWN_SAMPLE, _UNKNOWN_USE = Sample(), ShareUse()


class Held(NamedTuple):
    claim: int
    started_at: datetime
    share: int
    worker: str  # its key


def by_claim(
    held: Mapping[str, Sequence[Held]],
    samples: Mapping[str, Sample],
    shares: Mapping[str, ShareUse],
) -> dict[Held, Sample]:
    """`held` and `samples` are by GPU, and `shares` by worker."""
    found = {}
    for uuid, claims in held.items():
        card = samples.get(uuid, _UNKNOWN_SAMPLE)
        if claims[0].share == WHOLE_GPU:
            found[claims[0]] = card
            continue
        uses = [shares.get(claim.worker, _UNKNOWN_USE) for claim in claims]
        for claim, use, part in zip(claims, uses, _parts_of_power(claims, uses), strict=True):
            found[claim] = Sample(
                utilization=use.utilization,
                memory_used_mib=use.memory_used_mib,
                power_w=None if card.power_w is None else card.power_w * part,
            )
    return found


def _parts_of_power(claims: Sequence[Held], uses: Sequence[ShareUse]) -> list[float]:
    """By their work, or else by their shares. They add up to the card's, so none counts twice."""
    weights = [max(use.utilization, 0) for use in uses if use.utilization is not None]
    if len(weights) < len(claims) or not any(weights):
        weights = [claim.share for claim in claims]
    total = sum(weights)
    return [weight / total for weight in weights]
