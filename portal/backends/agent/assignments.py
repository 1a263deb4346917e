"""What an agent is told to run."""

from django.conf import settings
from django.db.models import QuerySet
from django.utils.crypto import salted_hmac

from agents.protocol import messages
from agents.protocol.file_changes import EVERYTHING
from agents.protocol.messages import Assignment, Launch, Signal
from agents.protocol.slurm_syntax.conventions import file_name
from portal.cluster.models import ClusterOptions
from portal.core.prepared import prepared
from portal.jobs import earlier_files, job_tokens, saving, sweeps
from portal.jobs.environment import inheritance, node_defaults, prelude
from portal.jobs.models import GpuClaim, Job, Worker
from portal.jobs.queries import workers_of
from portal.jobs.sbatch import batch as slurm
from portal.jobs.secrets import for_jobs
from scheduler.gpu_shares import WHOLE_GPU, memory_of


def assignment(worker: Worker, before: Assignment | None = None) -> Assignment:
    attempt = worker.attempt
    asked = attempt.job.resources
    is_warned = attempt.preempted_because and not worker.released_at
    return Assignment(
        key=worker.key,
        # A node forgets a worker once the portal holds its end, and would start it a second time.
        launch=None
        if worker.started_at or attempt.is_restored
        else (before and before.launch) or _launch(worker),
        stop=bool(attempt.stop_requested_at or worker.released_at),
        warn_for_s=attempt.warning_s(attempt.job) if is_warned else 0.0,
        time_limit_s=asked.time_limit_s if asked.extended_s else None,
        signals=tuple(Signal(**s) for s in asked.signals if s["attempt"] == attempt.number),
    )


def _launch(worker: Worker) -> Launch:
    attempt = worker.attempt
    (attempt.job,) = (job,) = _whole_job(attempt.job_id)
    payload, gang = job.payload, workers_of(attempt.pk)
    worker.node = gang[worker.rank].node  # which saves a query
    (env, expanded), batch = variables(job, worker.node.hostname), None
    if worker.node.variables and not worker.node.pool:
        env, expanded = node_defaults.beneath(worker.node, payload, env, expanded)
    if script := payload.batch:
        env = slurm.usual_variables(worker.node.name) | env | _slurm_variables(worker, gang, script)
        batch = _batch(worker, gang, script, env)
    hosts, gpus = [member.node for member in gang], _gpus(worker.pk)
    snapshot, is_later = (job.parent or job).snapshot, attempt.number > 1
    declared = () if worker.rank else payload.outputs
    try:
        secrets, refusal = for_jobs.values_for(job), ""
    except for_jobs.UnavailableError as error:  # since it was placed, a moment ago
        secrets, refusal = {}, str(error)
    return Launch(
        job_id=job.pk,
        attempt=attempt.number,
        command=payload.command or "",
        script=payload.script or "",
        args=tuple(payload.args),
        env=inheritance.for_agent(env, worker.node.features),
        expanded=expanded,
        prelude=prelude.of(job, worker.node.hostname),
        umask=payload.origin.get("umask", 0o022) & 0o077,
        workdir=payload.workdir or "",
        account=job.owner.unix_account,
        gpus=tuple(uuid for uuid, _, _ in gpus),
        gpu_memory_mib=next((memory_of(s, mib or 0) for _, s, mib in gpus if s < WHOLE_GPU), None),
        cpus=worker.cpus,
        memory_mib=worker.memory_mib,
        time_limit_s=job.resources.time_limit_s,
        grace_s=settings.STOP_GRACE_S,
        log_cap_bytes=settings.LOG_CAP_BYTES,
        rank=worker.rank,
        nodes=tuple(member.node.name for member in gang),
        addresses=tuple(host.address_among(hosts) for host in hosts),
        master_address=attempt.master_address,
        master_port=attempt.master_port,
        signal=job.resources.signal or "",
        signal_lead_s=saving.lead_s(job.resources),
        signal_target=job.resources.signal_target,
        saving=saving.terms(job),
        batch=batch,
        # One that was pruned cannot be fetched, and the job says so.
        snapshot=snapshot.digest if snapshot else "0" * 64 * bool(payload.snapshot),
        outputs=(*declared, *[EVERYTHING] * bool(payload.snapshot)),
        outputs_cap_bytes=settings.MAX_OUTPUTS_BYTES,
        own_files_since=_first_placed_at(job) if is_later and declared else None,
        earlier_files=earlier_files.archives_for(job, worker, len(gang)) if is_later else (),
        earlier_folder=earlier_files.folder_for(job, worker) if is_later else "",
        web_tool=bool(job.resources.web_tool),
        container=_container(payload.image) if payload.image else None,
        job_token=job_tokens.of(worker),
        is_leased=bool(job.resources.lease_s),
        meters_cpu=job.resources.interactive and not job.resources.gpu_counts[0],
        secrets=secrets,
        refusal=refusal,
    )


def variables(job: Job, hostname: str) -> tuple[dict[str, str], tuple[str, ...]]:
    """The job's, and the names of those that its node expands. A grid's values never are."""
    payload = job.payload
    return inheritance.merged(
        payload, payload.env | sweeps.variables(job), job.parameters, hostname
    )


def _first_placed_at(job: Job) -> float:
    return job.attempts.earliest("number").placed_at.timestamp()


@prepared
def _whole_job(pk: int) -> QuerySet[Job]:
    return Job.objects.filter(pk=pk).select_related("owner")


@prepared
def _gpus(worker: int) -> QuerySet[GpuClaim, tuple[str, int, int | None]]:
    claims = GpuClaim.objects.filter(worker=worker)
    return claims.values_list("gpu__uuid", "share", "gpu__memory_mib")


def _container(image: str) -> messages.Container:
    return messages.Container(image=image, mounts=ClusterOptions.current().container_mounts)


def _slurm_variables(worker: Worker, gang: list[Worker], script: slurm.Batch) -> dict[str, str]:
    job, restarts = worker.attempt.job, worker.attempt.number - 1
    facts: dict[str, object] = {
        "JOB_ID": job.pk,
        "JOB_NAME": (job.parent or job).name,
        "JOB_ACCOUNT": job.team.name,
        "JOB_USER": job.owner.unix_account or job.owner.username,
        **({"RESTART_COUNT": restarts} if restarts else {}),
    }
    hosts = [slurm.Host(member.node.name, member.claims.count(), member.cpus) for member in gang]
    found = slurm.variables(script, facts, hosts, worker.rank)
    if job.payload.snapshot:  # scripts go there to find their code, which is now the snapshot
        found.pop("SLURM_SUBMIT_DIR", None)
    return found


def _batch(
    worker: Worker, gang: list[Worker], script: slurm.Batch, env: dict[str, str]
) -> messages.Batch:
    attempt, hosts = worker.attempt, [member.node for member in gang]
    stdout, stderr = script.patterns(is_task=bool(attempt.job.parent_id))
    return messages.Batch(
        rank=worker.rank,
        peers=tuple(
            messages.Peer(
                name=member.node.name,
                address=member.node.address_among(hosts),
                port=member.step_port or 0,
                gpus=member.claims.count(),
            )
            for member in gang
        ),
        secret=salted_hmac("gpuyard.srun", gang[0].key, algorithm="sha256").hexdigest(),
        mounts=ClusterOptions.current().container_mounts,
        may_requeue=script.requeue is not False,
        stdout=file_name(stdout, env),
        stderr=file_name(stderr, env),
        # Slurm would wipe what earlier attempts wrote. We do so only if asked to.
        append=script.open_mode == "append" or (attempt.number > 1 and not script.open_mode),
    )
