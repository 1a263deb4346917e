"""A job's fields, each with its type for Python and its flag. The portal validates them."""

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypedDict, get_args

from gpuyard import flags, units
from gpuyard.flags import Flag
from gpuyard.job import Job

SignalTarget = Literal["handlers", "main", "all"]
AfterMode = Literal["all", "any"]
Event = Literal["started", "ended", "failed", "preempted"]


class Array(TypedDict, total=False):
    indices: Sequence[int]
    max_parallel: int | None


class After(TypedDict, total=False):
    job: int | Job
    when: Literal["succeeded", "failed", "ended", "started", "task_succeeded"]
    delay_s: int


class Origin(TypedDict, total=False):
    dir: str
    host: str
    file: str
    path: str
    env: Mapping[str, str]
    only_tools: bool
    umask: int
    limits: Mapping[str, int]
    commands: Sequence[str]


class Fields(TypedDict, total=False):
    # The command line takes these from its arguments and its surroundings.
    script: str | None
    args: Sequence[str]
    origin: Origin

    gpus: Annotated[
        float | Sequence[int],
        Flag(
            "-g --gpus",
            "GPUs in all, or a share of one, as 0.25.  [1]",
            units.parse_counts,
            "N[,N...]",
        ),
    ]
    shared_gpu_memory_gib: Annotated[
        float | None,
        Flag(
            "--shared-gpu-memory",
            "Instead of whole GPUs: this much of one, as 10G.",
            flags.gibibytes,
            "SIZE",
        ),
    ]
    gpu_types: Annotated[
        Sequence[str],
        Flag(
            "--gpu-type", "Acceptable type; may be repeated.", metavar="TYPE", combine=flags.names
        ),
    ]
    min_gpu_memory_gib: Annotated[
        float | None, Flag("--gpu-memory", "On each GPU at least, as 40G.", flags.gibibytes, "SIZE")
    ]
    nodes: Annotated[int | None, Flag("-N --nodes", "Node count.  [the fewest that fit]", int)]
    cpus: Annotated[int | None, Flag("-c --cpus", "For each node.", int)]
    memory_mib: Annotated[
        int | None, Flag("--memory", "For each node, as 32G.", units.parse_memory, "SIZE")
    ]
    time_limit_s: Annotated[
        int | None, Flag("-t --time", "Limit, as 12h.", units.parse_duration, "TIME")
    ]
    name: Annotated[str | None, Flag("-J --name", "Everyone sees it.")]
    team: Annotated[str | None, Flag("--team", "[your default, else your first]")]
    workdir: Annotated[
        str | None, Flag("--workdir", "On the node.  [the current folder]", metavar="PATH")
    ]
    env: Annotated[
        Mapping[str, str],
        Flag(
            "-e --env",
            "Without a value, yours is passed on.",
            metavar="NAME[=VALUE]",
            combine=flags.variables,
        ),
    ]
    secrets: Annotated[
        Sequence[str],
        Flag(
            "--secret",
            "Set this secret as a variable; may be repeated.",
            metavar="NAME",
            combine=flags.names,
        ),
    ]
    setup: Annotated[
        str | None,
        Flag("--setup", "Run first, as: conda activate train  [your default]", metavar="LINE"),
    ]
    only_nodes: Annotated[
        Sequence[str], Flag("--only-node", "May be repeated.", metavar="NAME", combine=flags.names)
    ]
    excluded_nodes: Annotated[
        Sequence[str],
        Flag("--exclude-node", "May be repeated.", metavar="NAME", combine=flags.names),
    ]
    image: Annotated[
        str | None,
        Flag(
            "--image", "Run in this container: a registry's image, or a path.", flags.image, "TEXT"
        ),
    ]
    distributed: Annotated[
        bool, Flag("--distributed", "It may be spread over more nodes than it needs.", bool)
    ]
    retries: Annotated[int, Flag("--retries", "Further attempts after a failure.", int)]
    lease_s: Annotated[
        int | None,
        Flag(
            "--lease",
            "Cut off from the portal for so long, it is killed and run again.",
            units.parse_duration,
            "TIME",
        ),
    ]
    resumable: Annotated[
        bool, Flag("--resumable", "It checkpoints: it may be stopped and moved.", bool)
    ]
    continuations: Annotated[
        int, Flag("--continuations", "How often a resumable job goes on after its limit.", int)
    ]
    interruptible: Annotated[
        bool, Flag("--interruptible", "It may borrow GPUs, and be run again.", bool)
    ]
    signal: Annotated[
        str | None, Flag("--signal", "Sent before a time limit or a preemption.", metavar="NAME")
    ]
    signal_lead_s: Annotated[
        int, Flag("--signal-lead", "How long before.  [60s]", units.parse_duration, "TIME")
    ]
    signal_target: Annotated[
        SignalTarget,
        Flag(
            "--signal-target", "Which processes get it.  [handlers]", choices=get_args(SignalTarget)
        ),
    ]
    priority: Annotated[
        int, Flag("--priority", "Among your own jobs; higher goes first.  [0]", int)
    ]
    workload: Annotated[
        str | None,
        Flag("--workload", "Runs with one tag share their learned speeds.", metavar="TAG"),
    ]
    share_with_team: Annotated[
        bool, Flag("--share-with-team", "Teammates may see the command and output.", bool)
    ]
    array: Annotated[
        Array | None, Flag("-a --array", "A sweep of these indices.", units.parse_array, "0-99[%N]")
    ]
    grid: Annotated[
        Mapping[str, Sequence[str | float]] | None,
        Flag(
            "--grid",
            "A sweep over each combination; may be repeated.",
            metavar="NAME=A,B,C",
            combine=flags.grid,
        ),
    ]
    after: Annotated[
        Sequence[After | Job | int],  # a job or an id alone must succeed
        Flag(
            "--after",
            "WHEN: succeeded (default), failed, ended, started or task_succeeded.",
            metavar="JOB[:WHEN]",
            combine=flags.conditions,
        ),
    ]
    after_mode: Annotated[
        AfterMode,
        Flag("--after-mode", "Which of those must hold.  [all]", choices=get_args(AfterMode)),
    ]
    singleton: Annotated[
        bool, Flag("--singleton", "It waits for your earlier jobs of the same name.", bool)
    ]
    begin: Annotated[
        str | None,
        Flag("--begin", "Not before this. ISO 8601; UTC unless it has an offset.", metavar="DATE"),
    ]
    held: Annotated[bool, Flag("--hold", "It waits until `gpuyard release`.", bool)]
    snapshot: Annotated[
        str | os.PathLike[str] | None,  # an id, or the path of a folder to upload
        Flag("--snapshot", "Run in a copy of the current folder as it is now.", bool),
    ]
    outputs: Annotated[
        Sequence[str],
        Flag(
            "--output",
            "Bring it back when the job ends; may be a glob.",
            metavar="PATH",
            combine=flags.paths,
        ),
    ]
    notify: Annotated[
        Sequence[Event], Flag("--notify", "Mail me then.", choices=get_args(Event), combine=list)
    ]
    exclusive: Annotated[bool, Flag("--exclusive", "No other job shares its nodes.", bool)]
    sbatch: Annotated[
        Sequence[str] | None, Flag("--sbatch", "Flags of sbatch, in quotes.", shlex.split, "FLAGS")
    ]
    interactive: Annotated[
        bool, Flag("--interactive", "You work inside it; see `gpuyard shell`.", bool)
    ]
    web_tool: Annotated[
        str | None, Flag("--web-tool", "It serves HTTP on $GPUYARD_WEB_SOCKET.", metavar="NAME")
    ]


FLAGS: dict[str, Flag] = {
    name: flag
    for name, annotation in Fields.__annotations__.items()
    for flag in getattr(annotation, "__metadata__", ())
}
