"""The rows of a CSV file, as spreadsheets save one."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from charset_normalizer import from_bytes

MAX_BYTES = 1 << 20
MAX_ROWS = 1000
TITLE_ROWS = 20  # that may stand above the header
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


class SheetError(ValueError):
    pass


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]


def read(data: bytes, known: Callable[[str], bool]) -> tuple[Row, list[Row]]:
    """The header, and the rows that are not empty. `known` tells a heading of ours."""
    text = _text(data)
    candidates = [
        (sum(map(known, row.cells)), -row.line, delimiter)
        for delimiter in ",;\t|"
        for row in _first_rows(text, delimiter)
    ]
    score, line, delimiter = max(candidates, key=lambda found: found[:2], default=(0, 0, ""))
    if not score:
        raise SheetError("There is no header. One row must name the columns: username or team.")
    rows = _rows(text, delimiter)
    header = next(row for row in rows if row.line == -line)
    body = list(islice(rows, MAX_ROWS + 1))
    if len(body) > MAX_ROWS:
        raise SheetError(f"There are more than {MAX_ROWS:,} rows. Split the file.")
    if not body:
        raise SheetError("There are no rows under the header.")
    return header, body


def _text(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise SheetError(f"The file is larger than {MAX_BYTES >> 20} MiB.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SheetError("This is a workbook. Save it as CSV.")
    decoded = from_bytes(data, cp_isolation=ENCODINGS, threshold=10).best()
    if decoded is None or "\0" in str(decoded):
        raise SheetError("This is not text in a known encoding. Save it as CSV UTF-8.")
    return unicodedata.normalize("NFC", str(decoded))


def _first_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Under the wrong delimiter, quotes make no sense."""
    with suppress(SheetError):
        yield from islice(_rows(text, delimiter, strict=False), TITLE_ROWS)


def _rows(text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for cells in reader:
            if any(cleaned := [_clean(cell) for cell in cells]):
                yield Row(line, cleaned)
            line = reader.line_num + 1
    except csv.Error as error:
        raise SheetError(f"Line {line} is not valid CSV: {error}. Check its quotes.") from None


def _clean(cell: str) -> str:
    """Without what cannot be seen, and without the marks that force a cell to be text."""
    cell = re.sub("[\u200b-\u200f\u2060\ufeff]", "", cell).strip()
    return re.sub(r"""^="(.*)"$|^'(.*)$""", r"\1\2", cell)
