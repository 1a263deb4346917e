"""`gpuyard profile`, `plan` and `train`. Importing this loads neither numpy nor PyTorch."""

import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from gpuyard import config, units
from gpuyard.cli.common import json_option
from gpuyard.client import Client
from gpuyard.console import echo
from gpuyard.errors import GpuyardError, UnreachableError
from gpuyard.planner import display, hardware, job_messages, model_sources, portal_plans
from gpuyard.planner.errors import PlanError
from gpuyard.planner.graphs.graph import Graph
from gpuyard.planner.hardware import Gpu
from gpuyard.planner.options import ALL_ENGINES, ENGINES, OBJECTIVES, PRECISIONS, Options
from gpuyard.planner.plan import ONLY_STEP_TIME

Command = Callable[..., None]
USUAL_NODE = 8  # GPUs, where there is no cluster to ask

NO_CLUSTER = "No cluster was asked. Sign in, or name its nodes with --node."
SUBMITTED = (
    *("steps", "checkpoints", "checkpoint_every_s", "time_limit_s", "memory_mib"),
    *("python", "name", "team"),
)

measure_option = click.option("--measure", is_flag=True, help="Time it on this machine's device.")
output_option = click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Save it to this file."
)
SEARCH_OPTIONS = (
    click.option(
        "--engine",
        type=click.Choice((*ENGINES, ALL_ENGINES), False),
        help="all compares them, and keeps the best.  [dp; gabra on unlike GPUs]",
    ),
    click.option(
        "--gpu-type",
        "gpu_types",
        multiple=True,
        metavar="TYPE",
        help="May be repeated.  [the best]",
    ),
    click.option("--batch-size", type=int, help="Samples in a step, over all GPUs.  [the model's]"),
    click.option("--stages", type=int, help="Fix their number."),
    click.option("--replicas", type=int, help="Fix their number."),
    click.option("--microbatches", type=int, help="Fix their number, for each replica."),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS, False),
        help="bfloat16 is mixed precision.  [bfloat16 where it gains]",
    ),
    click.option(
        "--recompute/--no-recompute",
        default=None,
        help="Activations, in the backward pass.  [where needed]",
    ),
    click.option(
        "--shard-optimizer/--no-shard-optimizer",
        default=None,
        help="Its state, over the replicas.  [where needed]",
    ),
    click.option(
        "--staleness", type=int, help="Asynchronous SGD: steps that a gradient lags.  [0]"
    ),
    click.option(
        "--network-gbit", "network_gbit_s", type=float, help="Between nodes, a second.  [25]"
    ),
    click.option("--seed", type=int, help="Of the search, the weights and the data's order.  [0]"),
    click.option(
        "--search-time", type=units.parse_duration, metavar="TIME", help="At most.  [30s; mars: 2m]"
    ),
)


def search_options(command: Command) -> Command:
    for option in reversed(SEARCH_OPTIONS):
        command = option(command)
    return command


def _options(values: dict[str, Any]) -> Options:
    types = [name for names in values["gpu_types"] for name in names.split(",")]
    return Options.of({**values, "gpu_types": types, "time_limit_s": values["search_time"]})


@click.command()
@click.argument("model")
@output_option
@measure_option
@json_option
@click.option("--packed", is_flag=True, hidden=True, help="One line, for the portal to read.")
def profile(model: str, output: Path | None, measure: bool, as_json: bool, packed: bool) -> None:
    """Trace MODEL, a module:factory, into a graph that the portal or `plan` can read."""
    graph = model_sources.graph_of(model, measure).to_json()
    _write(output, graph)
    echo(json.dumps(graph) if as_json else display.graph(graph))
    if packed:
        echo(f"\n{job_messages.GRAPH_MARK}{job_messages.pack(graph)}")
    elif not (output or as_json):
        echo("Add --output FILE to save the graph.", err=True)


@click.command()
@click.argument("model")
@click.option("-g", "--gpus", type=int, required=True, help="At most so many, up to 64.")
@click.option("--objective", type=click.Choice(OBJECTIVES, False), help="[step-time]")
@search_options
@click.option(
    "--node",
    "nodes",
    multiple=True,
    metavar="TYPE:COUNT[:GIB][:nvlink]",
    help="Plan for these nodes, not the cluster's; may be repeated.",
)
@measure_option
@click.option("--scaling", is_flag=True, help="Also predict 1 to 64 GPUs.")
@click.option("--portal", is_flag=True, help="Search in the portal, and keep the plan there.")
@output_option
@json_option
def plan(model: str, portal: bool, output: Path | None, as_json: bool, **values: Any) -> None:
    """Split MODEL over GPUs, and predict its speed.

    MODEL is module:factory, a graph file, or a built-in such as vit-large or gpt-1.5b.
    """
    options = _options(values)
    if portal and (values["nodes"] or options.objective != "step-time"):
        raise click.UsageError("The portal plans for step time on its own nodes.")
    graph = model_sources.graph_of(model, values["measure"])
    if portal:
        found = _in_portal(Client(), graph, options)["result"]
    else:
        found = _here(graph, options, values["nodes"], values["scaling"])
    _write(output, {**found, "graph": graph.to_json()})
    if as_json:
        echo(json.dumps(found, indent=2))
    else:
        display.plan(found)


