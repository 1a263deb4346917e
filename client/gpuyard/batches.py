"""Send a list of submissions in as few requests as the portal's limits allow."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from gpuyard.connection import Connection
from gpuyard.errors import ApiError, GpuyardError
from gpuyard.fields import Fields
from gpuyard.job import Job

MAX_JOBS = 1000
MAX_BYTES = 3 << 20  # the portal takes 4 MiB
WITHIN_S = 120
_PATH = "jobs/batch/"


class Submission(Fields, total=False):
    command: str


class PartlySubmittedError(GpuyardError):
    """`jobs` are the first of the list. The same call with `idempotency_key` submits the rest."""

    def __init__(self, cause: str, jobs: list[Job], idempotency_key: str) -> None:
        super().__init__(cause, jobs, idempotency_key)
        self.jobs, self.idempotency_key = jobs, idempotency_key

    def __str__(self) -> str:
        return (
            f"{self.args[0]}\nThe first {len(self.jobs):,} jobs were submitted. To submit the rest "
            f"and none twice, repeat the call with idempotency_key={self.idempotency_key!r}."
        )


def submit(portal: Connection, bodies: Sequence[dict[str, Any]], key: str | None) -> list[Job]:
    key = key or str(uuid.uuid4())
    pieces = list(_pieces(bodies))
    for first, piece in pieces[1:]:  # so that a mistake late in the list submits nothing
        _post(portal, first, piece, key, {"dry_run": "true"})
    jobs: list[Job] = []
    for first, piece in pieces:
        try:
            jobs += [Job(portal, data) for data in _post(portal, first, piece, key)["results"]]
        except GpuyardError as error:
            if not jobs:
                raise
            raise PartlySubmittedError(str(error), jobs, key) from error
    return jobs


def _pieces(bodies: Sequence[dict[str, Any]]) -> Iterator[tuple[int, Sequence[dict[str, Any]]]]:
    """Each with the place of its first job."""
    first = size = 0
    for place, body in enumerate(bodies):
        own_size = len(json.dumps(body))
        if place > first and (place - first == MAX_JOBS or size + own_size > MAX_BYTES):
            yield first, bodies[first:place]
            first, size = place, 0
        size += own_size
    if bodies:
        yield first, bodies[first:]


def _post(
    portal: Connection,
    first: int,
    piece: Sequence[dict[str, Any]],
    key: str,
    query: dict[str, str] | None = None,
) -> Any:
    """A piece has the same key whenever the call is repeated."""
    own_key = f"{hashlib.sha256(key.encode()).hexdigest()}-{first}" if first else key
    options = {"json": {"jobs": piece}, "headers": {"Idempotency-Key": own_key}}
    try:
        response = portal._request("POST", _PATH, query, timeout=WITHIN_S, **options)
    except ApiError as error:
        if error.status == 413:  # only a piece of one job can be so large
            error.errors = {"jobs[0]": error.errors}
        error.errors = {_in_whole_list(name, first): said for name, said in error.errors.items()}
        raise
    return response.content and response.json()


def _in_whole_list(name: str, first: int) -> str:
    found = re.fullmatch(r"jobs\[(\d+)\]", name)
    return f"jobs[{first + int(found[1])}]" if found else name
