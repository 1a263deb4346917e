"""Signing in, and what the cluster has for you: `login`, `quotas`, `nodes` and `usage`."""

import click

from gpuyard import config
from gpuyard.cli import display
from gpuyard.cli.common import json_option, show
from gpuyard.client import Client
from gpuyard.console import echo

SPANS = ("this-week", "last-week", "this-month", "last-month", "last-7-days", "last-30-days")


@click.command()
@click.argument("url", envvar="GPUYARD_URL")
@click.option("--token", envvar="GPUYARD_TOKEN", help="Asked for if not given.")
def login(url: str, token: str | None) -> None:
    """Remember the portal at URL, and a token from your account page."""
    if url.strip().startswith("http://") and not config.is_loopback(url.strip()):
        echo(
            "Warning: this address begins with http://, so your token travels in the clear, "
            "and anyone on the network can read it. Use https:// if the portal has it.",
            err=True,
        )
    token = token or str(
        click.prompt(f"Token (make one at {url.rstrip('/')}/account/)", hide_input=True)
    )
    client = Client(url, token)
    name = client.me()["username"]
    config.save(client.url, token.strip())
    echo(f"Signed in as {name}. Saved in {config.path()}.")


@click.command()
@json_option
def quotas(as_json: bool) -> None:
    """Show what you and your teams have left."""
    found = Client().quotas()
    show(as_json, found, lambda: display.quotas(found))


@click.command()
@json_option
def nodes(as_json: bool) -> None:
    """List the nodes and their GPUs."""
    found = Client().nodes()
    show(as_json, found, lambda: display.nodes(found))


@click.command()
@click.option("--since", metavar="DATE", help="ISO 8601; UTC unless it has an offset.")
@click.option("--until", metavar="DATE", help="The same for the end.  [now]")
@click.option(
    "--during",
    type=click.Choice(SPANS),
    help="In place of both: the hours held on these days, as on the Usage page.",
)
@json_option
def usage(as_json: bool, during: str | None, **period: str | None) -> None:
    """Show GPU-hours by team and user, and their total."""
    if during and any(period.values()):
        raise click.UsageError("Give --during or days, not both.")
    if during:
        report = Client().accounting(during=during, by="team,user", period="all")
        return show(as_json, report, lambda: display.accounting(report))
    totals = display.usage_totals(Client().usage(**period))
    return show(as_json, totals, lambda: display.usage(totals))
