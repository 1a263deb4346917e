"""All that differs between Slurm's releases, as far as the bridge is concerned.

The bridge reads plain text, through the fields named here. `--json` is not used: its layout changes
with each release, and it needs a plugin that sites may not have built.
"""

import re
from typing import NamedTuple

# For sinfo and squeue --Format, and sacct --format. Every supported release has them all.
NODE_FIELDS = (
    *("NodeList", "NodeAddr", "StateComplete", "CPUsState", "Memory", "AllocMem"),
    *("Gres", "GresUsed", "PartitionName", "Features", "Reason"),
)
JOB_FIELDS = (
    *("JobID", "JobArrayID", "UserID", "UserName", "State", "Reason", "NodeList", "exit_code"),
    *("RestartCnt", "SubmitTime", "StartTime", "EndTime", "Name", "Comment", "Command"),
)
ENDED_JOB_FIELDS = (
    "JobIDRaw",
    "UID",
    "State",
    "ExitCode",
    "Start",
    "End",
    "NodeList",
    "SubmitLine",
)

# A state that is not listed counts as alive, so a new one never frees a GPU too soon.
OVER = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"}
    | {"PREEMPTED", "TIMEOUT"}
)
WAITING = frozenset(
    {"PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
)
# A node's state is a base and flags. Others, such as powered_down and planned, take jobs.
NODE_DOWN = frozenset({"down", "error", "future", "inval", "invalid_reg", "unknown"})
NODE_ASLEEP = frozenset({"powered_down", "powering_down", "powering_up"})  # so it need not respond
NODE_DRAINED = frozenset(
    {"drain", "drained", "draining", "fail", "failing", "maint", "maintenance", "reboot_issued"}
    | {"reboot_requested"}
)

# In the environment of an srun's task. In 26.05 a batch script has the variable too, below zero.
IN_A_STEP = "^SLURM_STEP_ID=[0-9]"

# gpu:a100:4(S:0-1) and gpu:a100:2(IDX:0,3); with gres: before it up to 22.05 and gres/ since.
# Shards and MPS are shard:3(IDX:1) in 22.05, and shard:a100:3(0/8,3/8) in later releases.
_GRES = r"(?:^|,)(?:gres[:/])?{}(?::(\(null\)|[^:,()=]+))?[:=](\d+)(K?)(?:\(([^)]*)\))?"
GPU_PARTS = ("shard", "mps")
_NOT_NOW = re.compile(
    r"MaxSubmit|GrpSubmit|inactive or drain|temporarily unavailable|job queue full"
    r"|submissions disabled|MaxJobCount",
    re.IGNORECASE,
)
_UNCLEAR = re.compile(
    r"Unable to contact|timed out|Zero Bytes|connect|Communication|Transport endpoint|standby"
    r"|authentication|Munge|Unexpected (missing socket|message)|Broken pipe|insane",
    re.IGNORECASE,
)


class Gpus(NamedTuple):
    type: str  # "" for none
    number: int
    indices: tuple[int, ...]


def gpus(gres: str, resource: str = "gpu") -> list[Gpus]:
    return [
        Gpus("" if kind == "(null)" else kind, int(number) * (1024 if kilo else 1), _in_use(which))
        for kind, number, kilo, which in re.findall(_GRES.format(resource), gres)
    ]


def _in_use(which: str) -> tuple[int, ...]:
    if which.startswith("IDX:"):
        return numbers(which)
    return tuple(n for n, part in enumerate(which.split(",")) if re.match(r"[1-9]\d*/", part))


def numbers(ranges: str) -> tuple[int, ...]:
    """Of a text such as 0-2,5."""
    pairs = re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", ranges)
    return tuple(n for first, last in pairs for n in range(int(first), int(last or first) + 1))


def exit_code(text: str) -> int:
    """128 + N for a signal. squeue of 22.05 prints a wait status; 24.11 and sacct print 3:0."""
    first, *second = map(int, re.findall(r"\d+", text)[:2] or ["0"])
    code, signal = (first, second[0]) if second else divmod(first, 256)
    return 128 + signal % 128 if signal else code % 256


def may_name_type(gpus_per_task: int) -> bool:
    """With a type in --gpus-per-task, the srun of 22.05 gives its tasks no GPU at all."""
    return not gpus_per_task


def shard_flag(count: int, kind: str, is_type_needed: bool) -> str:
    """With a type among its shards, a job's srun fails in 22.05. So it is named only at need."""
    return f"--gres=shard:{kind}:{count}" if is_type_needed else f"--gres=shard:{count}"


def srun_flags(cpus_per_task: int) -> list[str]:
    """22.05 and 23.02 do not pass --cpus-per-task on from sbatch. Later ones accept a repeat."""
    return [f"--cpus-per-task={cpus_per_task}"]


def is_refusal(message: str) -> bool:
    """Whether sbatch's error says that there is no job, and that asking again will not help."""
    is_about_the_job = "error:" in message or "unrecognized option" in message
    return is_about_the_job and not (_NOT_NOW.search(message) or _UNCLEAR.search(message))
