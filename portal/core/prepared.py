"""Queries and writes that are turned into SQL once, and that PostgreSQL plans once.

Building and planning a small query take several times longer than answering it. With the plain
ORM, an idle tick takes 6 times the CPU, an agent's report 2.5 times, and a submission twice.
So use this for what every tick, report, submission or page runs, and the plain ORM elsewhere.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from datetime import datetime
from functools import cache, wraps
from typing import Any, Generic, TypeVar, TypeVarTuple

from django.db import DEFAULT_DB_ALIAS, connections, models, transaction
from django.db.models import Expression, Model, QuerySet
from django.db.models.query import ValuesListIterable
from psycopg import Cursor

from portal.core.postgresql.base import DatabaseWrapper, PreparingCursor

Args = TypeVarTuple("Args")
Row = TypeVar("Row")
SHORT_LIST = 8  # a kept plan suits about so many items, so a longer list gets a plan of its own
FEW_ROWS = 4
_FIELDS: dict[type, models.Field[Any, Any]] = {
    int: models.BigIntegerField(),
    str: models.TextField(),
    datetime: models.DateTimeField(),
    list: models.TextField(),
}


def prepared(build: Callable[[*Args], QuerySet[Any, Row]]) -> Callable[[*Args], list[Row]]:
    """`build` is called once, so it may only pass its arguments on to lookups.

    Each is an int, a str or a datetime; or, for `__in`, a list of ints or of strs. Never None.
    """

    @cache
    def query_for(*kinds: type) -> _Query[Row]:
        placeholders: Any = [_Placeholder(place, _FIELDS[kind]) for place, kind in enumerate(kinds)]
        return _Query(build(*placeholders))

    @wraps(build)
    def run(*args: *Args) -> list[Row]:
        return query_for(*map(type, args)).run(args)

    return run


def insert(row: Model) -> None:
    """As `row.save()` for a new row, of plain values."""
    row._prepare_related_fields_for_save("insert")  # type: ignore[attr-defined]
    _insert(row, *_insertion(row))


def insert_pair(row: Model, other: Model, link: str) -> None:
    """Both or neither, with `other` linked to `row`. On PostgreSQL that is one statement."""
    connection = connections[DEFAULT_DB_ALIAS]
    if connection.vendor != "postgresql" or connection.in_atomic_block:
        with transaction.atomic():
            insert(row)
            setattr(other, link, row)
            return insert(other)
    (first, values), (second, more) = _insertion(row), _insertion(other, link)
    sql = f"WITH linked AS ({first}), other AS ({second}) TABLE linked"
    return _insert(row, sql, [*values, *more])


def insert_all(table: type[Model], rows: Sequence[Model]) -> None:
    """Each gets its id, which `bulk_create` does not give on SQLite before 3.35."""
    connection = connections[DEFAULT_DB_ALIAS]
    if len(rows) <= FEW_ROWS or not connection.features.can_return_rows_from_bulk_insert:
        for row in rows:
            insert(row)
    elif connection.vendor == "postgresql":  # where `bulk_create` spends most of its time quoting
        _insert_in_one_trip(table, rows)
    else:
        table._default_manager.bulk_create(rows)


def update(table: type[Model], where: Mapping[str, object], **changes: object) -> int:
    """As `table.objects.filter(**where).update(**changes)`, for equalities and plain values."""
    connection = connections[DEFAULT_DB_ALIAS]
    equal = {name: value for name, value in where.items() if value is not None}
    null = tuple(name for name in where if name not in equal)
    sql, fields = _updating(table, tuple(changes), tuple(equal), null)
    given = zip(fields, [*changes.values(), *equal.values()], strict=True)
    values = [field.get_db_prep_save(value, connection) for field, value in given]
    with transaction.mark_for_rollback_on_error(), _executed(sql, values) as cursor:
        return int(cursor.rowcount)


def change(row: Model, **changes: object) -> None:
    """On the object and in the database."""
    update(type(row), {"id": row.pk}, **changes)
    for name, value in changes.items():
        setattr(row, name, value)


def fingerprints(*tables: type[Model]) -> tuple[object, ...]:
    """One for each table, which differs after any write to it. On SQLite they always differ.

    For 1,000 nodes and their GPUs, that is 20 ms a tick where reading them all is 50.
    """
    if connections[DEFAULT_DB_ALIAS].vendor != "postgresql":
        return tuple(object() for _ in tables)
    total = "SELECT sum(hashtidextended(ctid, xmin::text::bigint))::text FROM"
    sums = ", ".join(f'({total} "{table._meta.db_table}")' for table in tables)
    with _executed(f"SELECT {sums}", []) as cursor:
        return tuple(cursor.fetchall()[0])


class _Placeholder(Expression):
    """Stands for an argument, in the query and then among the SQL's parameters."""

    def __init__(self, place: int, output_field: models.Field[Any, Any]) -> None:
        super().__init__(output_field)
        self.place = place

    def as_sql(self, compiler: object, connection: object) -> tuple[str, Any]:
        return "%s", [self]