@click.command()
@click.argument("model", metavar="MODEL|PLAN")
@click.option("-g", "--gpus", type=int, help="At most so many, up to 64.")
@click.option("--steps", type=int, required=True, help="Optimizer steps in all.")
@search_options
@click.option("--checkpoints", metavar="PATH", help="It resumes from there.  [checkpoints/job-ID]")
@click.option(
    "--checkpoint-every",
    "checkpoint_every_s",
    type=units.parse_duration,
    metavar="TIME",
    help="[10m]",
)
@click.option(
    "-t", "--time", "time_limit_s", type=units.parse_duration, metavar="TIME", help="Limit, as 12h."
)
@click.option(
    "--memory", "memory_mib", type=units.parse_memory, metavar="SIZE", help="RAM for each node."
)
@click.option("--python", default=sys.executable, metavar="PATH", help="On the nodes.  [this one]")
@click.option("--workdir", default=".", metavar="PATH", help="On the nodes.  [the current folder]")
@click.option("-J", "--name", help="Everyone sees it.")
@click.option("--team", help="[your first]")
@json_option
def train(model: str, workdir: str, as_json: bool, **values: Any) -> None:
    """Plan MODEL in the portal, submit it as a job, and print the job's id.

    A number in its place is a plan that the portal already has.
    """
    client = Client()
    body = {name: value for name in SUBMITTED if (value := values.pop(name)) is not None}
    asked = {name: value for name, value in values.items() if value not in (None, ())}
    if not (model.isascii() and model.isdigit()):
        number = _plan_for_job(client, model, asked)
    elif asked:
        raise click.UsageError(f"Plan {model} is made already, so {min(asked)} cannot be changed.")
    else:
        number = int(model)
    body["workdir"] = workdir if workdir.startswith(("/", "~")) else str(Path(workdir).resolve())
    job = portal_plans.run(client, number, body)
    echo(f"Submitted job {job.id}: {job.url}", err=True)
    echo(json.dumps(job.data, indent=2) if as_json else job.id)


def _plan_for_job(client: Client, model: str, given: dict[str, Any]) -> int:
    """A saved plan gives the options that no flag does."""
    asked = model_sources.saved_options(model)
    if asked.get("objective") == "max-load":
        raise PlanError(f"{ONLY_STEP_TIME} Plan the model again without --objective.")
    asked["search_time"] = asked.pop("time_limit_s", None)
    asked |= given
    if asked.get("gpus") is None:
        raise click.UsageError("Say how many GPUs, with --gpus.")
    options = _options({"gpu_types": (), **asked, "objective": None})
    graph = model_sources.graph_of(model)
    if graph.model is None:
        raise PlanError(model_sources.NOT_TRAINABLE)
    found = _in_portal(client, graph, options)
    echo("\n".join([found["result"]["verdict"], *found["result"]["notes"]]), err=True)
    return int(found["id"])


def _in_portal(client: Client, graph: Graph, options: Options) -> dict[str, Any]:
    body = {name: value for name, value in options.to_json().items() if name != "objective"}
    number = portal_plans.create(client, {**body, "graph": graph.to_json()})["id"]
    echo(f"Plan {number}: {portal_plans.url(client, number)}", err=True)
    with display.progress() as tell:
        return portal_plans.wait(client, number, tell)


def _here(graph: Graph, options: Options, nodes: tuple[str, ...], scaling: bool) -> dict[str, Any]:
    from gpuyard.planner.search import planning

    cluster, notes = hardware.from_specs(nodes), list[str]()
    if not cluster and options.objective == "step-time":
        cluster = _cluster(graph)
    if not cluster:
        cluster = _imagined(graph, options)
        notes = [NO_CLUSTER] if options.objective == "step-time" else []
    with display.progress() as tell:
        found = planning.make(graph, cluster, options, tell)
        found = planning.with_scaling(found, graph, cluster, options) if scaling else found
    return replace(found, notes=(*notes, *found.notes)).to_json()


def _cluster(graph: Graph) -> tuple[Gpu, ...]:
    try:
        config.resolve(None, None)
    except GpuyardError:
        return ()
    try:
        client = Client()
        gpus = hardware.from_nodes(client.nodes())
        return hardware.corrected(gpus, portal_plans.corrections(client, graph.weight_bytes))
    except UnreachableError as error:
        raise PlanError(f"{error} To plan without the portal, name the GPUs with --node.") from None


def _imagined(graph: Graph, options: Options) -> tuple[Gpu, ...]:
    is_load = options.objective == "max-load"
    width = options.gpus if is_load else USUAL_NODE
    count, types = -(-options.gpus // width), options.gpu_types or (hardware.REFERENCE,)
    gpus = hardware.from_specs([f"{name}:{width}" for name in types for _ in range(count)])
    if is_load and graph.device_memory_bytes is not None:
        return tuple(replace(gpu, memory_bytes=graph.device_memory_bytes) for gpu in gpus)
    return gpus


def _write(path: Path | None, document: object) -> None:
    try:
        if path:
            path.write_text(json.dumps(document) + "\n")
    except OSError as error:
        raise PlanError(f"Cannot write {path}: {error.strerror}.") from None
