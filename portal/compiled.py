"""Queries and writes that are turned into SQL once, and that PostgreSQL plans once.

Building and planning a query take several times longer than answering it, and a tick or a
submission makes the same few again and again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from datetime import datetime
from functools import cache, wraps
from typing import Any, Generic, TypeVar, TypeVarTuple

from django.db import DEFAULT_DB_ALIAS, connections, models, transaction
from django.db.models import Expression, Model, QuerySet

from portal.postgresql.base import PreparingCursor

Args = TypeVarTuple("Args")
Row = TypeVar("Row")
SHORT_LIST = 4  # each length is a statement of its own, so longer ones are not prepared
_FIELDS: dict[type, models.Field[Any, Any]] = {
    int: models.BigIntegerField(),
    str: models.TextField(),
    datetime: models.DateTimeField(),
    list: models.TextField(),
}


def compiled(build: Callable[[*Args], QuerySet[Any, Row]]) -> Callable[[*Args], list[Row]]:
    """`build` is called once, so it may only pass its arguments on to lookups.

    Each is an int, a str or a datetime; or, for `__in`, a list of ints or of strs. Never None.
    """

    @cache
    def query_for(*kinds: type) -> _Query[Row]:
        blanks: Any = [_Blank(place, _FIELDS[kind]) for place, kind in enumerate(kinds)]
        return _Query(build(*blanks))

    @wraps(build)
    def run(*args: *Args) -> list[Row]:
        return query_for(*map(type, args)).run(args)

    return run


def insert(row: Model) -> None:
    """As `row.save()` for a new row, of plain values."""
    connection, (sql, fields) = connections[DEFAULT_DB_ALIAS], _insertion(type(row))
    row._prepare_related_fields_for_save("insert")  # type: ignore[attr-defined]
    values = [field.get_db_prep_save(field.pre_save(row, True), connection) for field in fields]
    with transaction.mark_for_rollback_on_error(), _executed(sql, values) as cursor:
        (row.pk,) = cursor.fetchall()[0]
    row._state.adding, row._state.db = False, DEFAULT_DB_ALIAS


def insert_all(table: type[Model], rows: Sequence[Model]) -> None:
    if len(rows) > SHORT_LIST:
        table._default_manager.bulk_create(rows)
    else:
        for row in rows:
            insert(row)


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


class _Blank(Expression):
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
        if self._compiler.connection.vendor == "postgresql":
            sql, self._parameters = self._with_constants(sql)
        self._pieces = sql.split("%s")
        columns = [column for column, *_ in self._compiler.select[: self._compiler.col_count]]
        self._converters = self._compiler.get_converters(columns)

    def _with_constants(self, sql: str) -> tuple[str, list[_Blank]]:
        """Or a plan that is kept could use no partial index."""
        quote = self._compiler.connection.ops.compose_sql
        first, *pieces = sql.split("%s")
        for parameter, piece in zip(self._parameters, pieces, strict=True):
            is_blank = isinstance(parameter, _Blank)
            first += ("%s" if is_blank else quote("%s", [parameter]).replace("%", "%%")) + piece
        return first, [each for each in self._parameters if isinstance(each, _Blank)]

    def run(self, args: tuple[Any, ...]) -> list[Row]:
        connection = connections[DEFAULT_DB_ALIAS]
        is_short = all(len(arg) <= SHORT_LIST for arg in args if isinstance(arg, list))
        with _executed(*self._filled(args, connection), prepare=is_short) as cursor:
            found = cursor.fetchall()
        if not found:
            return []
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
            if not isinstance(parameter, _Blank):
                given = [parameter]
            elif not isinstance(given := args[parameter.place], list):
                given = [parameter.output_field.get_db_prep_value(given, connection)]
            sql += [",".join(["%s"] * len(given)) or "NULL", piece]
            values += given
        return "".join(sql), values


@contextmanager
def _executed(sql: str, values: list[Any], prepare: bool = True) -> Iterator[Any]:
    connection = connections[DEFAULT_DB_ALIAS]
    with connection.cursor() as cursor:
        if prepare and connection.vendor == "postgresql":
            cursor.cursor = PreparingCursor(connection.connection)
        cursor.execute(sql, values)
        yield cursor


@cache
def _insertion(table: type[Model]) -> tuple[str, list[Any]]:
    meta = table._meta
    fields = [field for field in meta.fields if field is not meta.auto_field]
    names, blanks = ", ".join(f'"{f.column}"' for f in fields), ", ".join(["%s"] * len(fields))
    sql = f'INSERT INTO "{meta.db_table}" ({names}) VALUES ({blanks}) RETURNING "{meta.pk.column}"'
    return sql, fields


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
