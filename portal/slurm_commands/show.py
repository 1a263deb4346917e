"""`scontrol show`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePosixPath

from django.conf import settings
from django.utils import timezone

from agents.protocol.slurm_syntax import hostranges
from agents.protocol.slurm_syntax.hostranges import compress
from gpuyard.printable import one_line
from portal.jobs.sbatch.batch import CLUSTER_NAME
from portal.slurm_commands import nodes, selection, spelling, squeue
from portal.slurm_commands.call import SLURM_VERSION, Call, CommandError, Options, hosts, listed
from portal.slurm_commands.nodes import Host
from portal.slurm_commands.records import DEFAULT_PARTITION, Record
from portal.slurm_commands.spelling import NULL, full_clock, moment

IS_UP = f"Slurmctld(primary) at {CLUSTER_NAME} is UP"
_NODE_STATES = {"down*": "DOWN+NOT_RESPONDING", "down": "DOWN"}


def run(call: Call, options: Options, words: list[str]) -> None:
    if not words:
        raise CommandError("too few arguments for keyword:show", bare=True)
    given, _, attached = words[0].partition("=")
    name = attached or " ".join(words[1:])
    shows: dict[str, Callable[..., None]] = {
        "jobid": _jobs,
        "jobs": _jobs,
        "nodes": _nodes,
        "nodename": _nodes,
        "partitions": _partitions,
        "partitionname": _partitions,
        "configuration": _config,
        "hostnames": _hostnames,
        "hostlist": _hostlist,
        "hostlistsorted": _sorted_hostlist,
        "reservations": lambda *_: call.reply.say("No reservations in the system"),
        "licenses": lambda *_: call.reply.say("No licenses configured in Slurm."),
    }
    for entity, show in shows.items():
        if given and entity.startswith(given.lower()):
            return show(call, options, name)
    raise CommandError(f"invalid entity:{given} for keyword:show", bare=True)


def _say(call: Call, options: Options, lines: Iterable[str], end: str = "") -> None:
    if "oneliner" in options:
        call.reply.say(" ".join(map(one_line, lines)) + " " * bool(end))
    else:
        call.reply.say("\n   ".join(map(one_line, lines)) + f"{end}\n")


def _jobs(call: Call, options: Options, name: str) -> None:
    ids = selection.job_ids([name])
    wanted = selection.with_ids(ids) if ids else squeue.current(with_ended=True)
    found = selection.records(call, wanted, fold=not (ids and ids[0].indices))
    if ids and not found:
        raise CommandError("slurm_load_jobs error: Invalid job id specified", bare=True)
    for record in sorted(found, key=lambda record: (record.array_id, not record.indices)):
        _say(call, options, _job(record, "details" in options), end="\n   ")
    if not found:
        call.reply.say("No jobs in the system")


def _job(r: Record, with_details: bool) -> Iterator[str]:
    shell, asked, details = r.call.shell, r.asked, r.details
    array = f"ArrayJobId={r.array_id} ArrayTaskId={r.task} " if r.task else ""
    array += f"ArrayTaskThrottle={r.throttle} " if r.throttle else ""
    limit = full_clock(asked.time_limit_s) if asked.time_limit_s else "UNLIMITED"
    submitted, eligible = moment(shell, r.job.submitted_at), moment(shell, r.eligible_at)
    start, end = moment(shell, r.expected_start), moment(shell, r.expected_end)
    yield f"JobId={r.number} {array}JobName={r.name}"
    yield f"UserId={r.user}({r.uid}) GroupId={r.user}({r.gid}) MCS_label=N/A"
    yield (
        f"Priority={r.priority} Nice={-asked.priority} Account={r.job.team.name} "
        f"QOS={r.option('qos', 'normal')}"
    )
    yield f"JobState={r.state} Reason={r.reason} Dependency={r.dependency}"
    yield (
        f"Requeue={details.may_requeue:d} Restarts={r.restarts} "
        f"BatchFlag={not asked.interactive:d} Reboot=0 ExitCode={r.exit[0]}:{r.exit[1]}"
    )
    yield from ["DerivedExitCode=0:0"] * with_details
    yield f"RunTime={full_clock(r.ran_s)} TimeLimit={limit} TimeMin=N/A"
    yield f"SubmitTime={submitted} EligibleTime={eligible}"
    yield f"AccrueTime={eligible}"
    yield f"StartTime={start} EndTime={end} Deadline=N/A"
    evaluated = moment(shell, r.started_at or timezone.now())
    yield f"SuspendTime=None SecsPreSuspend=0 LastSchedEval={evaluated} Scheduler=Main"
    yield f"Partition={r.partition} AllocNode:Sid={details.host or NULL}:0"
    only, excluded = compress(asked.only_nodes), compress(asked.excluded_nodes)
    yield f"ReqNodeList={only or NULL} ExcNodeList={excluded or NULL}"
    yield f"NodeList={r.node_list}"
    yield from (f"BatchHost={name}" for name in r.node_names[:1])
    yield from _job_resources(r, with_details)
    yield f"Command={details.command or NULL}"
    yield f"WorkDir={details.workdir or NULL}"
    yield from [f"Comment={r.option('comment')} "] * ("comment" in details.options)
    yield f"StdErr={r.output_file(is_errors=True)}"
    yield "StdIn=/dev/null"
    yield f"StdOut={r.output_file(is_errors=False)}"
    yield "Power="
    yield from (f"TresPer{per.title()}={gpus}" for per, gpus in sorted(r.gpus_asked.items()))


def _job_resources(r: Record, with_details: bool) -> Iterator[str]:
    details = r.details
    yield (
        f"NumNodes={r.nodes} NumCPUs={r.cpus} NumTasks={r.tasks} "
        f"CPUs/Task={details.cpus_per_task} ReqB:S:C:T=0:0:*:*"
    )
    yield f"TRES={spelling.pairs(r.resources())}"
    yield f"Socks/Node=* NtasksPerN:B:S:C={details.tasks_per_node}:0:*:* CoreSpec=*"
    for worker in r.workers if with_details else ():
        gpus = [claim.gpu for claim in worker.all_claims]
        indices = spelling.ranges(gpu.index for gpu in gpus)
        count = r.gpus_held([worker]).total()
        gres = f"{r.gpu_resource}:{gpus[0].type}:{count}(IDX:{indices})" if gpus else ""
        yield f"  Nodes={worker.node} Mem={worker.memory_mib} GRES={gres}"
    per = "CPU" if "mem-per-cpu" in details.options else "Node"
    yield f"MinCPUsNode={r.least_cpus} MinMemory{per}={r.least_memory} MinTmpDiskNode=0"
    yield f"Features={r.option('constraint')} DelayBoot=00:00:00"
    shares = "NO" if r.asked.exclusive else "OK"
    yield f"OverSubscribe={shares} Contiguous=0 Licenses=(null) Network=(null)"


def _nodes(call: Call, options: Options, names: str) -> None:
    known = {host.node.name: host for host in nodes.hosts()}
    for name in hosts(names) or known:
        if name not in known:
            call.reply.say(f"Node {name} not found")
            call.reply.exit_code = 1
        else:
            _say(call, options, _node(call, known[name], "details" in options))


def _node(call: Call, host: Host, with_details: bool) -> Iterator[str]:
    node, features = host.node, ",".join(host.features) or NULL
    state = _NODE_STATES.get(host.state, host.load.upper() + "+DRAIN" * host.is_out)
    used_gpus = Counter({kind: len(host.used_of(kind)) for kind in host.gpus})
    used = {"cpu": host.used_cpus, "mem": spelling.memory(host.used_mib)} if host.used_cpus else {}
    yield f"NodeName={node.name} CoresPerSocket={node.cpus} "
    yield f"CPUAlloc={host.used_cpus} CPUEfctv={node.cpus} CPUTot={node.cpus} CPULoad=N/A"
    yield f"AvailableFeatures={features}"
    yield f"ActiveFeatures={features}"
    yield f"Gres={host.gres}"
    yield from [f"GresUsed={host.gres_used}"] * with_details
    address, hostname = node.address or node.name, node.hostname or node.name
    yield f"NodeAddr={address} NodeHostName={hostname} Version={SLURM_VERSION}"
    free_mib = max(node.memory_mib - host.used_mib, 0)
    yield (
        f"RealMemory={node.memory_mib} AllocMem={host.used_mib} FreeMem={free_mib} "
        "Sockets=1 Boards=1"
    )
    yield f"State={state} ThreadsPerCore=1 TmpDisk=0 Weight=1 Owner=N/A MCS_label=N/A"
    yield f"Partitions={','.join(host.partitions)} "
    yield f"CfgTRES={_resources([host])}"
    gres = spelling.gpu_resources(+used_gpus) | spelling.gpu_resources(host.used_shards, "shard")
    yield f"AllocTRES={spelling.pairs(used | gres)}"
    if host.is_out:
        yield f"Reason={host.reason} [{CLUSTER_NAME}@{moment(call.shell, node.out_since)}]"


def _resources(members: list[Host], **more: int) -> str:
    cpus, mib = sum(h.node.cpus for h in members), sum(h.node.memory_mib for h in members)
    gpus = spelling.gpu_resources(sum((host.gpus for host in members), Counter()))
    return spelling.pairs(
        {"cpu": cpus, "mem": spelling.memory(mib), **more, "billing": cpus, **gpus}
    )


def _partitions(call: Call, options: Options, wanted: str) -> None:
    known, limit_s = nodes.partitions(nodes.hosts()), nodes.longest_run_s(call)
    if wanted and wanted.lower() not in known:
        call.reply.exit_code = 1
        return call.reply.say(f"Partition {wanted} not found")
    for name in [wanted.lower()] if wanted else known:
        members = known[name]
        lines = (
            f"PartitionName={name}",
            "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL",
            f"AllocNodes=ALL Default={'YES' if name == DEFAULT_PARTITION else 'NO'} QoS=N/A",
            "DefaultTime=NONE DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO",
            f"MaxNodes=UNLIMITED MaxTime={full_clock(limit_s) if limit_s else 'UNLIMITED'} "
            "MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED",
            f"Nodes={compress(host.node.name for host in members) or NULL}",
            "PriorityJobFactor=1 PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO",
            "OverTimeLimit=NONE PreemptMode=REQUEUE",
            f"State=UP TotalCPUs={sum(host.node.cpus for host in members)} "
            f"TotalNodes={len(members)} SelectTypeParameters=NONE",
            "JobDefaults=(null)",
            "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED",
            f"TRES={_resources(members, node=len(members))}",
        )
        _say(call, options, lines)
    return None


def _config(call: Call, *_: object) -> None:
    """The settings that tools read."""
    said = {
        "AccountingStorageType": "accounting_storage/slurmdbd",
        "ClusterName": CLUSTER_NAME,
        "GresTypes": "gpu",
        "JobAcctGatherType": "jobacct_gather/none",
        "JobRequeue": 1,
        "KillWait": f"{settings.STOP_GRACE_S:g} sec",
        "MaxArraySize": settings.MAX_SWEEP_TASKS + 1,
        "MaxJobCount": settings.MAX_QUEUED_JOBS,
        "MinJobAge": f"{selection.KEPT_S} sec",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_MEMORY",
        "SLURM_VERSION": SLURM_VERSION,
    }
    call.reply.say(f"Configuration data as of {moment(call.shell, timezone.now())}")
    for name, value in said.items():
        call.reply.say(f"{name:23} = {value}")
    call.reply.say(f"\n{IS_UP}")


def _names(text: str) -> list[str]:
    """With any repeats."""
    hosts(text)  # for its limit on the whole
    return [name for part in listed(",".join(text.split())) for name in hosts(part)]


def _hostnames(call: Call, _: Options, text: str) -> None:
    if not (names := _names(text or call.shell.env.get("SLURM_JOB_NODELIST", ""))):
        call.reply.complain("scontrol: error: host list is empty")
    for name in names:
        call.reply.say(name)


def _names_or_file(call: Call, text: str) -> list[str]:
    is_file = PurePosixPath(text).is_absolute()
    return _names(call.read_file(text).data.decode(errors="replace") if is_file else text)


def _hostlist(call: Call, _: Options, text: str) -> None:
    call.reply.say(compress(_names_or_file(call, text)))


def _sorted_hostlist(call: Call, _: Options, text: str) -> None:
    call.reply.say(compress(sorted(_names_or_file(call, text), key=hostranges.order)))
