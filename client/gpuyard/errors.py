from typing import Any


class GpuyardError(Exception):
    """The portal could not be reached, or the client is not set up."""


class UnreachableError(GpuyardError):
    """It may pass, as when the portal restarts."""


class ApiError(GpuyardError):
    """The portal refused. `errors` holds its messages by field."""

    def __init__(self, status: int, errors: dict[str, Any]) -> None:
        super().__init__(status, errors)
        self.status, self.errors = status, errors

    def __str__(self) -> str:
        return "\n".join(_named(field, messages) for field, messages in self.errors.items())


class BusyError(ApiError, UnreachableError):
    """A 429. Whatever waits out an outage waits this out too."""

    retry_after_s = 1.0


def _named(field: str, messages: Any) -> str:
    is_general = field in ("detail", "non_field_errors")
    return _text(messages) if is_general else f"{field}: {_text(messages)}"


def _text(messages: Any) -> str:
    if isinstance(messages, dict):
        return " ".join(_named(key, inner) for key, inner in messages.items())
    return " ".join(map(_text, messages)) if isinstance(messages, list) else str(messages)
