"""Loaded by Schemathesis: steer most requests to what exists, and none at the caller's own keys."""

import gzip
import json
import os
import zlib

import schemathesis

KNOWN = json.loads(os.environ["KNOWN_PARAMETERS"])
OWN = {"/api/v1/tokens/{id}/", "/api/v1/users/{username}/"}


@schemathesis.hook
def before_call(_context, case, **_):
    path = case.operation.path
    is_steered = zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode()) % 4
    if is_steered or path in OWN:
        ours = KNOWN.get(path.split("/")[3], {})
        case.path_parameters = {k: ours.get(k, v) for k, v in case.path_parameters.items()}
    if is_steered and path == "/api/v1/jobs/" and isinstance(case.body, dict):
        case.body.pop("script", None)
        case.body["command"] = "true"


@schemathesis.serializer("application/gzip")
def packed(_context, value):
    return gzip.compress(value if isinstance(value, bytes) else ascii(value).encode(), mtime=0)
