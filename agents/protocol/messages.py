"""The messages between an agent and the portal: JSON over one WebSocket.

Either side ignores fields that it does not know, so adding one needs no new version. The portal is
upgraded first. A job that needs a new field goes only to agents that list its feature.
"""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from agents.protocol.worker import Cause, KeptBy, SignalScope, SignalTarget

VERSION = 1
SOCKET_PATH = "/ws/agent/"
STREAM_PATH = "/ws/agent/streams/"
JOIN_PATH = "/api/v1/agent/join/"
LEAVE_PATH = "/api/v1/agent/leave/"
INSTALLER_PATH = "/api/v1/agent/install.sh"
SNAPSHOT_PATH = "/api/v1/agent/snapshots/"
OUTPUTS_PATH = "/api/v1/agent/outputs/"
# What a node can do. Slurm's nodes lack most of these, and agents of 0.1 lack EARLIER_FILES.
SLURM_SCRIPTS, FILES = "Slurm scripts", "snapshots and outputs"
STREAMS = "interactive jobs"
CONTAINERS, APPTAINER = "containers", "Apptainer"  # only where a runtime is installed
LEASES, EXTENSIONS = "leases", "extended time limits"
EARLIER_FILES = "resuming in a snapshot"
SECRETS = "secrets"
PRELUDES = "preparing the environment"
CONTINUATIONS = "continuations"
SIGNALS = "signals"
FOLDERS = "reading folders"
STEPS = "srun's binding, MPI and salloc"
STEP_CONTAINERS = "srun --container-image"  # only with Apptainer or Podman
DOCTOR = "the doctor"
GPU_SHARES = "shares of a GPU"
FEATURES = (
    GPU_SHARES,
    DOCTOR,
    STEPS,
    STEP_CONTAINERS,
    SLURM_SCRIPTS,
    FILES,
    STREAMS,
    CONTAINERS,
    APPTAINER,
    LEASES,
    EXTENSIONS,
    EARLIER_FILES,
    SECRETS,
    FOLDERS,
    PRELUDES,
    CONTINUATIONS,
    SIGNALS,
)
# Among what a node enforces: the means that keep a job within its share of a GPU.
SHARES_BY_DRIVER, SHARES_BY_WATCHDOG = "shares_by_driver", "shares_by_watchdog"
HEARTBEAT_S = 2.0
MAX_MESSAGE_BYTES = 8 << 20
RENDEZVOUS_PORTS = range(20_000, 30_000)

CLOSE_SUPERSEDED = 4409
CLOSE_BAD_MESSAGE = 4400

Key = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
# A worker's log, or its file of reported numbers, which is sent as a log is.
LogKey = Annotated[str, Field(pattern=r"^[0-9a-f]{32}(/curves)?$")]
Word = Annotated[str, Field(max_length=128, pattern=r"^[^\x00]*$")]
Text = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Offset = Annotated[int, Field(ge=0, lt=2**62)]
Time = Annotated[float, Field(ge=0, lt=2**34)]
Target = Literal["shell", "port", "web", "folder", "doctor"]


class Message(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        hide_input_in_errors=True,  # it may hold a secret
    )


class Device(Message):
    """A whole GPU or a MIG instance."""

    uuid: Word
    type: Word
    model: Word
    index: Count  # as nvidia-smi numbers it; for display only
    memory_mib: Count | None = None
    pci_bus_id: Word = ""
    minor: Count | None = None  # of /dev/nvidiaN
    parent_uuid: Word = ""  # the card that a MIG instance is part of
    link_group: Word = ""
    is_exclusive: bool = False  # its compute mode admits one process at a time
    not_ready: Text = ""  # why it must get no new job for now. One that is on it runs on


class GpuProcess(Message):
    pid: Count
    account: Word = ""
    memory_mib: Count | None = None
    utilization: float | None = None  # its part of the whole card's, in percent
    name: Word = ""
    is_outside: bool = False  # known not to belong to a job


class Xid(Message):
    """An error that NVIDIA's driver reported."""

    code: Count
    at: Time  # by the node's clock


