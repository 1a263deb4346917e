"""Make room for a job by stopping as little as possible."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Run, Slots
from scheduler.placement.options import Option

FOR_GUARANTEE = "to return borrowed GPUs to"
FOR_SHARE = "to give a fair share to"
FOR_BREVITY = "in favour of the probably much shorter"
FOR_WAITING = "to end the long wait of"

Clearance = tuple[Slots, list[Run]]  # slots for a job, and the runs that must stop for it


def find_room(
    draft: Draft,
    job: Job,
    options: Sequence[Option],
    victims: Sequence[Run],
    may_take: Callable[[Run], bool] = lambda _: True,
    soonest: bool = False,
) -> Clearance | None:
    """Lift victims in order until the job fits, then spare those that it does not need.

    It leaves the draft as it was. With `soonest`, the victims' order counts for more than their
    number.
    """
    options = [option for option in options if draft.permits(job, option.gpus, option.gpu_type)]
    if not options:
        return None

    def may_stop(run: Run) -> bool:
        return draft.is_in_place(run) and (run.stopping or may_take(run))

    lifted, found = [], draft.choose(job, options)
    in_order = _node_by_node(draft, job, options, filter(may_stop, victims), soonest)
    for run in () if found else filter(may_stop, in_order):  # each lift changes who may go
        draft.lift(run, "")
        lifted.append(run)
        if found := draft.choose(job, options):
            break
    needed = []
    if found:
        draft.assign(job, found[1])
        for run in reversed(lifted):
            if _fits_again(draft, run, found[1]):
                draft.put_back(run)
            else:
                needed.append(run)
        draft.unassign(job)
    for run in needed if found else lifted:
        draft.put_back(run)
    return (found[1], needed) if found else None


def take_room(draft: Draft, job: Job, room: Clearance, why: str) -> None:
    for run in room[1]:
        draft.lift(run, why)
    draft.assign(job, room[0])
    draft.pinned.add(job.id)


def _fits_again(draft: Draft, run: Run, new: Slots) -> bool:
    """Only the GPUs that the new slots touch are in doubt. It has just left the others."""
    nodes, gpus = {slot.node for slot in new}, {uuid for slot in new for uuid in slot.gpus}
    there = (slot for slot in run.slots if slot.node in nodes)
    return draft.free.holds(
        tuple(replace(slot, gpus=()) if gpus.isdisjoint(slot.gpus) else slot for slot in there)
    )


class _Step(NamedTuple):
    """Runs that are of use only if they all stop: one of whole GPUs, or sharers of a GPU."""

    order: int  # of the last of them among the victims
    runs: list[Run]
    frees_gpus: bool = True  # if not, only their CPUs and memory can help

    @property
    def lost(self) -> int:
        return sum([run.thousandths for run in self.runs if not run.stopping])

    def gpus_on(self, node: str) -> int:
        return self.frees_gpus * sum([len(s.gpus) for s in self.runs[0].slots if s.node == node])


def _node_by_node(
    draft: Draft,
    job: Job,
    options: Sequence[Option],
    victims: Iterable[Run],
    soonest: bool,
) -> Iterator[Run]:
    """The victims on suitable nodes. For GPUs side by side, node by node, the cheapest first."""
    bit, suitable = draft.cluster.bit, draft.cluster.suitable(job.request)
    nodes = reduce(or_, (suitable[option.gpu_type] & option.within for option in options))
    need = min(math.ceil(o.gpus / (o.shape.nodes or o.gpus)) for o in options)
    near = (run for run in victims if any(bit[slot.node] & nodes for slot in run.slots))
    steps: Iterable[_Step] = (_Step(order, [run]) for order, run in enumerate(near))
    if job.request.is_shared or draft.holdings.shared:
        steps = _card_by_card(draft, job, list(near), soonest)
    if need <= 1:
        yield from (run for step in steps for run in step.runs)
        return
    by_node: dict[str, list[_Step]] = defaultdict(list)
    for step in steps:
        for slot in step.runs[0].slots:
            if bit[slot.node] & nodes:
                by_node[slot.node].append(step)
    costs = {
        node: _cost(node, there, need - len(draft.free.rooms[node].gpus), soonest)
        for node, there in by_node.items()
    }
    takes_any_part = not all(option.shape.even for option in options)
    for node in sorted(by_node, key=lambda node: (costs[node], node)):
        if takes_any_part or not costs[node][0]:
            yield from (run for step in by_node[node] for run in step.runs)


def _card_by_card(draft: Draft, job: Job, victims: list[Run], soonest: bool) -> list[_Step]:
    """The sharers of a GPU go together, or their owners would give up much and free nothing."""
    steps, sharers = [], defaultdict[str, list[Run]](list)
    order = {run.job.id: number for number, run in enumerate(victims)}
    for run in victims:
        if run.gpus and run.slots[0].share < WHOLE_GPU:
            sharers[run.slots[0].gpus[0]].append(run)
        else:
            steps.append(_Step(order[run.job.id], [run], run.gpus > 0))
    for runs in sharers.values():
        enough = _enough(draft, job, runs)
        if enough:
            steps.append(_Step(order[runs[enough - 1].job.id], runs[:enough]))
        steps += [_Step(order[run.job.id], [run], False) for run in runs[enough:]]
    if job.request.least:  # CPUs and memory are of no use on a node where it gets no GPU
        freed = {slot.node for step in steps if step.frees_gpus for slot in step.runs[0].slots}

        def has_gpu(node: str) -> bool:
            return node in freed or bool(draft.free.rooms[node].open_to(job.request))

        steps = [step for step in steps if any(has_gpu(slot.node) for slot in step.runs[0].slots)]
    if soonest:
        return sorted(steps, key=lambda step: step.order)
    return sorted(steps, key=lambda step: (not step.frees_gpus, step.lost, step.order))


def _enough(draft: Draft, job: Job, sharers: list[Run]) -> int:
    """How many of one GPU's sharers must leave until it has room for the job. 0 if none help."""
    first = sharers[0].slots[0]
    room = draft.free.rooms[first.node]
    for count, run in enumerate(sharers, 1):
        room = room.giving(run.slots[0])
        if any(gpu.uuid in first.gpus for gpu in room.open_to(job.request)):
            return count
    return 0


def _cost(node: str, steps: list[_Step], missing: int, soonest: bool) -> tuple[bool, int, int]:
    """The cost of freeing so many GPUs on one node.

    Its first item is True if that is impossible.
    """
    lost = last = 0
    for step in steps:
        if missing > 0:
            missing, last = missing - step.gpus_on(node), max(last, step.order)
            lost += step.lost
    return (missing > 0, last, lost) if soonest else (missing > 0, lost, last)


def smallest(options: Sequence[Option]) -> list[Option]:
    """The options with the fewest GPUs. Nobody is stopped to give a job more than it needs."""
    least = min((option.gpus for option in options), default=0)
    return [option for option in options if option.gpus == least]


def least_loss_first(runs: Iterable[Run]) -> list[Run]:
    """Runs that are stopping anyway, then resumable ones, then by low priority and young age."""
    return sorted(
        runs,
        key=lambda run: (
            *(not run.stopping, not run.job.resumable, run.job.priority),
            *(-run.started_at, -run.job.id),
        ),
    )
