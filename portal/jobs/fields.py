"""A job's fields, each declared once.

REST's serializer and schema, the form, copies, templates and the reference all come from here.
The client's `gpuyard.fields` lists them again, and a test compares the two.
"""

# ruff: noqa: RUF009  (`declare` returns a dataclasses.field)

import hashlib
import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agents.protocol.messages import SLURM_SCRIPTS
from agents.protocol.worker import SignalTarget
from portal.jobs import field_types as types
from portal.jobs import variables
from portal.jobs.declaration import Input, Section, SeenBy, declare, declared_in
from portal.jobs.sbatch.batch import Batch
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import ALL_CPUS, Request


@dataclass(frozen=True)
class Columns:
    """The fields that are not stored as given. `submission` turns each into columns or rows."""

    name: str | None = declare(
        "",
        types.NAME,
        "Everyone sees it. Default: job-ID.",
        Input(Section.MAIN, 2, "Name", hint="Everyone sees it."),
        blank_is_absent=True,
    )
    team: str | None = declare(
        None,
        types.TEAM,
        "Whose share of the GPUs it uses. Default: your saved one, else your first.",
        Input(Section.MAIN, 2, "Team", hint="Whose GPUs it counts against."),
        blank_is_absent=True,
    )
    share_with_team: bool = declare(
        False,
        types.YES_OR_NO,
        "Teammates may see the command and output, but not the values in `env`.",
        Input(Section.SHARING, 1, "My team may see the command and output", hint=""),
        is_personal=True,
    )
    grid: dict[str, list[str]] | None = declare(
        None,
        types.GRID,
        "Makes it a sweep with one task for each combination. Each name becomes a variable.",
        Input(
            Section.SWEEP,
            1,
            "Grid",
            "LR = 0.1, 0.01, 0.001\nSEED = 1, 2, 3",
            hint="One task for each combination. The command reads them as $LR and $SEED.",
            lines=3,
        ),
        seen_by=SeenBy.INSIDERS,
    )
    array: dict[str, Any] | None = declare(
        None,
        types.ARRAY,
        "Makes it a sweep with one task for each of `indices`, `max_parallel` of them at once.",
        Input(Section.SWEEP, 2, "Or indices", "0-99", hint="In $GPUYARD_TASK_INDEX."),
    )
    held: bool = declare(
        False,
        types.YES_OR_NO,
        "It waits until it is released.",
        Input(Section.SWEEP, 4, "Hold it until I release it", hint=""),
        is_for_one_run=True,
    )
    origin: dict[str, Any] = declare(
        {},
        types.ORIGIN,
        "The shell that it was submitted from. The command line and Python send it.",
        seen_by=SeenBy.NOBODY,
    )


