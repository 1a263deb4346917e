"""Whose share a request counts against, from its headers alone. This lets nobody in."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.db import Error as DatabaseError
from django.http import parse_cookie

from portal.accounts import identity, tokens
from portal.accounts.models import Token
from portal.sockets import in_thread

REMEMBERED = 20_000

_names: dict[str, str] = {}  # by a credential's digest. It never changes hands


async def name_of(scope: Mapping[str, Any]) -> str:
    """One name for all of a user's tokens and browsers, at one query for each in this process."""
    headers = dict(scope["headers"])
    token = tokens.bearer(headers.get(b"authorization", b"").decode("latin-1"))
    cookies = {} if token else parse_cookie(headers.get(b"cookie", b"").decode("latin-1"))
    if not (secret := token or cookies.get(settings.SESSION_COOKIE_NAME)):
        return f"address {(scope.get('client') or [''])[0]}"
    digest = tokens.digest(secret)
    if name := _names.get(digest):
        return name
    if len(_names) >= REMEMBERED:
        _names.clear()
    # Requests that come meanwhile share this name, as do those of a credential that is nobody's.
    name = _names[digest] = f"credential {digest}"
    user, is_known = None, False
    with suppress(DatabaseError):
        user, is_known = await in_thread(_of_token if token else _of_session, secret), True
    if not is_known:
        _names.pop(digest, None)
    elif user is not None:
        name = _names[digest] = f"user {user}"
    return name


def _of_token(secret: str) -> int | None:
    return Token.objects.filter(digest=tokens.digest(secret)).values_list("user", flat=True).first()


def _of_session(key: str) -> int | None:
    user = identity.user_of_session(key)
    return user.pk if user else None
