"""Rows in one form for both databases, which is how Django stores them in SQLite."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db import connection, transaction
from django.db.migrations.state import ProjectState
from django.db.models import Field, Model

Row = Sequence[Any]
_TIME = "replace(to_char({} AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS.US'), '.000000', '')"
# For each type of column in PostgreSQL: how to select it, and as what it then comes.
SELECTED = {
    **dict.fromkeys(("bigint", "integer", "smallint"), ("{}", "int8")),
    **dict.fromkeys(("varchar", "text", "jsonb"), ("{}::text", "text")),
    "boolean": ("{}::int", "int8"),
    "double precision": ("{}", "float8"),
    "date": ("to_char({}, 'YYYY-MM-DD')", "text"),
    "timestamp with time zone": (_TIME, "text"),
}


def models_of(state: ProjectState) -> dict[str, type[Model]]:
    """By table."""
    found = state.apps.get_models(include_auto_created=True)
    return {m._meta.db_table: m for m in found if m._meta.managed and not m._meta.proxy}


def columns_of(model: type[Model]) -> dict[str, Field[Any, Any]]:
    return {str(field.column): field for field in model._meta.local_concrete_fields}


@contextmanager
def frozen() -> Iterator[None]:
    """Every read in the block sees one moment, and no writer waits."""
    if connection.vendor == "postgresql":
        with transaction.atomic():
            execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            execute("SET LOCAL tcp_user_timeout = 0")  # the rows may wait for a slow pipe
            yield
        return
    execute("BEGIN DEFERRED")
    try:
        yield
    finally:
        connection.close()


def read(model: type[Model]) -> Iterator[Row]:
    table, columns = quoted(model._meta.db_table), columns_of(model)
    if connection.vendor == "sqlite":
        # The sign keeps the value as it is stored, and Django's converters off it.
        names = ", ".join(f"+{quoted(name)}" for name in columns)
        with connection.wrap_database_errors:
            yield from connection.connection.execute(f"SELECT {names} FROM {table}")
        return
    ways = {n: SELECTED[str(f.db_type(connection)).partition("(")[0]] for n, f in columns.items()}
    names = ", ".join(way.format(quoted(name)) for name, (way, _) in ways.items())
    with _copying(f"COPY (SELECT {names} FROM {table}) TO STDOUT") as copy:
        copy.set_types([kind for _, kind in ways.values()])
        yield from copy.rows()


def write(table: str, columns: Sequence[str], rows: Sequence[Row]) -> None:
    target = f"{quoted(table)} ({', '.join(map(quoted, columns))})"
    if connection.vendor == "sqlite":
        marks = ", ".join("?" * len(columns))
        with connection.wrap_database_errors:
            connection.connection.executemany(f"INSERT INTO {target} VALUES ({marks})", rows)
        return
    with _copying(f"COPY {target} FROM STDIN") as copy:
        for row in rows:
            copy.write_row(row)


def last_id(model: type[Model]) -> int:
    """The highest id that was ever given out, which may be a deleted row's."""
    table, field = model._meta.db_table, model._meta.auto_field
    if field is None:
        return 0
    if connection.vendor == "sqlite":
        return int(execute("SELECT max(seq) FROM sqlite_sequence WHERE name = %s", table) or 0)
    sequence = execute("SELECT pg_get_serial_sequence(%s, %s)", table, field.column)
    # After a restore it is not yet called, and holds the next number.
    return int(execute(f"SELECT last_value - (NOT is_called)::int FROM {sequence}"))


def set_last_id(model: type[Model], at_least: int) -> None:
    table, field = model._meta.db_table, model._meta.auto_field
    if field is None:
        return
    stored = execute(f"SELECT max({quoted(str(field.column))}) FROM {quoted(table)}")
    last = max(at_least, stored or 0)
    if connection.vendor == "sqlite":
        execute("DELETE FROM sqlite_sequence WHERE name = %s", table)
        execute("INSERT INTO sqlite_sequence VALUES (%s, %s)", table, last)
    else:
        query = "SELECT setval(pg_get_serial_sequence(%s, %s), %s, false)"
        execute(query, table, field.column, last + 1)


def execute(query: str, *values: Any) -> Any:
    """Returns the first value, if there is one."""
    with connection.cursor() as cursor:
        cursor.execute(query, values or None)
        return row[0] if cursor.description and (row := cursor.fetchone()) else None


def quoted(name: str) -> str:
    return connection.ops.quote_name(name)


@contextmanager
def _copying(query: str) -> Iterator[Any]:
    with connection.wrap_database_errors, connection.cursor() as cursor, cursor.copy(query) as copy:
        yield copy