class Sample(Message):
    """None is "unknown", never zero."""

    utilization: float | None = None
    memory_used_mib: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    processes: tuple[GpuProcess, ...] | None = None
    xids: Annotated[tuple[Xid, ...], Field(max_length=256)] = ()  # the latest of each code
    ecc_errors: Offset | None = None  # uncorrected, since the driver was loaded
    throttled: bool | None = None  # by the hardware, for heat or power
    needs_reset: bool | None = None  # or a reboot, by the driver's own word


class ShareUse(Message):
    """What a worker's own processes use of a GPU that it shares. None is "unknown"."""

    utilization: float | None = None  # in percent of the whole card
    memory_used_mib: float | None = None


class Inventory(Message):
    address: Word
    hostname: Word
    account: Word  # the agent's own Unix account
    is_root: bool
    cpus: Count
    memory_mib: Count
    simulated: bool
    enforced: tuple[Word, ...]
    devices: Annotated[tuple[Device, ...], Field(max_length=256)]
    driver: Word = ""
    problem: Text = ""
    unsure_because: Text = ""  # if set, a GPU that is not listed may still be there
    ephemeral_ports: tuple[Count, Count] = (32768, 60999)
    busy_ports: tuple[Count, ...] = ()
    disk_full: bool = False
    agent_version: Word = ""
    features: Annotated[tuple[Word, ...], Field(max_length=64)] = ()


class WorkerReport(Message):
    key: Key
    started_at: Time | None = None
    ending_at: Time | None = None  # its end is decided, but processes may be left
    ended_at: Time | None = None  # every process is gone
    cause: Cause | None = None
    exit_code: Annotated[int, Field(ge=0, le=255)] | None = None
    detail: Text = ""
    log_end: Offset = 0
    outputs_end: Offset = 0
    curves_end: Offset = 0
    time_limit_s: Count | None = None  # the one that it keeps, if it can be told another
    files_remarks: Text = ""
    files_left_in: Text = ""  # the snapshot's folder, if not all that it wrote came back
    share_kept_by: KeptBy = ""
    over_share_mib: Count | None = None  # what it used, if the watchdog stopped it


class Progress(Message):
    source: Literal["report", "output"]
    done: Annotated[float, Field(ge=0, lt=1e40)]
    total: Annotated[float, Field(gt=0, lt=1e40)] | None = None
    rate: Annotated[float, Field(gt=1e-40, lt=1e40)] | None = None  # steps a second
    is_complete: bool = False  # all of the job's work, and not just an epoch's


class LogChunk(Message):
    key: LogKey
    offset: Offset
    data: bytes


class Report(Message):
    """Agent to portal. The next one waits for this one's acknowledgement."""

    version: int = VERSION
    boot_id: Word
    sequence: Offset
    sent_at: Time
    inventory: Inventory | None = None  # in a session's first report, and when it changes
    # From a watch-only agent: the cards' minor numbers, in the order in which Slurm counts them.
    slurm_minors: Annotated[tuple[Count, ...], Field(max_length=256)] = ()
    workers: tuple[WorkerReport, ...] = ()
    samples: dict[Word, Sample] | None = None
    shares: dict[Key, ShareUse] = Field(default_factory=dict)  # with the samples
    logs: tuple[LogChunk, ...] = ()
    outputs: tuple[LogChunk, ...] = ()
    progress: dict[Key, Progress] = Field(default_factory=dict)
    cpu_s: dict[Key, Time] = Field(default_factory=dict)  # used so far, by the metered workers
    uptime_s: Time | None = None  # the node's clock for leases

    @field_validator("version")
    @classmethod
    def _same_version(cls, version: int) -> int:
        if version != VERSION:
            raise ValueError(f"the agent speaks protocol {version}: upgrade the portal")
        return version


class Peer(Message):
    name: str
    address: str
    port: int  # on which it waits for srun
    gpus: int


class Batch(Message):
    """What makes a job a Slurm script."""

    rank: int
    peers: tuple[Peer, ...]
    secret: str = Field(repr=False)  # shared by the attempt's nodes
    may_requeue: bool
    stdout: str
    stderr: str
    append: bool
    mounts: tuple[str, ...] = ()  # for the containers of its steps, as in `Container`