class _Query(Generic[Row]):
    def __init__(self, template: QuerySet[Any, Row]) -> None:
        self._template = template
        self._compiler: Any = template.query.get_compiler(DEFAULT_DB_ALIAS)
        sql, self._parameters = self._compiler.as_sql()
        self._pieces = sql.split("%s")
        if self._compiler.connection.vendor == "postgresql":
            self._write_constants_in()
        columns = [column for column, *_ in self._compiler.select[: self._compiler.col_count]]
        self._converters = self._compiler.get_converters(columns)
        has_extra = self._compiler.has_extra_select
        is_tuples = template._iterable_class is ValuesListIterable
        self._is_as_fetched = is_tuples and not (self._converters or has_extra)

    def _write_constants_in(self) -> None:
        """PostgreSQL can use a partial index in a kept plan only if the SQL has its constants."""
        quote, pieces = self._compiler.connection.ops.compose_sql, self._pieces[:1]
        for parameter, piece in zip(self._parameters, self._pieces[1:], strict=True):
            if isinstance(parameter, _Placeholder):
                pieces.append(piece)
            else:
                pieces[-1] += quote("%s", [parameter]).replace("%", "%%") + piece
        self._pieces = pieces
        self._parameters = [each for each in self._parameters if isinstance(each, _Placeholder)]

    def run(self, args: tuple[Any, ...]) -> list[Row]:
        connection = connections[DEFAULT_DB_ALIAS]
        is_short = all(len(arg) <= SHORT_LIST for arg in args if isinstance(arg, list))
        with _executed(*self._filled(args, connection), prepare=is_short) as cursor:
            found: list[Any] = cursor.fetchall()
        if not found:
            return []
        if self._is_as_fetched:
            return found
        # Hand the fetched rows to a copy of the query set, so that Django builds the objects.
        rows, bound = self._template.all(), copy(self._compiler)
        if bound.has_extra_select:
            found = [row[: bound.col_count] for row in found]
        bound.connection, bound.execute_sql = connection, lambda *_, **__: [found]
        bound.get_converters = lambda _: self._converters
        vars(rows.query)["get_compiler"] = lambda *_, **__: bound
        return list(rows)

    def _filled(self, args: tuple[Any, ...], connection: Any) -> tuple[str, list[Any]]:
        sql, values = [self._pieces[0]], []
        for parameter, piece in zip(self._parameters, self._pieces[1:], strict=True):
            if not isinstance(parameter, _Placeholder):
                given = [parameter]
            elif not isinstance(given := args[parameter.place], list):
                given = [parameter.output_field.get_db_prep_value(given, connection)]
            elif connection.vendor == "postgresql":
                sql[-1], given = sql[-1].removesuffix("IN (") + "= ANY(", [_array(given)]
            sql += [",".join(["%s"] * len(given)) or "NULL", piece]
            values += given
        return "".join(sql), values


def _array(items: list[Any]) -> object:
    """As text, numbers take the column's own type, and are quicker to send."""
    return items if items and isinstance(items[0], str) else f"{{{','.join(map(str, items))}}}"


@contextmanager
def _executed(sql: str, values: list[Any], prepare: bool = True) -> Iterator[Any]:
    with _cursor(prepare) as cursor:
        cursor.execute(sql, values)
        yield cursor


def _cursor(prepare: bool = True) -> Any:
    connection = connections[DEFAULT_DB_ALIAS]
    if isinstance(connection, DatabaseWrapper):
        return connection.cursor_of(PreparingCursor if prepare else Cursor)
    return connection.cursor()


def _insert(row: Model, sql: str, values: list[Any]) -> None:
    with transaction.mark_for_rollback_on_error(), _executed(sql, values) as cursor:
        if cursor.description:
            (row.pk,) = cursor.fetchall()[0]
        elif row._meta.auto_field:
            row.pk = cursor.lastrowid
    row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS


@transaction.atomic(savepoint=False)
def _insert_in_one_trip(table: type[Model], rows: Sequence[Model]) -> None:
    for row in rows:
        row._prepare_related_fields_for_save("insert")  # type: ignore[attr-defined]
    with _cursor() as cursor:
        cursor.executemany(_inserting(table, "")[0], [_insertion(row)[1] for row in rows])
        for row in rows:
            (row.pk,) = cursor.fetchone()
            row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS
            cursor.nextset()


def _insertion(row: Model, link: str = "") -> tuple[str, list[Any]]:
    connection, (sql, fields) = connections[DEFAULT_DB_ALIAS], _inserting(type(row), link)
    return sql, [field.get_db_prep_save(field.pre_save(row, True), connection) for field in fields]


@cache
def _inserting(table: type[Model], link: str) -> tuple[str, list[Any]]:
    meta = table._meta
    fields = [field for field in meta.fields if field is not meta.auto_field]
    names = ", ".join(f'"{field.column}"' for field in fields)
    values = ", ".join("(TABLE linked)" if field.name == link else "%s" for field in fields)
    sql = f'INSERT INTO "{meta.db_table}" ({names}) VALUES ({values})'
    if connections[DEFAULT_DB_ALIAS].vendor == "postgresql":  # SQLite has it only from 3.35
        sql += f' RETURNING "{meta.pk.column}"'
    return sql, [field for field in fields if field.name != link]


@cache
def _updating(
    table: type[Model], changed: tuple[str, ...], equal: tuple[str, ...], null: tuple[str, ...]
) -> tuple[str, list[Any]]:
    fields: dict[str, Any] = {n: table._meta.get_field(n) for n in (*changed, *equal, *null)}
    sets = ", ".join(f'"{fields[name].column}" = %s' for name in changed)
    tests = [f'"{fields[name].column}" = %s' for name in equal]
    tests += [f'"{fields[name].column}" IS NULL' for name in null]
    sql = f'UPDATE "{table._meta.db_table}" SET {sets} WHERE {" AND ".join(tests)}'
    return sql, [fields[name] for name in (*changed, *equal)]
