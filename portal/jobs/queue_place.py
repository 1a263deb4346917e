"""Whether an edited job keeps its place in the queue. It does if it asks for no more."""

import math

from portal.cluster import queries as inventory
from portal.jobs import gpu_shares
from portal.jobs.models import Job
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.placement.ledger import Room


def is_kept(old: Job, new: Job) -> bool:
    was, now = old.resources, new.resources
    held, wanted = gpu_shares.sizes(was), gpu_shares.sizes(now)
    amounts = [
        (min(held), min(wanted)),
        (max(held), max(wanted)),
        (was.nodes or 1, now.nodes or 1),
        (was.min_gpu_memory_gib or 0, now.min_gpu_memory_gib or 0),
        (was.time_limit_s or math.inf, now.time_limit_s or math.inf),
        (was.exclusive, now.exclusive),
    ]
    # An amount that was left out is in proportion to the GPUs, so it depends on the node.
    for place, name in enumerate(("cpus", "memory_mib")):
        before, after = getattr(was, name), getattr(now, name)
        if (before or after) and not was.exclusive:
            before = before or max((share[place] for share in _shares(old)), default=0)
            after = after or min((share[place] for share in _shares(new)), default=0)
            amounts.append((before, after))
    return old.team_id == new.team_id and all(after <= before for before, after in amounts)


def _shares(job: Job) -> list[tuple[int, int]]:
    """The CPUs and memory that go with its GPUs, on each node that it could use."""
    request = job.resources.request(job.owner.unix_account, job.owner.is_admin)
    gpus = math.ceil(request.most / (request.nodes or 1))
    of_each = min(gpu_shares.most_held(job.resources), WHOLE_GPU)
    return [
        Room(node, [], node.cpus, node.memory_mib).share(min(gpus, len(node.gpus)), of_each)
        for node in inventory.for_scheduler(inventory.recent_nodes())
        if request.may_use(node) and (not gpus or any(map(request.accepts, node.gpus)))
    ]
