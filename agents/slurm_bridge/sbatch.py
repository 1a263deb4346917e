"""A launch as the files of a job's folder, and sbatch's flags. Pure."""

import math
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from agents.node.orders import STANDARD_PATH
from agents.protocol import curve_file, masking, path_variables, progress, training
from agents.protocol.messages import RENDEZVOUS_PORTS
from agents.protocol.slurm import CONFIRM_S, UNTYPED, SlurmLaunch
from agents.protocol.slurm_syntax.conventions import file_name
from agents.protocol.worker import GPU_MEMORY_VARIABLE
from agents.slurm_bridge import versions
from agents.slurm_bridge.listing import NodeRow
from agents.slurm_bridge.nodes import counts_memory
from agents.slurm_bridge.status_files import HEARTBEAT

JOB_SCRIPT = Path(__file__).with_name("job.sh").read_text()
MASKING = Path(masking.__file__).read_text()
_PYTHONS = ("/usr/bin/python3", "/usr/libexec/platform-python", sys.executable, "python3")
_CALLS_SRUN = re.compile(r"^[^#\n]*(?<![-\w.])srun(?![-\w./])", re.MULTILINE)
_KNOWN_ONLY_THERE = re.compile(r"(%%|%[0-9]{0,2}[AJjN])")


@dataclass(frozen=True)
class Rules:
    """How one bridge runs jobs."""

    # Only the bridge of `gpuyard-server up`: even root submits jobs as itself.
    as_own_account: bool = False
    spool: str = "~/.gpuyard/slurm"  # it must be the same folder on every node
    confirm_s: float = CONFIRM_S
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Owner:
    name: str
    uid: int
    home: str
    shell: str


def folder_for(key: str, rules: Rules, owner: Owner) -> str:
    """Its name carries the token, so Slurm shows that as the job's command, which cannot change."""
    return f"{_absolute(rules.spool.replace('%u', owner.name), owner)}/gpuyard-{key}"


def workdir_for(launch: SlurmLaunch, owner: Owner) -> str:
    return _absolute(launch.workdir, owner)


def runs_on_each_node(launch: SlurmLaunch) -> bool:
    """As on the portal's own nodes. A job that calls srun starts its own tasks."""
    calls_srun = _CALLS_SRUN.search(launch.script or launch.command)
    return len(launch.submission.keys) > 1 and not launch.batch and not calls_srun


def files(launch: SlurmLaunch, folder: str, rules: Rules, owner: Owner) -> dict[str, str]:
    """The job's variables stay in a file of their own, since Slurm may store scripts."""
    ranks = range(len(launch.submission.keys))
    # Made in advance, since NFS remembers for a while that a file does not exist.
    by_rank = (f"{name}-{rank}" for name in ("log", "end") for rank in ranks)
    return {
        **dict.fromkeys(["start", HEARTBEAT, "shares", *by_rank], ""),
        "job.sh": JOB_SCRIPT,
        "script": launch.script,
        "prelude": launch.prelude and f"{launch.prelude}exec {shlex.join(_argv(launch, folder))}\n",
        **_secret_files(launch.secrets),
        "settings": "".join(
            f"{k}={v}\n" for k, v in _settings(launch, folder, rules, owner).items()
        ),
        "env": "".join(
            [
                *_exports(_variables(launch, folder, rules, owner)),
                *path_variables.as_shell((name, launch.env[name]) for name in launch.expanded),
            ]
        ),
    }


def _secret_files(secrets: Mapping[str, str]) -> dict[str, str]:
    exports = _exports({**secrets, masking.NAMES_VARIABLE: ",".join(secrets)})
    return {"secrets": "".join(exports), "masking.py": MASKING} if secrets else {}


