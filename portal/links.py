"""The portal's address, for links that leave it: in a terminal, a mail or a webhook."""

from django.conf import settings


def remember(url: str) -> None:
    (settings.DATA_DIR / "url").write_text(url)


def absolute(path: str) -> str:
    last = settings.DATA_DIR / "url"
    return (
        settings.PUBLIC_URL or (last.read_text() if last.exists() else "http://127.0.0.1:8000")
    ) + path
