from dataclasses import replace
from itertools import count

from scheduler.cycle import decide
from scheduler.model import Gpu, Job, Node, Placement, Policy, Request, Slot, Snapshot

_ids = count(1)


def node(name, gpus, kind="a100", gib=80, cpus=64, memory_gib=512, links=None, **options):
    cards = tuple(
        Gpu(f"{name}/{i}", kind, gib * 1024, links[i] if links else "") for i in range(gpus)
    )
    return Node(name, cards, cpus, memory_gib * 1024, **options)


def job(gpus=1, team="t", user="u", types=(), **wishes):
    counts = tuple(gpus) if isinstance(gpus, list) else (gpus,)
    number = next(_ids)
    return Job(number, team, user, Request(counts, gpu_types=frozenset(types), **wishes), number)


def held(name, gpus, team="other", user="other", cpus=1, memory_gib=1):
    slot = Slot(name, tuple(f"{name}/{i}" for i in range(gpus)), cpus, memory_gib * 1024)
    return Placement(next(_ids), team, user, (slot,))


def cluster(nodes, queue=(), running=(), **more):
    return Snapshot(tuple(nodes), tuple(queue), tuple(running), **more)


def plan(*args, **more):
    return decide(cluster(*args, **more), Policy())


def layout(nodes, wish, running=(), **more):
    """GPUs by node for one job, or the reason why it waits."""
    made = plan(nodes, [wish], running, **more)
    if not made.starts:
        return made.waiting[wish.id]
    return {slot.node: len(slot.gpus) for slot in made.starts[0].slots}


def after(snapshot, made):
    queue = tuple(job for job in snapshot.queue if job.id in made.waiting)
    return replace(snapshot, queue=queue, running=snapshot.running + made.starts)
