"""Which headers pass between a browser and a job's web tool."""

import re
from collections.abc import Iterable

Headers = list[tuple[bytes, bytes]]

_OURS = re.compile(rb"\s*(__Host-)?gpuyard_", re.IGNORECASE)  # cookies
_ONE_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_ONE_HOP |= {b"proxy-authorization", b"proxy-authenticate", b"expect"}
# Our server adds the first two itself. The rest would act beyond the tool's own origin.
_NOT_FROM_A_TOOL = {b"date", b"server", b"clear-site-data", b"alt-svc"}


def to_tool(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    passed = []
    for name, value in headers:
        if name == b"cookie":
            value = b";".join(pair for pair in value.split(b";") if not _OURS.match(pair)).strip()
        if value and name not in _ONE_HOP:
            passed.append((name, value))
    return passed


def to_browser(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    passed = [(b"content-security-policy", b"frame-ancestors 'self'")]
    for name, value in ((name.lower(), value) for name, value in headers):
        if name in _ONE_HOP or name in _NOT_FROM_A_TOOL or name.startswith(b"x-accel-"):
            continue
        if name != b"set-cookie":
            passed.append((name, value))
        elif not _OURS.match(value):
            passed.append((name, re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", value)))
    return passed
