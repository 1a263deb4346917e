"""Rows and cells of a text table, however a person or a spreadsheet saved it."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

MAX_BYTES = 64 << 20
MAX_GPUS = 100_000
MAX_SECONDS = 1e9  # about 30 years
DELIMITERS = "\t|,;"
HEADER_WITHIN = 20  # lines: a title or a shell prompt may stand above it

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})|-?0,\d+")
GROUPED = re.compile(r"\d{1,3}(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,}")
GROUPED_BY_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[ T]+(\d\d?)(:.*?)(?: ?UTC)?")
FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}


class TraceError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: Mapping[str, str]  # by `column_key`
    has_decimal_commas: bool = False  # most likely, so 1.234 can mean two things

    def text(self, column: str) -> str:
        return self.cells.get(column_key(column), "")

    def has(self, column: str) -> bool:
        return column_key(column) in self.cells

    def bad(self, column: str, wanted: str) -> TraceError:
        return TraceError(
            f"line {self.line}: {column} must be {wanted}, not {self.text(column)[:60]!r}"
        )

    def name(self, column: str) -> str:
        if not self.text(column):
            raise TraceError(f"line {self.line}: {column} is empty")
        return self.text(column)

    def number(self, column: str, low: float = 0, high: float = MAX_SECONDS) -> float:
        text = "".join(self.text(column).split())
        if self.has_decimal_commas and GROUPED_BY_POINT.fullmatch(text):
            raise self.bad(column, "a number without a thousands separator")
        if GROUPED.fullmatch(text):
            text = text.replace(",", "")
        elif DECIMAL_COMMA.fullmatch(text):  # not 1,234, which can mean two things
            text = text.replace(",", ".")
        if not NUMBER.fullmatch(text) or not low <= float(text) <= high:
            raise self.bad(column, f"a plain number from {low:,.0f} to {high:,.0f}")
        return float(text)

    def whole(self, column: str, low: int = 0, high: int = MAX_GPUS) -> int:
        value = self.number(column, low, high)
        if not value.is_integer():
            raise self.bad(column, "a whole number")
        return int(value)

    def flag(self, column: str) -> bool:
        if (value := FLAGS.get(self.text(column).lower())) is None:
            raise self.bad(column, "true or false")
        return value

    def time(self, column: str) -> float:
        """Seconds since 1970. A time with no zone is UTC: only differences matter."""
        text = self.text(column)
        if re.fullmatch(r"[0-9]{9,10}(\.[0-9]+)?", text):
            return float(text)
        if match := YEAR_FIRST.fullmatch(text):
            with suppress(ValueError, OverflowError):
                at = datetime.fromisoformat("{}-{:0>2}-{:0>2}T{:0>2}{}".format(*match.groups()))
                return at.replace(tzinfo=at.tzinfo or UTC).timestamp()
        raise self.bad(column, "a time with the year first, like 2026-03-31 14:05:00")


@dataclass(frozen=True, slots=True)
class Table:
    lines: Sequence[str]
    delimiter: str
    columns: tuple[str, ...]
    first: int  # the index in `lines` of the first row

    def has(self, *columns: str) -> bool:
        return all(column_key(column) in self.columns for column in columns)

    def require(self, *needed: str) -> None:
        """Each may name alternatives, as in "Elapsed or ElapsedRaw"."""
        for names in needed:
            if not any(map(self.has, names.split(" or "))):
                raise TraceError(f"line {self.first}: the header has no column {names}")

    def rows(self, mend: Callable[[list[str]], list[str]] = list) -> Iterator[Row]:
        width = len(self.columns)
        for line, found in records(self.lines, self.delimiter, self.first):
            cells = [cell.strip() for cell in mend(found)]
            if cells and column_key(cells[0]) == self.columns[0] and self._is_header(cells):
                continue  # several exports in one file
            if len(cells) < width or any(cells[width:]):
                raise TraceError(f"line {line}: expected {width} columns, found {len(cells)}")
            yield Row(line, dict(zip(self.columns, cells, strict=False)), self.delimiter == ";")

    def _is_header(self, cells: list[str]) -> bool:
        return tuple(map(column_key, trimmed(cells))) == self.columns


def column_key(name: str) -> str:
    return name.strip().lower().replace("_", "").replace(" ", "").replace("-", "")


def decode(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise TraceError(f"the file is larger than {MAX_BYTES >> 20} MiB")
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise TraceError("this is a workbook or an archive; unpack it, or save it as CSV")
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r\n?", "\n", text).replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a")


def records(lines: Sequence[str], delimiter: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Line numbers and cells, without blank rows."""
    reader = csv.reader(
        islice(lines, first, None),
        delimiter=delimiter,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if delimiter == "|" else csv.QUOTE_MINIMAL,  # sacct never quotes
    )
    line = first + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise TraceError(f"line {line}: {error}") from None


def openings(lines: Sequence[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines, with its index, split by each delimiter."""
    for index, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in DELIMITERS:
            for _, cells in records([line[:10_000]], delimiter, 0):
                yield index, delimiter, trimmed(cells)


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty columns that a spreadsheet adds at the right."""
    last = max((index for index, cell in enumerate(cells) if cell.strip()), default=-1)
    return cells[: last + 1]
