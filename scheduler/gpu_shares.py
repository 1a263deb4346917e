"""Shares of one GPU. They are counted in thousandths, so that every sum is exact."""

from typing import Literal

WHOLE_GPU = 1000
# No share includes this margin of a card's memory, which the driver needs for itself.
MARGIN_PERCENT = 3
LEAST_MARGIN_MIB = 256

# Whose jobs may be on one GPU together: nobody's, one team's, or anyone's.
Sharing = Literal["never", "team", "anyone"]


def _shareable_mib(card_mib: int) -> int:
    return max(card_mib - max(-(-card_mib * MARGIN_PERCENT // 100), LEAST_MARGIN_MIB), 0)


def memory_of(share: int, card_mib: int) -> int:
    """The MiB that a job with this share may use, on a card of this size."""
    return _shareable_mib(card_mib) * share // WHOLE_GPU


def share_for(memory_mib: int, card_mib: int) -> int:
    """The least share with this much memory. Over WHOLE_GPU, if the card is too small."""
    shareable = _shareable_mib(card_mib)
    return -(-memory_mib * WHOLE_GPU // shareable) if shareable else WHOLE_GPU + 1


def as_gpus(thousandths: int) -> int | float:
    """As users see it: 2 or 0.25. It is for showing, never for adding up."""
    whole, rest = divmod(thousandths, WHOLE_GPU)
    return thousandths / WHOLE_GPU if rest else whole