def command(launch: SlurmLaunch, folder: str, nodes: Mapping[str, NodeRow]) -> list[str]:
    asked = launch.submission
    may_requeue = launch.batch and launch.batch.may_requeue
    flags = [
        *("--parsable", "--export=ALL", "--open-mode=append"),
        f"--job-name={asked.name}",
        f"--comment=gpuyard:{asked.keys[0]}",
        f"--output={folder.replace('%', '%%')}/log-0",
        "--requeue" if may_requeue else "--no-requeue",
        f"--nodes={len(asked.keys)}",
        *([f"--time={math.ceil(launch.time_limit_s / 60)}"] if launch.time_limit_s else []),
        *_gpu_flags(launch, nodes),
        *asked.flags,
    ]
    if not all(map(counts_memory, nodes.values())):  # such a node would refuse any amount
        flags = [flag for flag in flags if not flag.startswith("--mem=")]
    return ["sbatch", *flags, f"{folder}/job.sh", folder]


def _gpu_flags(launch: SlurmLaunch, nodes: Mapping[str, NodeRow]) -> Iterator[str]:
    asked = launch.submission
    spelled = {kind.type.lower(): kind.type for node in nodes.values() for kind in node.gpus}
    is_named = len(asked.gpu_types) == 1 and asked.gpu_types != (UNTYPED,)
    is_named = is_named and versions.may_name_type(asked.gpus_per_task)
    kind = f"{spelled.get(asked.gpu_types[0], asked.gpu_types[0])}:" if is_named else ""
    excluded = {name for name in asked.excluded_nodes if name in nodes}
    if asked.shards:  # the portal has excluded the nodes with other types, or other shards
        usable = (n for n in nodes.values() if n.name not in excluded and "shard" in n.gpu_parts)
        is_mixed = any(len({each.type for each in node.gpus}) > 1 for node in usable)
        yield versions.shard_flag(asked.shards, kind.removesuffix(":"), is_named and is_mixed)
    elif sum(asked.gpus):
        is_even = len(set(asked.gpus)) == 1
        yield (
            f"--gpus-per-node={kind}{asked.gpus[0]}"
            if is_even
            else f"--gpus={kind}{sum(asked.gpus)}"
        )
        if asked.gpus_per_task:
            yield f"--gpus-per-task={asked.gpus_per_task}"
        for node in () if is_named else nodes.values():  # Slurm would take any type
            types = {each.type.lower() or UNTYPED for each in node.gpus}
            if types and types.isdisjoint(asked.gpu_types):
                excluded.add(node.name)
    if excluded:
        yield f"--exclude={','.join(sorted(excluded))}"


def _settings(launch: SlurmLaunch, folder: str, rules: Rules, owner: Owner) -> dict[str, str]:
    """As shell words."""
    keys, limit_s, batch = launch.submission.keys, launch.time_limit_s, launch.batch
    one_task_a_node = [f"--nodes={len(keys)}", f"--ntasks={len(keys)}", "--ntasks-per-node=1"]
    plain: dict[str, object] = {
        "key": keys[0],
        "confirm_s": rules.confirm_s or 0,
        "workdir": workdir_for(launch, owner),
        "umask": f"{launch.umask:03o}",
        "on_each_node": "yes" * runs_on_each_node(launch),
        "is_slurm_script": "yes" * bool(batch),
        "append": "yes" * bool(batch and batch.append),
        "limit_s": limit_s or "",
        "grace_s": launch.grace_s,
        "signal": launch.signal,
        "signal_target": launch.signal_target,
        "warn_after_s": max((limit_s or 0) - launch.signal_lead_s, 0),
        "save_s": launch.saving.save_s if launch.saving else "",
        "longest_save_s": launch.saving.longest_save_s if launch.saving else "",
        "spared": " ".join(training.SPARED),
        "in_a_step": versions.IN_A_STEP,
        "first_port": RENDEZVOUS_PORTS.start,
        "ports": len(RENDEZVOUS_PORTS),
    }
    lists = {
        "keys": keys,
        "pythons": _PYTHONS if launch.secrets else (),
        "argv": ["/bin/bash", f"{folder}/prelude"] if launch.prelude else _argv(launch, folder),
        "srun_flags": [*one_task_a_node, "--kill-on-bad-exit=1", *versions.srun_flags(launch.cpus)],
    }
    names = {"SLURM_JOB_NAME": launch.submission.name, "SLURM_JOB_USER": owner.name}
    patterns = {"stdout": batch.stdout, "stderr": batch.stderr} if batch else {}
    return {
        **{name: shlex.quote(str(value)) for name, value in plain.items()},
        **{name: f"({shlex.join(words)})" for name, words in lists.items()},
        **dict.fromkeys(("stdout", "stderr"), "''"),
        **{name: _file_name(text, launch.env | names) for name, text in patterns.items()},
    }


