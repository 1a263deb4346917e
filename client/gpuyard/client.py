"""The Python client."""

from __future__ import annotations

import csv
import io
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import httpx

from gpuyard import config
from gpuyard.errors import ApiError, GpuyardError, UnreachableError

ENDED = ("succeeded", "failed", "cancelled")
RETRY_PAUSES_S = (0.3, 1.0, 3.0)
TRY_LATER = (502, 503, 504)


class Client:
    """Without arguments it uses GPUYARD_URL and GPUYARD_TOKEN, else what `gpuyard login` saved."""

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout_s: float = 30
    ) -> None:
        self.url, token = config.resolve(url, token)
        headers = {"Authorization": f"Bearer {token}"}
        try:
            self._http = httpx.Client(
                base_url=f"{self.url}/api/v1/", headers=headers, timeout=timeout_s
            )
        except httpx.InvalidURL as error:
            raise GpuyardError(f"{self.url} is not a valid address: {error}") from None

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(
        self, command: str | None = None, *, idempotency_key: str | None = None, **fields: Any
    ) -> Job:
        """`fields` are those of a REST submission. A retry never makes a second job."""
        return self._create("jobs/", idempotency_key, _body(command, fields))

    def dry_run(self, command: str | None = None, **fields: Any) -> dict[str, Any]:
        """Check a submission without storing it: `spec`, `warnings`, and as `Job.why`."""
        return dict(
            self._request("POST", "jobs/", {"dry_run": "true"}, json=_body(command, fields)).json()
        )

    def job(self, job_id: int) -> Job:
        return Job(self, self._request("GET", f"jobs/{job_id:d}/").json())

    def jobs(self, **filters: str | Sequence[str] | None) -> Iterator[Job]:
        """Newest first. Filters: state, owner, team, name, search and node."""
        last = None
        for data in self._pages("jobs/", filters):
            if last is None or data["id"] < last:  # new jobs push old ones onto the next page
                last = data["id"]
                yield Job(self, data)

    def nodes(self) -> list[dict[str, Any]]:
        return list(self._pages("nodes/", {}))

    def me(self) -> dict[str, Any]:
        return dict(self._request("GET", "me/").json())

    def usage(self, **filters: str | None) -> list[dict[str, str]]:
        """The rows of usage.csv. Filters: since, until, owner and team."""
        return list(csv.DictReader(io.StringIO(self._request("GET", "usage.csv", filters).text)))

    def _create(self, path: str, key: str | None, body: object = None) -> Job:
        headers = {"Idempotency-Key": key or str(uuid.uuid4())}
        return Job(self, self._request("POST", path, json=body, headers=headers).json())

    def _pages(self, path: str, filters: dict[str, Any]) -> Iterator[dict[str, Any]]:
        number, more = 0, True
        while more:
            number += 1
            page = self._request("GET", path, {**filters, "page": number}).json()
            yield from page["results"]
            more = bool(page["next"])

    def _request(
        self, method: str, path: str, query: dict[str, Any] | None = None, **options: Any
    ) -> httpx.Response:
        """Every request that the client makes is safe to repeat."""
        options["params"] = {
            name: value for name, value in (query or {}).items() if value is not None
        }
        for pause_s in RETRY_PAUSES_S:
            with suppress(UnreachableError):
                return self._request_once(method, path, options)
            time.sleep(pause_s)
        return self._request_once(method, path, options)

    def _request_once(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        try:
            response = self._http.request(method, path, **options)
        except httpx.TransportError as error:
            raise UnreachableError(f"No answer from {self.url}: {error}") from None
        if response.status_code in TRY_LATER:
            raise UnreachableError(f"{self.url} answered {response.status_code}.")
        if response.is_success and "text/html" not in response.headers.get("content-type", ""):
            return response
        try:
            errors = dict(response.json())
        except (ValueError, TypeError):
            errors = {
                "detail": f"{self.url} answered {response.status_code}. Is it a gpuyard portal?"
            }
        raise ApiError(response.status_code, errors)


def _body(command: str | None, fields: dict[str, Any]) -> dict[str, Any]:
    return fields if command is None else {"command": command, **fields}


class Job:
    """A job as last fetched. `data` is the whole of REST's answer."""

    def __init__(self, client: Client, data: dict[str, Any]) -> None:
        self._client = client
        self.data = data

    def __repr__(self) -> str:
        return f"<Job {self.id} {self.name!r} {self.state}>"

    @property
    def id(self) -> int:
        return int(self.data["id"])

    @property
    def name(self) -> str:
        return str(self.data["name"])

    @property
    def state(self) -> str:
        return str(self.data["state"])

    @property
    def reason(self) -> str:
        """Why it waits, or how it ended, in words."""
        return str(self.data["reason"]["text"])

    @property
    def exit_code(self) -> int | None:
        code: int | None = self.data["exit_code"]
        return code

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def url(self) -> str:
        return f"{self._client.url}/jobs/{self.id}/"

    def refresh(self) -> Job:
        self.data = self._client.job(self.id).data
        return self

    def why(self) -> dict[str, Any]:
        """Its `reason`, `estimated_start`, and `suggestions` that would start it sooner."""
        return dict(self._client._request("GET", f"jobs/{self.id}/why/").json())

    def speed(self) -> dict[str, Any]:
        """Its progress, `time_left_s`, and `speeds` on each GPU type and server."""
        return dict(self._client._request("GET", f"jobs/{self.id}/speed/").json())

    def cancel(self) -> Job:
        self.data = self._client._request("POST", f"jobs/{self.id}/cancel/").json()
        return self

    def rerun(self) -> Job:
        """Submit the same again, as a new job."""
        return self._client._create(f"jobs/{self.id}/rerun/", None)

    def wait(self, timeout_s: float | None = None) -> Job:
        """Until it has ended, through any restart of the portal. Raises TimeoutError."""
        began = time.monotonic()
        while not self.ended:
            waited_s = time.monotonic() - began
            if timeout_s is not None and waited_s >= timeout_s:
                raise TimeoutError(f"Job {self.id} is still {self.state}. {self.reason}")
            time.sleep(min(0.05 + waited_s / 20, 2))
            with suppress(UnreachableError):
                self.refresh()
        return self

    def logs(
        self, *, follow: bool = False, attempt: int | None = None, worker: int = 0
    ) -> Iterator[bytes]:
        """The output, in pieces of bytes. `follow` goes on, through retries, until the job ends."""
        if not follow:
            yield self._read(attempt, worker, 0)[0]
            return
        number, offset = attempt or max(len(self.refresh().data["attempts"]), 1), 0
        while True:
            with suppress(UnreachableError):
                # The state first: once an attempt shows as ended, its log is complete.
                attempts = self.refresh().data["attempts"]
                if number <= len(attempts):
                    data, offset = self._read(number, worker, offset)
                    yield from filter(None, [data])
                    if attempts[number - 1]["outcome"]:
                        if attempt:
                            return
                        number, offset = number + 1, 0
                if self.ended and number > len(attempts):
                    return
            time.sleep(0.3)

    def _read(self, attempt: int | None, worker: int, offset: int) -> tuple[bytes, int]:
        query = {"attempt": attempt, "worker": worker, "offset": offset}
        response = self._client._request("GET", f"jobs/{self.id}/log/", query)
        return response.content, int(response.headers["X-Next-Offset"])
