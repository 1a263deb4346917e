"""What a bridge is told to submit."""

from collections.abc import Iterator, Sequence

from agents.protocol.slurm import Partition, SlurmAssignment, Submission
from portal.backends.agent import assignments as for_agents
from portal.backends.slurm import shares
from portal.backends.slurm.models import Handover
from portal.jobs.environment import inheritance
from portal.jobs.models import Job, Worker
from portal.jobs.sbatch.batch import Batch
from portal.jobs.sbatch.models import Kind, SlurmName

# Of a script's options, those that lay out its tasks. The GPUs are asked for by node.
_TASK_OPTIONS = ("CPUS_PER_TASK", "CPUS_PER_GPU", "NTASKS_PER_NODE")


def assignment(handover: Handover) -> SlurmAssignment:
    workers = list(handover.attempt.workers.select_related("node"))
    usual, job = for_agents.assignment(workers[0]), handover.attempt.job
    launch = None
    if usual.launch:
        env, batch = for_agents.variables(job, workers[0].node.hostname)[0], usual.launch.batch
        env = inheritance.for_agent(env, workers[0].node.features)
        if batch and (script := job.payload.batch):  # Slurm sets its own variables
            origin = {"SLURM_SUBMIT_DIR": script.origin["dir"]} if script.origin.get("dir") else {}
            env = origin | env
            stdout, stderr = script.patterns(is_task=bool(job.parent_id))
            batch = batch.model_copy(update={"stdout": stdout, "stderr": stderr, "peers": ()})
        own = {"env": env, "batch": batch, "cpus": min(worker.cpus for worker in workers)}
        part = shares.part_on(workers[0].node, job.resources.request(""), handover.gpu_types)
        submission = _submission(handover, job, workers, part.shards)
        launch = dict(usual.launch) | own
        launch |= {"submission": submission, "gpu_memory_mib": part.memory_mib}
    return SlurmAssignment.model_validate(
        dict(usual) | {"launch": launch, "withdraw": handover.is_withdrawn}
    )


def _submission(handover: Handover, job: Job, workers: Sequence[Worker], shards: int) -> Submission:
    script = job.payload.batch
    passed = script.passed if script else {}
    chosen = {"partition": _partition(handover, job, workers), "account": _account(job)}
    site = [f"--{name}={value}" if value else f"--{name}" for name, value in passed.items()]
    site += [f"--{name}={value}" for name, value in chosen.items() if value and name not in passed]
    retired = handover.bridge.nodes.exclude(retired_at=None).values_list("name", flat=True)
    return Submission(
        name=(job.parent or job).name,
        keys=tuple(worker.key for worker in workers),
        gpus=handover.gpus,
        gpu_types=handover.gpu_types,
        gpus_per_task=script.gpus_per_task if script else 0,
        shards=shards,
        excluded_nodes=(*handover.excluded_nodes, *handover.bridge.left_out, *retired),
        flags=(*_size(job, script, workers), *site),
    )


def _size(job: Job, script: Batch | None, workers: Sequence[Worker]) -> Iterator[str]:
    """Where a Slurm script says nothing, the site's defaults apply, as they do today."""
    asked, said = job.resources, script.variables if script else {}
    cpus, memory_mib = min(w.cpus for w in workers), min(w.memory_mib for w in workers)
    if asked.exclusive:
        yield "--exclusive"
    if asked.memory_mib or not (script or asked.exclusive):
        yield f"--mem={asked.memory_mib or memory_mib}M"
    if script is None:
        yield f"--cpus-per-task={cpus}"
        return
    if script.tasks:
        yield f"--ntasks={script.tasks}"
    for name in _TASK_OPTIONS:
        if name in said:
            yield f"--{name.lower().replace('_', '-')}={said[name]}"
    if asked.cpus and not said.keys() & {"CPUS_PER_TASK", "CPUS_PER_GPU"}:
        yield f"--mincpus={asked.cpus}"


def _partition(handover: Handover, job: Job, workers: Sequence[Worker]) -> str:
    """Of those with the planned nodes: long enough, open to all, the default, the longest."""
    limit_s = job.resources.time_limit_s or 0
    homes = [worker.node.pool_state.get("partitions", ()) for worker in workers]

    def merit(partition: Partition) -> tuple[object, ...]:
        longest_s = partition.longest_s or 2**31
        nodes = sum(partition.name in names for names in homes)
        return (
            longest_s >= limit_s,
            nodes,
            partition.is_default,
            not partition.is_restricted,
            longest_s,
        )

    known = map(Partition.model_validate, handover.bridge.partitions)
    best = max((each for each in known if each.name in homes[0]), key=merit, default=None)
    return best.name if best else ""


def _account(job: Job) -> str:
    """The one that an admin has mapped to the job's team."""
    names = SlurmName.objects.filter(kind=Kind.ACCOUNT, team=job.team_id)
    found = list(names.values_list("name", flat=True)[:2])
    return found[0] if len(found) == 1 else ""
