"""Queries that are turned into SQL once.

Django takes several times longer to build a query than PostgreSQL to answer it, and a tick or a
submission makes the same few again and again.
"""

from collections.abc import Callable, Iterable
from copy import copy
from datetime import datetime
from functools import cache, wraps
from typing import Any, TypeVar, TypeVarTuple

from django.db import DEFAULT_DB_ALIAS, connections, models
from django.db.models import Expression, QuerySet

Args = TypeVarTuple("Args")
Row = TypeVar("Row")
_FIELDS: dict[type, models.Field[Any, Any]] = {
    int: models.BigIntegerField(),
    str: models.TextField(),
    datetime: models.DateTimeField(),
    list: models.TextField(),
}


class _Blank(Expression):
    """Stands for an argument, in the query and then among the SQL's parameters."""

    def __init__(self, place: int, output_field: models.Field[Any, Any]) -> None:
        super().__init__(output_field)
        self.place = place

    def as_sql(self, compiler: object, connection: object) -> tuple[str, Any]:
        return "%s", [self]


def compiled(build: Callable[[*Args], QuerySet[Any, Row]]) -> Callable[[*Args], list[Row]]:
    """`build` is called once, so it may only pass its arguments on to lookups.

    Each is an int, a str or a datetime; or, for `__in`, a list of ints or of strs. Never None.
    """

    @cache
    def prepare(*kinds: type) -> tuple[QuerySet[Any, Row], Any, list[str], tuple[Any, ...]]:
        blanks: Any = [_Blank(place, _FIELDS[kind]) for place, kind in enumerate(kinds)]
        rows = build(*blanks)
        compiler = rows.query.get_compiler(DEFAULT_DB_ALIAS)
        sql, parameters = compiler.as_sql()
        return rows, compiler, sql.split("%s"), parameters

    @wraps(build)
    def run(*args: *Args) -> list[Row]:
        template, compiler, pieces, parameters = prepare(*map(type, args))
        rows, bound = template.all(), copy(compiler)
        bound.connection = connections[DEFAULT_DB_ALIAS]
        bound.as_sql = lambda: _filled(pieces, parameters, args, bound.connection)
        vars(rows.query)["get_compiler"] = lambda *_, **__: bound
        return list(rows)

    return run


def _filled(
    pieces: list[str], parameters: Iterable[Any], args: tuple[Any, ...], connection: Any
) -> tuple[str, list[Any]]:
    sql, values = [pieces[0]], []
    for parameter, piece in zip(parameters, pieces[1:], strict=True):
        if not isinstance(parameter, _Blank):
            given = [parameter]
        elif not isinstance(given := args[parameter.place], list):
            given = [parameter.output_field.get_db_prep_value(given, connection)]
        sql += [",".join(["%s"] * len(given)) or "NULL", piece]
        values += given
    return "".join(sql), values
