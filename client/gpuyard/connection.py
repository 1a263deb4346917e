"""Requests to the portal's REST API, repeated through a short outage."""

import random
import ssl
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx

from gpuyard import config
from gpuyard.errors import ApiError, BusyError, GpuyardError, UnreachableError

T = TypeVar("T")
RETRY_PAUSES_S = (0.3, 1.0, 3.0)
TRY_LATER = (502, 503, 504)


class Connection:
    """The base of `Client`, and all that a `Job` needs of it."""

    def __init__(
        self, url: str | None = None, token: str | None = None, *, timeout_s: float = 30
    ) -> None:
        self.url, token = config.resolve(url, token)
        self._patience_s = timeout_s
        headers = {"Authorization": f"Bearer {token}"}
        if self.url.startswith("https:"):
            trusted: ssl.SSLContext | bool = config.trusted_authority() or True
        else:  # loading the usual authorities takes longer than most commands do
            trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            self._http = httpx.Client(
                base_url=f"{self.url}/api/v1/",
                headers=headers,
                timeout=timeout_s,
                verify=trusted,
            )
        except httpx.InvalidURL as error:
            raise GpuyardError(f"{self.url} is not a valid address: {error}") from None

    def run_slurm_command(self, command: str, call: Mapping[str, Any]) -> dict[str, Any]:
        """For `gpuyard slurm`. It is not public."""
        return self._post_once(f"slurm/{command}/", call)

    def _post_once(self, path: str, body: object = None, key: str | None = None) -> dict[str, Any]:
        """However often the request is repeated, the portal acts on it once."""
        headers = {"Idempotency-Key": key or str(uuid.uuid4())}
        return dict(self._request("POST", path, json=body, headers=headers).json())

    def _body(self, command: str | None, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A job's fields as JSON."""
        raise NotImplementedError

    def _newest_jobs(self, filters: dict[str, Any]) -> Iterator[dict[str, Any]]:
        last = None
        for data in self._pages("jobs/", filters):
            if last is None or data["id"] < last:  # new jobs push old ones onto the next page
                last = data["id"]
                yield data

    def _download(self, path: str, target: Path) -> None:
        """Whole or not at all."""
        draft = target.with_name(f".{uuid.uuid4().hex}.part")

        def fetch() -> None:
            with self._http.stream("GET", path) as response, draft.open("wb") as file:
                if not response.is_success:
                    response.read()
                    self._checked(response)
                file.writelines(response.iter_bytes())

        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._with_retries(fetch)
            draft.replace(target)
        except OSError as error:
            raise GpuyardError(f"Cannot write {target}: {error.strerror}.") from None
        finally:
            with suppress(OSError):
                draft.unlink()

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
        if query:
            options["params"] = {name: value for name, value in query.items() if value is not None}
        return self._with_retries(
            lambda: self._checked(self._http.request(method, path, **options))
        )

    def _with_retries(self, work: Callable[[], T]) -> T:
        """After a 429 it pauses as long as it is told to, up to `timeout_s` in all."""
        pauses_s, patience_s = list(RETRY_PAUSES_S), self._patience_s or float("inf")
        while True:
            try:
                return work()
            except BusyError as error:
                if error.retry_after_s > patience_s:
                    raise
                patience_s -= error.retry_after_s
                time.sleep(error.retry_after_s + random.random())  # or all would return together
            except (UnreachableError, httpx.TransportError) as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    hint = "If it is from a private authority, set GPUYARD_CA_FILE."
                    raise GpuyardError(f"{self.url} is not trusted: {error}. {hint}") from None
                if pauses_s:
                    time.sleep(pauses_s.pop(0))
                elif isinstance(error, UnreachableError):
                    raise
                else:
                    raise UnreachableError(f"No answer from {self.url}: {error}") from None

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success and "text/html" not in response.headers.get("content-type", ""):
            return response
        status, errors = response.status_code, {}
        answered = f"{self.url} answered {status}."
        with suppress(ValueError, TypeError):
            errors = dict(response.json())
        if status in TRY_LATER:
            raise UnreachableError(f"{answered} {errors.get('detail', '')}".strip())
        if status != 429:
            raise ApiError(status, errors or {"detail": f"{answered} Is it a gpuyard portal?"})
        busy = BusyError(status, errors or {"detail": f"{answered} Try again later."})
        if (seconds := response.headers.get("retry-after", "")).isdecimal():
            busy.retry_after_s = max(float(seconds), 1)
        raise busy
