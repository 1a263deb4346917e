"""Secrets that prove who is asking: API tokens, sign-in links and invitations."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta

from django.contrib.auth.tokens import PasswordResetTokenGenerator
from django.db import OperationalError, transaction
from django.db.models import F, QuerySet
from django.urls import reverse
from django.utils import timezone
from django.utils.http import urlsafe_base64_encode
from rest_framework.exceptions import AuthenticationFailed, PermissionDenied, ValidationError

from gpuyard.printable import one_line
from portal.core.audit.services import record
from portal.core.prepared import prepared
from portal.core.secret_tokens import digest, new_secret
from portal.people.models import Scope, SignInWith, Token, User, full_scopes

NOTE_USE_EVERY = timedelta(minutes=5)


@transaction.atomic
def issue(
    user: User,
    name: str,
    scopes: Collection[str] | None = None,
    expires_at: datetime | None = None,
    parent: Token | None = None,
) -> tuple[Token, str]:
    """A token that is made with a `parent` token can do no more, and lasts no longer."""
    if scopes is None:
        scopes = parent.scopes if parent else full_scopes()
    secret = new_secret("gy")
    token = Token(user=user, name=one_line(name)[:100], digest=digest(secret))
    token.scopes = [scope for scope in Scope.values if scope in scopes]
    token.expires_at = expires_at or (parent.expires_at if parent else None)
    _check(token, parent)
    token.save()
    record("token", f"{user}: {name}", {}, _facts(token))
    return token, secret


def _check(token: Token, parent: Token | None) -> None:
    if not set(token.scopes) - {Scope.ADMIN}:
        raise ValidationError({"scopes": ["Choose at least one of read, write and metrics."]})
    if token.has_expired:
        raise ValidationError({"expires_at": ["This time has passed."]})
    if parent is None:
        return
    if beyond := [scope for scope in token.scopes if not _allows(parent, scope)]:
        raise ValidationError({"scopes": [f"The token that asks lacks the scope {beyond[0]}."]})
    if parent.expires_at and token.expires_at and token.expires_at > parent.expires_at:
        text = f"It cannot outlast the token that asks, which ends {_time(parent.expires_at)}."
        raise ValidationError({"expires_at": [text]})


@transaction.atomic
def revoke(token: Token) -> None:
    record("token", f"{token.user}: {token}", _facts(token), {})
    token.delete()


def admit(secret: str, needs: Scope) -> Token:
    """Raises REST framework's 401 or 403. Its `user` has only the rights that the token carries."""
    token = next(iter(_with_digest(digest(secret))), None)
    if token is None:
        raise AuthenticationFailed(
            "This token is wrong or revoked. Make a new one on your account page."
        )
    if token.expires_at and token.has_expired:
        raise AuthenticationFailed(
            f"This token expired {_time(token.expires_at)}. Make a new one on your account page."
        )
    if token.user.left_directory:
        raise AuthenticationFailed(
            "Your directory no longer lists you. If it does again, sign in once on the portal."
        )
    if not _allows(token, needs):
        raise PermissionDenied(f"This token lacks the scope {needs}.")
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at > NOTE_USE_EVERY:
        with suppress(OperationalError):  # a database on a full disk can still be read
            Token.objects.filter(pk=token.pk).update(last_used_at=now)
    user = token.user
    everything = {Scope.READ, Scope.WRITE, *([Scope.ADMIN] if user.is_admin else [])}
    user.behind_limited_token = bool(token.expires_at or everything - set(token.scopes))
    # So that every check of `is_admin`, wherever it is, heeds the scope.
    user.is_admin = user.is_admin and _allows(token, Scope.ADMIN)
    return token


@prepared
def _with_digest(wanted: str) -> QuerySet[Token]:
    return Token.objects.filter(digest=wanted, user__is_active=True).select_related("user")


def _allows(token: Token, scope: str) -> bool:
    return scope in token.scopes or (scope == Scope.METRICS and Scope.READ in token.scopes)


def _facts(token: Token) -> dict[str, object]:
    return {"id": token.pk, "scopes": token.scopes, "expires_at": token.expires_at}


def _time(moment: datetime) -> str:
    return f"on {moment:%Y-%m-%d at %H:%M %Z}"


class SignInLinks(PasswordResetTokenGenerator):
    """Void once the user has signed in, or a newer one is made."""

    key_salt = "gpuyard.sign-in-link"

    def _make_hash_value(self, user: User, timestamp: int) -> str:
        version = _link_version(user, user.sign_in_links_made)
        return f"{user.pk}{user.password}{user.last_login}{timestamp}{version}"


class PasswordLinks(PasswordResetTokenGenerator):
    """For invitations and resets alike."""

    def check_token(self, user: User | None, token: str | None) -> bool:
        return user is not None and may_set_password(user) and super().check_token(user, token)

    def _make_hash_value(self, user: User, timestamp: int) -> str:
        return super()._make_hash_value(user, timestamp) + _link_version(
            user, user.password_links_made
        )


def _link_version(user: User, links_made: int) -> str:
    """Part of what a link signs, so that a newer link or a new epoch voids it."""
    return (f"/{user.epoch}" if user.epoch else "") + (f"#{links_made}" if links_made else "")


@transaction.atomic
def _count_link(user: User, counter: str) -> None:
    User.objects.filter(pk=user.pk).update(**{counter: F(counter) + 1})
    user.refresh_from_db(fields=[counter])


def may_set_password(user: User) -> bool:
    """A password would let them in after their directory has shut them out."""
    return user.is_active and user.sign_in_with == SignInWith.PASSWORD


def sign_in_path(user: User) -> str:
    """It voids the one before."""
    _count_link(user, "sign_in_links_made")
    return reverse("sign-in-link", args=[user.pk, SignInLinks().make_token(user)])


def invitation_path(user: User) -> str:
    """Where the user chooses a password. It voids the one before, invitation or reset.

    Opening it, as a chat's preview does, spends nothing.
    """
    _count_link(user, "password_links_made")
    identity = urlsafe_base64_encode(str(user.pk).encode())
    return reverse("invitation", args=[identity, PasswordLinks().make_token(user)])
