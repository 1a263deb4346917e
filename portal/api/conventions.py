"""How every route parses, pages and filters."""

import json
from collections.abc import Iterable, Mapping
from typing import IO, Any

from django_filters.rest_framework import DjangoFilterBackend
from rest_framework import negotiation, pagination, parsers, permissions
from rest_framework.exceptions import ParseError
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from portal.core.paging import Pages
from portal.core.validation import refuse_unknown
from portal.people.models import User


class Parser(parsers.JSONParser):
    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            data = json.loads(stream.read())
            json.dumps(
                data, ensure_ascii=False, allow_nan=False
            ).encode()  # no NaN, no half characters
        except RecursionError:
            raise ParseError("The JSON is nested too deeply.") from None
        except ValueError as error:
            raise ParseError(f"The body is not valid JSON: {error}") from None
        return data


class Negotiation(negotiation.DefaultContentNegotiation):
    """A route has one format, so `Accept: text/csv` or `text/plain` is no reason for a 406."""

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type


class Pagination(pagination.PageNumberPagination):
    django_paginator_class = Pages
    page_size = 100
    page_size_query_param = "page_size"
    max_page_size = 1000


class Filters(DjangoFilterBackend):  # type: ignore[misc]
    """A misspelt filter must not return everything."""

    def filter_queryset(self, request: Request, queryset: Any, view: Any) -> Any:
        if view.action != "list":
            return queryset
        filters = getattr(self.get_filterset_class(view, queryset), "base_filters", ())
        refuse_unknown(request.query_params, [*filters, "page", "page_size", "format"], "parameter")
        return super().filter_queryset(request, queryset, view)


def caller(request: Request) -> User:
    assert isinstance(request.user, User)
    return request.user


class AdminsWrite(permissions.IsAuthenticated):
    message = "Only an admin may do this."

    def has_permission(self, request: Request, view: Any) -> bool:
        if not super().has_permission(request, view):
            return False
        return request.method in permissions.SAFE_METHODS or caller(request).is_admin


class AdminsOnly(AdminsWrite):
    def has_permission(self, request: Request, view: Any) -> bool:
        return super().has_permission(request, view) and caller(request).is_admin
