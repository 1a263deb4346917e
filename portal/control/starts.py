"""Store the plan's starts as attempts, workers and claims, all in a few statements."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from django.db.models import Count, QuerySet

from portal.compiled import compiled
from portal.control import rendezvous
from portal.control.bridges import handing
from portal.control.models import Handover
from portal.inventory.models import Node
from portal.jobs.models import Attempt, GpuClaim, Job, State, Worker
from portal.jobs.transitions import locked_jobs, move
from portal.speeds import recording
from portal.speeds.models import Pace
from scheduler import words
from scheduler.cluster import index
from scheduler.model import Placement, Reason, Snapshot, gpu_count

STEP_PORT_SEED = 5000  # away from the next jobs' rendezvous ports


def store(
    starts: Sequence[Placement], nodes: Mapping[str, Node], state: Snapshot, now: datetime
) -> None:
    cluster = index(state.nodes)
    pks = [start.job for start in starts]
    jobs, earlier = {job.pk: job for job in locked_jobs(pks)}, dict(_attempts_so_far(pks))
    ports = rendezvous.Ports(nodes[slot.node] for start in starts for slot in start.slots)
    attempts: list[Attempt] = []
    paces: list[Pace] = []
    workers: list[Worker] = []
    claims: list[GpuClaim] = []
    handovers: list[Handover] = []
    for start in starts:
        job, hosts = jobs[start.job], [nodes[slot.node] for slot in start.slots]
        if job.state != State.QUEUED:
            continue  # cancelled meanwhile
        in_slurm = bool(hosts[0].bridge_id)  # which chooses its nodes, GPUs and port
        move(
            job,
            State.STARTING,
            handing.HANDED if in_slurm else _placed(start),
            now,
            not_before=None,
        )
        attempt = Attempt(
            job=job,
            number=earlier.get(job.pk, 0) + 1,
            master_address=f"slurm:{job.pk}"
            if in_slurm
            else rendezvous.address_of(hosts[0], hosts),
            master_port=0 if in_slurm else ports.lease(hosts[0], seed=job.pk),
            placed_at=now,
        )
        attempts.append(attempt)
        handovers += [handing.handover(attempt, start, hosts[0], state)] if in_slurm else []
        paces.append(recording.first_pace(attempt, job.workload, start.slots, hosts, cluster))
        for rank, (slot, host) in enumerate(zip(start.slots, hosts, strict=True)):
            worker = Worker(
                attempt=attempt,
                node=host,
                rank=rank,
                cpus=slot.cpus,
                memory_mib=slot.memory_mib,
                step_port=None if in_slurm else _step_port(job, rank, host, ports),
            )
            workers.append(worker)
            gpus = (gpu for gpu in host.cards if gpu.uuid in slot.gpus and not in_slurm)
            claims += [GpuClaim(worker=worker, gpu=gpu, started_at=now) for gpu in gpus]
    Attempt.objects.bulk_create(attempts)
    Handover.objects.bulk_create(handovers)
    Pace.objects.bulk_create(paces)
    Worker.objects.bulk_create(workers)
    GpuClaim.objects.bulk_create(claims)


def _placed(start: Placement) -> Reason:
    where, gpus = ", ".join(slot.node for slot in start.slots), gpu_count(start.slots)
    return Reason("starting", f"Placed on {where} with {words.count(gpus, 'GPU')}.")


def _step_port(job: Job, rank: int, host: Node, ports: rendezvous.Ports) -> int | None:
    serves_srun = rank and job.resources.is_slurm_script
    return ports.lease(host, job.pk + STEP_PORT_SEED) if serves_srun else None


@compiled
def _attempts_so_far(jobs: list[int]) -> QuerySet[Attempt, tuple[int, int]]:
    return Attempt.objects.filter(job__in=jobs).order_by().values_list("job").annotate(Count("pk"))
