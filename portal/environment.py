"""Read settings from the environment, and name the variable that is wrong."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import dj_database_url
from django.core.exceptions import ImproperlyConfigured


def number(name: str, default: float, low: float, high: float) -> float:
    text = os.getenv(name, "").strip()
    with suppress(ValueError):
        if low <= (value := float(text or default)) <= high:
            return value
    raise ImproperlyConfigured(f"{name} must be a number from {low:g} to {high:g}, not {text!r}")


def url(name: str, *schemes: str) -> str:
    text = os.getenv(name, "").strip().rstrip("/")
    if text and urlsplit(text).scheme not in schemes:
        raise ImproperlyConfigured(
            f"{name} must begin with {' or '.join(f'{s}://' for s in schemes)}"
        )
    return text


def words(name: str) -> list[str]:
    return os.getenv(name, "").lower().replace(",", " ").split()


def smtp() -> tuple[str, int, str, str, bool, bool]:
    """Host, port, user, password, and whether it uses STARTTLS or TLS."""
    ports = {"smtp": 25, "smtp+tls": 587, "smtps": 465}
    parts = urlsplit(url("GPUYARD_EMAIL_URL", *ports))
    try:
        port = parts.port or ports.get(parts.scheme, 25)
    except ValueError:
        raise ImproperlyConfigured("GPUYARD_EMAIL_URL has no valid port") from None
    login = unquote(parts.username or ""), unquote(parts.password or "")
    return parts.hostname or "", port, *login, parts.scheme == "smtp+tls", parts.scheme == "smtps"


def data_dir() -> Path:
    default = Path(os.getenv("XDG_DATA_HOME") or Path.home() / ".local/share", "gpuyard")
    folder = Path(os.getenv("GPUYARD_DATA_DIR") or default).expanduser().resolve()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError as error:
        raise ImproperlyConfigured(
            f"GPUYARD_DATA_DIR: cannot use {folder}: {error.strerror}"
        ) from None
    return folder


def secret_key(folder: Path) -> str:
    if key := os.getenv("GPUYARD_SECRET_KEY"):
        return key
    path = folder / "secret-key"
    if not path.exists():
        # Linked into place whole, since several processes may start at once.
        with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
            draft.write(secrets.token_urlsafe(50))
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    return path.read_text()


def database(folder: Path) -> dict[str, Any]:
    if address := url("DATABASE_URL", "postgres", "postgresql"):
        try:
            config: dict[str, Any] = dict(dj_database_url.parse(address))
        except ValueError:
            raise ImproperlyConfigured("DATABASE_URL is not a valid URL") from None
        # A pool, because persistent connections pile up under ASGI.
        pool = {"min_size": 1, "max_size": 16, "timeout": 15}
        options = {**config.get("OPTIONS", {}), "pool": pool}
        return {**config, "OPTIONS": options, "CONN_HEALTH_CHECKS": True}
    return {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": folder / "gpuyard.sqlite3",
        "OPTIONS": {
            # Without IMMEDIATE, a transaction that reads first fails instead of waiting.
            "transaction_mode": "IMMEDIATE",
            "timeout": 30,
            "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
        },
    }