@dataclass(frozen=True)
class Resources:
    """The stored half that every member sees."""

    gpus: int | float | list[int] = declare(
        1,
        types.GPU_COUNTS,
        "The job's total, a list of acceptable totals, or a share of one GPU such as 0.25.",
        Input(Section.MAIN, 3, "GPUs", "1", hint="The total, a choice (4, 8) or a share (0.25)."),
    )
    nodes: int | None = declare(
        None,
        types.whole_number(1, 10_000),
        "A fixed number of nodes. Default: the fewest that fit.",
        Input(Section.NODES, 1, "Nodes", "fewest that fit", hint=""),
    )
    distributed: bool = declare(
        False,
        types.YES_OR_NO,
        "It may be spread over more nodes than it needs, to start sooner.",
        Input(Section.NODES, 2, "It may be spread over more nodes than it needs", hint=""),
    )
    gpu_types: list[str] = declare(
        [],
        types.GPU_TYPES,
        "The acceptable types, as the dashboard names them. Default: any.",
        Input(Section.MAIN, 4, "GPU types", hint="None ticked means any."),
    )
    min_gpu_memory_gib: float | None = declare(
        None,
        types.number(0, 100_000),
        "On each GPU. A card up to 7% short counts, so 24 matches an A10G, which has 22.5.",
        Input(Section.MAIN, 4, "GPU memory, at least (GiB)", hint="Of the whole card."),
    )
    shared_gpu_memory_gib: float | None = declare(
        None,
        types.SHARED_MEMORY,
        "Instead of whole GPUs: this much memory on one GPU, which other jobs may share.",
        Input(Section.MAIN, 3, "Or a share (GiB)", hint="Memory on one shared GPU."),
    )
    cpus: int | None = declare(
        None,
        types.whole_number(1, 100_000),
        "For each node. Default: in proportion to the GPUs.",
        Input(Section.NODES, 1, "CPUs a node", "by GPU count", hint=""),
    )
    memory_mib: int | None = declare(
        None,
        types.mebibytes(16, 2**30),
        "For each node. Default: in proportion to the GPUs.",
        Input(Section.NODES, 1, "Memory a node", "by GPU count", hint="Such as 32G."),
    )
    time_limit_s: int | None = declare(
        None,
        types.seconds(1, 10**9),
        "For each attempt. Default: none, or the longest that an admin allows.",
        Input(Section.MAIN, 3, "Time limit", "none", hint="Such as 90m, 12h or 2d."),
    )
    retries: int = declare(
        0,
        types.whole_number(0, 100),
        "Further attempts after a failure.",
        Input(Section.NODES, 1, "Retries", "0", hint=""),
    )
    priority: int = declare(
        0,
        types.whole_number(-1000, 1000),
        "Among your own jobs. Higher goes first.",
        Input(Section.SCHEDULING, 4, "Priority", "0"),
    )
    resumable: bool = declare(
        False,
        types.YES_OR_NO,
        "It checkpoints, so it may be stopped and moved. This implies `interruptible`.",
        Input(
            Section.SCHEDULING,
            1,
            "Resumable: it checkpoints, and picks up from there when it is run again",
            hint="It may borrow idle GPUs, and be moved to faster ones or paused for others.",
        ),
    )
    continuations: int = declare(
        0,
        types.whole_number(0, 1000),
        "For a resumable job: further attempts after a time limit. They spend no retry.",
        Input(
            Section.SCHEDULING,
            4,
            "Continuations",
            "0",
            hint="How often a resumable job goes on after its time limit.",
        ),
    )
    interruptible: bool = declare(
        False,
        types.YES_OR_NO,
        "It may borrow another team's idle GPUs, until that team needs them.",
        Input(Section.SCHEDULING, 2, "Interruptible: it may be run again from its start"),
    )
    signal: str | None = declare(
        None,
        types.SIGNAL,
        "Sent before its time limit or a preemption.",
        Input(Section.SCHEDULING, 3, "Warning signal"),
    )
    signal_lead_s: int = declare(
        60,
        types.seconds(1, 86400),
        "How long before the end the signal is sent, or a resumable job saves.",
        Input(Section.SCHEDULING, 3, "How long before", "60s", hint=""),
    )
    signal_target: SignalTarget = declare(
        "handlers",
        types.one_of(
            {"handlers": "processes that handle it", "main": "the first process", "all": "all"}
        ),
        "Which processes get the signal: those that handle it, the first one, or all.",
        Input(Section.SCHEDULING, 3, "Sent to", hint=""),
    )
    only_nodes: list[str] = declare(
        [],
        types.NODE_NAMES,
        "It runs on no other nodes.",
        Input(Section.NODES, 6, "Only on nodes", "any", hint=""),
    )
    excluded_nodes: list[str] = declare(
        [],
        types.NODE_NAMES,
        "It does not run on these nodes.",
        Input(Section.NODES, 6, "Not on nodes", "none", hint=""),
    )
    exclusive: bool = declare(
        False,
        types.YES_OR_NO,
        "No other job shares its nodes. It still gets only the GPUs that it asks for.",
        Input(Section.NODES, 3, "No other job shares its nodes", hint=""),
    )
    after: list[dict[str, Any]] = declare(
        [],
        types.DEPENDENCIES,
        "The conditions that it waits for. Each has a `job`, a `when`, and perhaps a `delay_s`.",
        Input(
            Section.SWEEP,
            3,
            "After jobs",
            "41, 42",
            hint="That must succeed first. Or as in Slurm: afterany:41.",
        ),
        is_for_one_run=True,
    )
    after_mode: str = declare(
        "all",
        types.one_of({"all": "all", "any": "any"}),
        "Whether all of the conditions in `after` must hold, or any one.",
        is_for_one_run=True,
    )
    singleton: bool = declare(
        False, types.YES_OR_NO, "It waits for your earlier jobs of the same name."
    )
    begin: str | None = declare(
        None,
        types.MOMENT,
        "It does not start before this time. ISO 8601, in UTC or with an offset.",
        Input(Section.SWEEP, 3, "Not before", "2030-01-31T18:00+01:00", "UTC, or with an offset."),
        is_for_one_run=True,
    )
    interactive: bool = declare(
        False,
        types.YES_OR_NO,
        "It goes ahead of your other jobs, has limits of its own, and ends if it idles.",
        Input(Section.CONTAINER, 2, "Interactive: I work inside it"),
    )
    web_tool: str | None = declare(
        None,
        types.TOOL_NAME,
        "jupyterlab or tensorboard; or any name, if the command serves HTTP on "
        "$GPUYARD_WEB_SOCKET. This implies `interactive`.",
        Input(
            Section.CONTAINER,
            3,
            "Web tool",
            "none",
            hint="Its name, if the command serves HTTP on $GPUYARD_WEB_SOCKET.",
        ),
        blank_is_absent=True,
    )
    lease_s: int | None = declare(
        None,
        types.seconds(10, 86400),
        "Cut off from the portal for so long, it is killed and run again.",
        Input(Section.SCHEDULING, 4, "Lease", "none"),
    )

    # The portal works these out. They are no part of a submission.
    extended_s: int = 0  # of its time limit, since submission
    features: list[str] = field(default_factory=list)  # what its nodes must be able to do
    signals: list[dict[str, Any]] = field(default_factory=list)  # see scheduling/signals.py
    whole_nodes: bool = False  # it gets all of each node's GPUs
    rounded_share: int = 0  # thousandths, if its nodes give only more than its share
    limit_is_default: bool = False  # its time limit is the longest that an admin allows
    files_on: list[str] = field(default_factory=list)  # the nodes with files too large to move
    # Whether it may use nodes that run only admins' jobs. None: as long as its owner is an admin.
    trusted: bool | None = None

    @property
    def gpu_counts(self) -> tuple[int, ...]:
        """How many cards it would run on. For a share, that is one."""
        if isinstance(self.gpus, list):
            return tuple(sorted(set(self.gpus)))
        return (math.ceil(self.gpus),)

    @property
    def share(self) -> int:
        """Thousandths of one GPU. 0 if it asks for whole ones, or for a share by its memory."""
        return round(self.gpus * WHOLE_GPU) if isinstance(self.gpus, float) else 0

    @property
    def share_memory_mib(self) -> int:
        return math.ceil((self.shared_gpu_memory_gib or 0) * 1024)

    @property
    def is_shared(self) -> bool:
        return bool(self.share or self.shared_gpu_memory_gib)

    @property
    def precedence(self) -> int:
        """Among its owner's jobs. An interactive one is ahead of any priority."""
        return self.priority + 10_000 * self.interactive

    @property
    def is_slurm_script(self) -> bool:
        return SLURM_SCRIPTS in self.features

    def request(self, account: str, is_admin: bool = False) -> Request:
        return Request(
            gpu_counts=self.gpu_counts,
            nodes=self.nodes,
            distributed=self.distributed,
            gpu_types=frozenset(self.gpu_types),
            min_gpu_memory_mib=round((self.min_gpu_memory_gib or 0) * 1024),
            cpus=ALL_CPUS if self.exclusive else self.cpus,
            memory_mib=self.memory_mib,
            account=account,
            by_member=not (is_admin if self.trusted is None else self.trusted),
            only_nodes=frozenset(self.files_on or self.only_nodes),
            excluded_nodes=frozenset(self.excluded_nodes),
            features=frozenset(self.features),
            share=self.rounded_share or self.share,
            share_memory_mib=self.share_memory_mib,
        )


