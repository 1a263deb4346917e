from typing import Any

from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from portal.accounts import tokens
from portal.inventory import services as inventory


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[Any, Any] | None:
        secret = tokens.bearer(request.headers.get("Authorization", ""))
        return None if secret is None else self.identify(secret)

    def identify(self, secret: str) -> tuple[Any, Any]:
        if token := tokens.find(secret):
            return token.user, token
        raise AuthenticationFailed(
            "This token is wrong or revoked. Make a new one on your account page."
        )

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class JoinAuthentication(BearerAuthentication):
    """A machine that holds a join token. It is no user; the token is in `request.auth`."""

    def identify(self, secret: str) -> tuple[Any, Any]:
        return None, inventory.invitation_for(secret)


class NodeAuthentication(BearerAuthentication):
    """A node's agent. The node is in `request.auth`."""

    def identify(self, secret: str) -> tuple[Any, Any]:
        return None, inventory.node_for(secret)


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = BearerAuthentication
    name = "token"

    def get_security_definition(self, auto_schema: Any) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}
