from dataclasses import replace
from itertools import count

from scheduler.cycle import decide
from scheduler.gpu_shares import as_gpus
from scheduler.model import Gpu, Job, Node, Policy, Request, Run, Slot, Snapshot
from scheduler.speeds import Measurement, Profile, Speeds, Tier

NOW = 100_000.0
HOUR = 3600
_ids = count(1)


def node(name, gpus, kind="a100", gib=80, cpus=64, memory_gib=512, links=None, **options):
    cards = tuple(
        Gpu(f"{name}/{i}", kind, gib * 1024, links[i] if links else "") for i in range(gpus)
    )
    return Node(name, cards, cpus, memory_gib * 1024, **options)


def speeds(spread=1.0, **by_type):
    """Steps a second on one GPU of each type. It scales perfectly, and spreading costs a factor."""
    return Speeds(
        Measurement(kind, gpus, rate * gpus / spread**tier, tier)
        for kind, rate in by_type.items()
        for gpus in range(1, 17)
        for tier in Tier
    )


def job(gpus=1, team="t", user="u", types=(), waited=0, work=None, speeds=None, **wishes):
    counts = tuple(gpus) if isinstance(gpus, list) else (gpus,)
    own = {
        name: wishes.pop(name)
        for name in ("time_limit_s", "priority", "resumable", "interruptible")
        if name in wishes
    }
    request = Request(counts, gpu_types=frozenset(types), **wishes)
    profile = Profile(speeds or Profile().speeds, work)
    return Job(next(_ids), team, user, request, NOW - waited, profile=profile, **own)


def held(name, gpus, team="other", user="other", cpus=1, memory_gib=1, ran=HOUR, **more):
    """A run on the node's first GPUs, or on those in a range."""
    cards = range(gpus) if isinstance(gpus, int) else gpus
    slot = Slot(name, tuple(f"{name}/{i}" for i in cards), cpus, memory_gib * 1024)
    return Run(job(len(cards), team, user, waited=ran, **more), (slot,), NOW - ran, NOW - ran)


def sharer(uuid, share, team="other", user="other", ran=HOUR, **more):
    """A run on so many thousandths of one GPU."""
    slot = Slot(uuid.split("/")[0], (uuid,), 1, 1024, share)
    return Run(job(1, team, user, waited=ran, share=share, **more), (slot,), NOW - ran, NOW - ran)


def cluster(nodes, queue=(), running=(), **more):
    return Snapshot(tuple(nodes), tuple(queue), tuple(running), **{"now": NOW, **more})


def plan(*args, policy=None, **more):
    return decide(cluster(*args, **more), policy or Policy())


def where(made):
    """GPUs by node, for each job that starts or is promised a place."""
    return {
        placement.job: {slot.node: len(slot.gpus) for slot in placement.slots}
        for placement in (*made.starts, *made.memory.promises)
    }


def stopped(made):
    return {stop.job: stop.for_job for stop in made.stops}


def layout(nodes, wish, running=(), **more):
    """GPUs by node for one job, or the reason why it waits."""
    made = plan(nodes, [wish], running, **more)
    return where(made)[wish.id] if made.starts else made.waiting[wish.id]


def after(snapshot, made, seconds=0, ended=(), new=()):
    """The plan carried out: what was stopping is queued again, and what it stops is stopping."""
    queue, stops = {job.id: job for job in snapshot.queue}, stopped(made)
    running = [Run(queue.pop(s.job), s.slots, snapshot.now, snapshot.now) for s in made.starts]
    for run in snapshot.running:
        if run.stopping:
            queue[run.job.id] = replace(run.job, attempts=run.job.attempts + 1)
        elif run.job.id not in ended:
            running.append(replace(run, stopping=run.job.id in stops))
    now = snapshot.now + seconds
    queued = (*queue.values(), *(replace(job, submitted_at=now) for job in new))
    return replace(snapshot, queue=queued, running=tuple(running), now=now, memory=made.memory)


def settled(snapshot, policy=None):
    """After as many rounds as change anything, with no time passing."""
    for _ in range(50):
        made = decide(snapshot, policy or Policy())
        if not (made.starts or made.stops or any(run.stopping for run in snapshot.running)):
            return replace(snapshot, memory=made.memory)
        snapshot = after(snapshot, made)
    raise AssertionError("it never comes to rest")


def holdings(snapshot, by="team"):
    found = {}
    for run in snapshot.running:
        found[getattr(run.job, by)] = found.get(getattr(run.job, by), 0) + run.thousandths
    return {name: as_gpus(thousandths) for name, thousandths in found.items()}