@dataclass(frozen=True)
class Payload:
    """The stored half that only those see who may look inside the job."""

    command: str | None = declare(
        None,
        types.COMMAND,
        "A line for `bash -c`.",
        Input(
            Section.MAIN,
            1,
            "Command or script",
            "python train.py --epochs 10",
            hint="Run by bash, unless it begins with a #! line. "
            "#SBATCH lines fill the fields left empty.",
            lines=6,
        ),
    )
    script: str | None = declare(
        None, types.SCRIPT, "A whole script instead, run by its `#!` line or else by bash."
    )
    args: list[str] = declare(
        [],
        types.WORDS,
        "The script's arguments.",
        Input(Section.NODES, 5, "Script arguments", hint=""),
    )
    env: dict[str, str] = declare(
        {},
        types.VARIABLES,
        "Variables to set. Only the owner sees the values. Others get null, which sets nothing.",
        Input(
            Section.NODES,
            4,
            "Environment",
            "WANDB_PROJECT=demo",
            hint="One variable a line. Only you see the values.",
            lines=3,
        ),
        seen_by=SeenBy.OWNER,
    )
    secrets: list[str] = declare(
        [],
        types.SECRET_NAMES,
        "Names of your own secrets, or its team's. Each is set as a variable, and masked in logs.",
        Input(
            Section.NODES,
            4,
            "Secrets",
            "HF_TOKEN, WANDB_API_KEY",
            hint='Set as variables. <a href="/account/secrets/" target="_blank">Your secrets</a>',
        ),
    )
    workdir: str | None = declare(
        None,
        types.FOLDER,
        "On the node. It is made if missing. Default: your saved one, else home. "
        "The command line sends its own folder.",
        Input(Section.MAIN, 2, "Working folder", "~", hint="On the node. It is made if missing."),
        blank_is_absent=True,
    )
    setup: str | None = declare(
        None,
        types.SETUP,
        "A line of bash to run before the command. Default: your saved one. Empty: none.",
        Input(
            Section.NODES,
            4,
            "Run first",
            "nothing",
            hint="Such as: conda activate train. "
            '<a href="/account/defaults/" target="_blank">Your defaults</a>',
        ),
    )
    workload: str | None = declare(
        None,
        types.text(200),
        "Your runs with the same tag share their learned speeds.",
        Input(Section.SCHEDULING, 4, "Workload", "by the command"),
    )
    sbatch: list[str] | None = declare(
        None,
        types.WORDS,
        "Flags of sbatch, which override the script's. With them, any script is a Slurm script.",
        Input(Section.NODES, 5, "sbatch flags", "--ntasks=4", hint="They override the script's."),
    )
    image: str | None = declare(
        None,
        types.IMAGE,
        "The container to run in, such as docker.io/pytorch/pytorch, or a path on the node.",
        Input(Section.CONTAINER, 1, "Container image", "none"),
    )
    snapshot: str | None = declare(
        None,
        types.SNAPSHOT,
        "The id of uploaded code to run in, from `snapshots/`.",
        Input(Section.FILES, 1, "Run in a snapshot"),
        blank_is_absent=True,
    )
    outputs: list[str] = declare(
        [],
        types.OUTPUTS,
        "Files, folders or globs in the working folder, brought back when it ends.",
        Input(Section.FILES, 2, "Files to bring back", "model.pt, results/"),
    )
    notify: list[str] = declare(
        [],
        types.several_of(
            {name: name for name in ("started", "ended", "failed")}
            | {"preempted": "been preempted"}
        ),
        "Mail me about these, whatever my usual choice.",
        Input(Section.FILES, 3, "Also mail me when it has", hint=""),
        is_personal=True,
    )

    # The portal works these out. They are no part of a submission.
    stored_batch: dict[str, Any] | None = None
    stored_origin: dict[str, Any] = field(default_factory=dict)  # a Slurm script's is in its batch
    # Its owner's defaults that its shell overrides, for a node that lacks the shell's folders.
    fallback_env: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def batch(self) -> Batch | None:
        return None if self.stored_batch is None else Batch(**self.stored_batch)

    @property
    def origin(self) -> dict[str, Any]:
        """As a submission gives it."""
        if (batch := self.batch) is None:
            return self.stored_origin
        env = batch.option_variables | batch.inherited
        return batch.origin | ({"env": env} if env else {})

    @property
    def inherited(self) -> dict[str, str]:
        """The variables that it has from a shell."""
        return self.batch.inherited if self.batch else dict(self.stored_origin.get("env", {}))

    @property
    def directives(self) -> list[dict[str, Any]]:
        return self.batch.directives if self.batch else []

    def with_own(self, own: Mapping[str, Any]) -> "Payload":
        """A sweep's, with the fields in which one of its tasks differs."""
        if own.get("stored_batch") and self.stored_batch:
            own = {**own, "stored_batch": self.stored_batch | own["stored_batch"]}
        return replace(self, **own) if own else self

    def without_values(self, keep: Collection[str] = ()) -> "Payload":
        """As anyone but its owner sees it. A directive or a warning may quote a flag."""
        hide = variables.text_withheld
        directives = [
            each | {"text": each["text"] if each["line"] else hide(each["text"])}
            for each in self.directives
        ]
        directives = [each | {"note": hide(each["note"])} for each in directives]
        shown: dict[str, Any] = {"directives": directives, "inherited": {}, "option_variables": {}}
        shown["variables"] = self.batch and self.batch.variables | {"EXPORT_ENV": ""}
        return replace(
            self,
            env=variables.withheld(self.env, keep),
            sbatch=self.sbatch and variables.flags_withheld(self.sbatch),
            stored_batch=self.stored_batch and self.stored_batch | shown,
            setup=variables.setup_withheld(self.setup),
            stored_origin={},
            fallback_env={},
            warnings=[*map(hide, self.warnings)],
        )

    def workload_key(self, owner_id: int) -> str:
        """Runs with the same key share what is learned of their speed."""
        what = self.workload or [self.command, self.script, self.args]
        return hashlib.sha256(json.dumps([owner_id, what]).encode()).hexdigest()


_HALVES = {
    Payload: declared_in(Payload, SeenBy.INSIDERS),
    Resources: declared_in(Resources, SeenBy.MEMBERS),
}
FIELDS = declared_in(Columns, SeenBy.MEMBERS) | _HALVES[Payload] | _HALVES[Resources]


def stored_in(half: type[Resources | Payload], values: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a submission that belongs in this half."""
    return {name: values[name] for name in _HALVES[half] if name in values}


def as_fields(half: Resources | Payload) -> dict[str, Any]:
    return stored_in(type(half), vars(half))
