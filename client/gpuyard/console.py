"""All that the command line writes goes through here, since it may hold another user's text."""

import codecs
import re
from collections.abc import Iterable, Sequence

import click

from gpuyard.printable import one_line, printable

COLOURS = {
    "running": "blue",
    "succeeded": "green",
    "failed": "red",
    "queued": "yellow",
    "silent": "red",
}
_COLOUR_OR_MOVE = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]")
_CUT_SHORT = re.compile(r"\x1b(\[[0-9;:?]{0,32})?\Z")


def echo(message: object = "", *, err: bool = False, nl: bool = True) -> None:
    click.echo(printable(str(message)), err=err, nl=nl)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console  # slow to import, and many commands print no table
    from rich.table import Column, Table
    from rich.text import Text

    titles = (Text(one_line(header)) for header in headers)  # a sweep's are its owner's text
    grid = Table(*map(Column, titles), box=None, pad_edge=False, show_header=any(headers))
    for column in grid.columns:
        column.overflow = "fold"
    clean = one_line if any(headers) else printable  # a listing has one line a row
    for row in rows:  # as Text, so that a job's name is never read as markup
        cells = (clean(str(cell)) for cell in row)
        grid.add_row(*(Text(cell, style=COLOURS.get(cell, "")) for cell in cells))
    console = Console()
    Console(width=console.width if console.is_terminal else 1000).print(grid)


def write_log(pieces: Iterable[bytes], *, err: bool = False) -> None:
    """Byte for byte: for the job's owner, or for a file or a pipe."""
    for piece in pieces:
        click.echo(piece, nl=False, err=err)


def write_log_as_text(pieces: Iterable[bytes]) -> None:
    """Without colours, or any other order to the terminal. Progress bars still redraw."""
    rest = ""
    for piece in codecs.iterdecode(pieces, "utf-8", errors="replace"):
        text = rest + piece
        rest = cut[0] if (cut := _CUT_SHORT.search(text)) else ""
        plain = _COLOUR_OR_MOVE.sub("", text.removesuffix(rest))
        click.echo("\r".join(map(printable, plain.split("\r"))), nl=False)
    echo(rest, nl=False)