def _file_name(pattern: str, env: Mapping[str, str]) -> str:
    """A shell word, since the job's id and node are known only once it runs."""
    env = {
        "SLURM_JOB_ID": "",
        "SLURMD_NODENAME": "",
        "SLURM_NODEID": "0",
        "SLURM_PROCID": "0",
        **env,
    }
    words = []
    for n, piece in enumerate([pattern] if "\\" in pattern else _KNOWN_ONLY_THERE.split(pattern)):
        if not n % 2 or piece == "%%" or (piece[-1] == "A" and "SLURM_ARRAY_JOB_ID" in env):
            words.append(shlex.quote(file_name(piece, env)))
        elif piece[-1] == "N":
            words.append("$SLURMD_NODENAME''")
        else:
            words.append(f'$(printf %0{min(int(piece[1:-1] or 1), 10)}d "$SLURM_JOB_ID")')
    return "".join(words)


def _argv(launch: SlurmLaunch, folder: str) -> list[str]:
    if not launch.script:
        return ["/bin/bash", "-c", "--", launch.command]
    first_line = (launch.script.lstrip() if launch.batch else launch.script).partition("\n")[0]
    interpreter = first_line[2:].strip().split(maxsplit=1) if first_line.startswith("#!") else []
    return [*(interpreter or ["/bin/bash"]), f"{folder}/script", *launch.args]


def _variables(launch: SlurmLaunch, folder: str, rules: Rules, owner: Owner) -> dict[str, str]:
    nodes = len(launch.submission.keys)
    slurm_path = str(Path(shutil.which("srun") or "/usr/bin/srun").parent)
    saving, workdir = launch.saving, workdir_for(launch, owner)
    each = max(launch.cpus // max(*launch.submission.gpus, 1), 1)
    return {
        "HOME": owner.home,
        "USER": owner.name,
        "LOGNAME": owner.name,
        "SHELL": owner.shell,
        "PATH": ":".join(dict.fromkeys([*STANDARD_PATH.split(":"), slurm_path])),
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "PET_NNODES": str(nodes if runs_on_each_node(launch) else 1),
        **({} if launch.batch else {"NNODES": str(nodes), "OMP_NUM_THREADS": str(each)}),
        **rules.env,
        **{name: value for name, value in launch.env.items() if name not in launch.expanded},
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPUYARD_ATTEMPT": str(launch.attempt),
        "GPUYARD_CURVES_FILE": f"{folder}/{curve_file.NAME}",
        **({GPU_MEMORY_VARIABLE: str(launch.gpu_memory_mib)} if launch.gpu_memory_mib else {}),
        "GPUYARD_JOB_ID": str(launch.job_id),
        "GPUYARD_PROGRESS_FILE": f"{folder}/{progress.FILE_NAME}",
        **(training.variables(saving.name, workdir, launch.signal) if saving else {}),
    }


def _exports(env: Mapping[str, str]) -> Iterator[str]:
    for name, value in env.items():
        if function := re.fullmatch(r"BASH_FUNC_([\w.:+-]+)%%", name):  # such as `module`
            yield f"eval {shlex.quote(f'{function[1]} {value}')} && export -f {function[1]}\n"
        else:
            yield f"export {shlex.quote(f'{name}={value}')}\n"


def _absolute(path: str, owner: Owner) -> str:
    return str(Path(owner.home, path.removeprefix("~/") if path != "~" else ""))
