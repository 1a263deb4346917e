"""Secrets that prove who is asking: API tokens, sign-in links and invitations."""

import hashlib
import secrets
from datetime import timedelta

from django.contrib.auth.tokens import PasswordResetTokenGenerator, default_token_generator
from django.urls import reverse
from django.utils import timezone
from django.utils.http import urlsafe_base64_encode

from portal.accounts.models import Token, User

NOTE_USE_EVERY = timedelta(minutes=5)


def new_secret(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def digest(secret: str) -> str:
    """A fast hash is enough for 192 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def bearer(authorization: str) -> str | None:
    scheme, _, secret = authorization.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else None


def issue(user: User, name: str) -> tuple[Token, str]:
    secret = new_secret("gy")
    return Token.objects.create(user=user, name=name, digest=digest(secret)), secret


def find(secret: str) -> Token | None:
    tokens = Token.objects.filter(digest=digest(secret), user__is_active=True)
    token = tokens.select_related("user").first()
    if token is None:
        return None
    now = timezone.now()
    if token.last_used_at is None or now - token.last_used_at > NOTE_USE_EVERY:
        Token.objects.filter(pk=token.pk).update(last_used_at=now)
    return token


class SignInLinks(PasswordResetTokenGenerator):
    """Signed, and void once the user has signed in, so nothing is stored."""

    key_salt = "gpuyard.sign-in-link"

    def _make_hash_value(self, user: User, timestamp: int) -> str:
        return f"{user.pk}{user.password}{user.last_login}{timestamp}"


def sign_in_path(user: User) -> str:
    return reverse("sign-in-link", args=[user.pk, SignInLinks().make_token(user)])


def invitation_path(user: User) -> str:
    """Where the user chooses a password. Opening it, as a chat's preview does, spends nothing."""
    identity = urlsafe_base64_encode(str(user.pk).encode())
    return reverse("invitation", args=[identity, default_token_generator.make_token(user)])
