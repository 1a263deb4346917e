"""`gpuyard node`: what admins do to nodes."""

from typing import Any

import click

from gpuyard import flags
from gpuyard.cli.common import json_option, show
from gpuyard.client import Client
from gpuyard.console import echo, table


@click.group()
def node() -> None:
    """For admins: check a node, set its variables, or choose who shares its GPUs."""


@node.command()
@click.argument("name")
@click.option("--last", is_flag=True, help="Only show what it found last time.")
@json_option
def doctor(name: str, last: bool, as_json: bool) -> None:
    """Run the node's checks, and wait for them. Exits with 1 unless they passed."""
    found = Client().node_doctor(name, run=not last)
    show(as_json, found, lambda: _checks(found["checks"]))
    raise SystemExit(0 if found["passed"] else 1)


def _checks(checks: list[dict[str, Any]]) -> None:
    for check in checks:
        echo(f"{check['status']:8} {check['name']:13} {check['text']}")
        if check["remedy"]:
            echo(f"{'':22} Remedy: {check['remedy']}")
    if not checks:
        echo("It has not run on this node yet.")


@node.command()
@click.argument("name")
@click.option("-e", "--env", multiple=True, metavar="NAME[=VALUE]", help="May be repeated.")
@click.option("--unset", multiple=True, metavar="NAME", help="Remove one; may be repeated.")
@json_option
def variables(name: str, env: tuple[str, ...], unset: tuple[str, ...], as_json: bool) -> None:
    """Show the variables that every job on the node gets. Flags change them."""
    try:
        changes = flags.variables(env) | dict.fromkeys(unset)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--env") from None
    client = Client()
    found = client.set_node_variables(name, changes) if changes else client.node_variables(name)
    none = f"It has none. Try: gpuyard node variables {name} -e NCCL_DEBUG=WARN"
    show(
        as_json, found, lambda: table(("NAME", "VALUE"), [*found.items()]) if found else echo(none)
    )


@node.command()
@click.argument("choice", type=click.Choice(["never", "team", "anyone"]))
@click.argument("names", nargs=-1)
@click.option("--rack", help="Only the nodes in this rack.")
@click.option("--gpu-type", help="Only the nodes with GPUs of this type.")
@click.option("--all", "every", is_flag=True, help="All nodes.")
@json_option
def sharing(
    choice: str,
    names: tuple[str, ...],
    rack: str | None,
    gpu_type: str | None,
    every: bool,
    as_json: bool,
) -> None:
    """Choose whose jobs may share a GPU on these nodes, such as gpu[01-08]. Running jobs go on.

    Jobs on one GPU take turns at computing, and one can slow or crash the others.
    """
    if not (names or rack or gpu_type or every):
        raise click.UsageError("Name the nodes, or give --rack, --gpu-type or --all.")
    done = Client().set_node_sharing(choice, names, rack=rack, gpu_type=gpu_type, all_nodes=every)
    counts = f"Changed {len(done['changed'])} of {len(done['nodes'])}"
    show(as_json, done, lambda: echo(f"{counts} to {choice}. Running jobs go on."))
