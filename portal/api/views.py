"""Apart from the conventions, which DRF imports while it defines its own views."""

from typing import Any

from rest_framework import generics


class KnowsCaller(generics.GenericAPIView[Any]):
    """Its serializer gets the `user`, as it does from a page."""

    def get_serializer_context(self) -> dict[str, Any]:
        return {**super().get_serializer_context(), "user": self.request.user}