class Container(Message):
    image: str
    mounts: tuple[str, ...]  # each PATH or PATH:ro


def needs_apptainer(image: str) -> bool:
    """Any runtime pulls from a registry. The rest is Apptainer's."""
    return image.startswith(("/", "~")) or "://" in image.removeprefix("docker://")


class EarlierFiles(Message):
    """What a worker of an earlier attempt wrote into its snapshot's folder."""

    key: Key
    is_own: bool  # this worker takes that one's place


class Saving(Message):
    """What makes a job resumable."""

    name: str  # of the folders for its checkpoints. No other job has it
    save_s: float  # from TERM on, if it has named no signal
    longest_save_s: float  # for a trainer that is known to be saving


class Launch(Message):
    job_id: int
    attempt: int
    command: str
    script: str
    args: tuple[str, ...]
    env: dict[str, str]
    expanded: tuple[str, ...] = ()  # those of `env` to expand, in this order
    prelude: str = ""  # for a shell to run before the command, which inherits what it sets
    umask: int = 0o022
    workdir: str
    account: str
    gpus: tuple[str, ...]
    gpu_memory_mib: int | None = None  # what it may use, if it has a share of one GPU
    cpus: int
    memory_mib: int
    time_limit_s: int | None
    grace_s: float
    log_cap_bytes: int
    rank: int
    nodes: tuple[str, ...]
    master_address: str
    master_port: int
    addresses: tuple[str, ...] = ()  # of `nodes`, as they reach each other
    signal: str = ""  # the warning before a time limit or a preemption
    signal_lead_s: float = 0.0
    signal_target: SignalTarget = "handlers"
    saving: Saving | None = None
    batch: Batch | None = None
    snapshot: Annotated[str, Field(pattern=r"^([0-9a-f]{64})?$")] = ""  # its SHA-256
    outputs: tuple[str, ...] = ()
    outputs_cap_bytes: int = 0
    own_files_since: float | None = None  # when its first attempt was placed, for a later one
    earlier_files: tuple[EarlierFiles, ...] = ()  # each is laid over those before it
    earlier_folder: str = ""  # on this node, with files that were too large to come back
    web_tool: bool = False
    container: Container | None = None
    is_leased: bool = False
    meters_cpu: bool = False
    secrets: dict[str, str] = Field(default_factory=dict, repr=False)  # for no journal
    refusal: str = ""  # why it must fail to start, as when a secret has just been deleted
    job_token: str = Field("", repr=False)  # for Slurm's commands inside it


class Signal(Message):
    number: int  # it rises with each that is sent
    name: str
    scope: SignalScope


class Assignment(Message):
    key: Key
    launch: Launch | None = None  # left out once the portal knows that it started
    stop: bool = False
    warn_for_s: float = 0.0  # with `stop`: the job gets its warning first, and so long to act
    time_limit_s: int | None = None  # once it has been extended
    signals: tuple[Signal, ...] = ()  # the last few. Its supervisor delivers each once
    lease_until: float = 0.0  # on the clock of the report's `uptime_s`


class Call(Message):
    """Portal to agent, in a binary message: dial back with this ticket, for a stream into a job."""

    ticket: Key
    key: Key
    target: Target
    port: Annotated[int, Field(ge=0, lt=2**16)] = 0
    address: Word = ""  # for "doctor": connect to another node's doctor instead, which is here


class Desired(Message):
    """Portal to agent: everything that the node should be running or stopping."""

    version: int = VERSION
    acknowledged: int
    workers: tuple[Assignment, ...] = ()
    forget: tuple[Key, ...] = ()  # the portal holds their exits and logs
    is_drained: bool = False
    doctor_asked_at: float | None = None
    log_pause_s: float = 0.0  # between uploads of running jobs' logs, on a large cluster
    log_offsets: dict[LogKey, int] = Field(default_factory=dict)
    output_offsets: dict[Key, int] = Field(default_factory=dict)
