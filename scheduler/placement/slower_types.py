"""When a job whose speeds are only guessed takes a slower GPU type, because that packs better.

The guess is the same for every job. So once the fast GPUs are running out, it matters little which
jobs get them, and much that they are not broken up or left without CPUs.
"""

from collections.abc import Iterable, Sequence

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.placement.fit import Fit
from scheduler.placement.ledger import Ledger
from scheduler.placement.mix import GRAIN
from scheduler.placement.options import Option

ROOM_TO_SPARE = 0.5  # while this part of the fastest GPUs is free, speed alone decides
TOLL = 0.2  # what running twice as long counts for, as a part of the job's GPUs, if all were free
SLOWEST = 3.0  # it never takes a type on which it would run more than so many times as long

Place = tuple[Option, Fit]


def free_part(options: Sequence[Option], ledger: Ledger) -> float:
    """Of all the GPUs of these options' types."""
    types = {option.gpu_type for option in options}
    free = sum([ledger.free_gpus[kind] for kind in types])
    return free / sum([ledger.cluster.working[kind] for kind in types])


def instead_of(best: Option, fastest: Sequence[Option], rest: Iterable[Option]) -> list[Option]:
    """Those of the rest that differ from the best only in having a slower type."""
    types = {option.gpu_type for option in fastest}
    return [
        option._replace(gives_way=True)
        for option in rest
        if option.shape == best.shape and option.gpu_type not in types
        if option.rate * SLOWEST >= best.rate
    ]


def best_for_all(fastest: Place, slower: Sequence[Place], free: float) -> Place:
    """The place with the least loss to later jobs, plus a toll for being slow.

    The toll falls with the part of the fastest GPUs that is `free`: the fewer they are, the
    likelier it is that another job gains the speed instead.
    """

    def cost(place: Place) -> tuple[bool, float]:
        option, fit = place
        longer = fastest[0].rate / option.rate - 1
        toll = TOLL * free * longer * option.gpus * WHOLE_GPU
        return fit.packing.is_mig, fit.packing.loss * GRAIN + toll

    return min([fastest, *slower], key=cost)
