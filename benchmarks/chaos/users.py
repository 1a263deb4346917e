"""Users who submit, change and cancel through the faults, and repeat what got no answer."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx

from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.stack import Stack
from benchmarks.chaos.workload import SHARING, JobSpec

BATCH = "jobs/batch/"
TRY_LATER = (429, 502, 503, 504)
# A request that was given up could still take effect, and undo a later one.
ANSWER_WITHIN_S = 300
ERRANDS_AT_ONCE = 200
# The only reasons for which a hold or an edit may be refused.
TOO_LATE = ("It has started", "It has ended", "It is being cancelled")


class Users:
    def __init__(self, stack: Stack, ledger: Ledger, is_over: threading.Event) -> None:
        self._rests = {user: stack.rest(user, ANSWER_WITHIN_S) for user in stack.tokens}
        self._ledger, self._is_over = ledger, is_over
        self._threads = ThreadPoolExecutor(ERRANDS_AT_ONCE)
        self._errands: list[Future[None]] = []
        self.acknowledged: dict[str, int] = {}
        self.errors: list[str] = []
        self.refusals: list[str] = []  # that had no good reason
        self.repeats = 0

    def allow_sharing(self) -> None:
        """Returns once some node's agent is known to take shares."""
        for node, sharing in SHARING.items():
            self.ask("admin", "POST", "node-sharing/", json={"sharing": sharing, "nodes": [node]})
        share, deadline = {"command": "true", "gpus": 0.5}, time.monotonic() + ANSWER_WITHIN_S
        while (answer := self._answer("user-1", "POST", "jobs/?dry_run=1", json=share)[0]).is_error:
            if self._is_over.wait(0.5) or time.monotonic() > deadline:
                raise TimeoutError(f"no node takes a share: {answer.text}")

    def submit(self, specs: Sequence[JobSpec]) -> None:
        """One job, or one user's batch."""
        first, bodies = specs[0], [spec.submission(self._ledger.path) for spec in specs]
        for spec in specs:
            if spec.held:
                self._ledger.note("held", spec.name)
        path, body = ("jobs/", bodies[0]) if first.batch is None else (BATCH, {"jobs": bodies})
        key = {"Idempotency-Key": first.name}
        answer = self.ask(first.user, "POST", path, json=body, headers=key).json()
        for spec, job in zip(specs, answer.get("results", [answer]), strict=True):
            self.acknowledged[spec.name] = job["id"]
            if spec.cancel_after_s is not None:
                self._begin(self._cancel, spec, job["id"])
            if spec.changes:
                self._begin(self._change, spec, job["id"])

    def _begin(self, errand: Callable[[JobSpec, int], None], spec: JobSpec, job: int) -> None:
        self._errands.append(self._threads.submit(errand, spec, job))

    def _cancel(self, spec: JobSpec, job: int) -> None:
        while spec.cancel_once_started and not self._ledger.has_started(spec.name):
            if self._is_over.wait(0.3):
                return
        if not self._is_over.wait(spec.cancel_after_s):
            self.ask(spec.user, "POST", f"jobs/{job}/cancel/")

    def _change(self, spec: JobSpec, job: int) -> None:
        edition = 0
        for action, after_s in spec.changes:
            if self._is_over.wait(after_s):
                return
            if action == "edit":
                self._edit(spec, job, edition := edition + 1)
            elif action == "release":
                self._ledger.note("releasing", spec.name)
                self.ask(spec.user, "POST", f"jobs/{job}/release/")
            elif self._was_in_time(self._answer(spec.user, "POST", f"jobs/{job}/hold/")[0]):
                self._ledger.note("held", spec.name)

    def _edit(self, spec: JobSpec, job: int, edition: int) -> None:
        """If a try got no answer and the next is refused, nobody knows whether it was stored."""
        self._ledger.note("editing", spec.name, edition)
        answer, tries = self._answer(spec.user, "PATCH", f"jobs/{job}/", json=spec.edit(edition))
        if self._was_in_time(answer):
            self._ledger.note("edited", spec.name, edition)
        elif tries == 1:
            self._ledger.note("refused", spec.name, edition)

    def _was_in_time(self, answer: httpx.Response) -> bool:
        if answer.is_error and not any(reason in answer.text for reason in TOO_LATE):
            self.refusals.append(f"{answer.request.method} {answer.url.path}: {answer.text}")
        return answer.is_success

    def count(self, states: Sequence[str]) -> int:
        query = {"state": states, "page_size": 1}
        return int(self.ask("admin", "GET", "jobs/", params=query).json()["count"])

    def ask(self, user: str, method: str, path: str, **options: Any) -> httpx.Response:
        answer, _ = self._answer(user, method, path, **options)
        if answer.is_error:
            text = f"{method} {path} got {answer.status_code}: {answer.text}"
            raise httpx.HTTPStatusError(text, request=answer.request, response=answer)
        return answer

    def _answer(
        self, user: str, method: str, path: str, **options: Any
    ) -> tuple[httpx.Response, int]:
        """And the number of tries that it took."""
        tries, deadline = 0, time.monotonic() + ANSWER_WITHIN_S
        while not self._is_over.is_set() and time.monotonic() < deadline:
            tries += 1
            with suppress(httpx.TransportError):
                response = self._rests[user].request(method, path, **options)
                if response.status_code == 500:
                    self.errors.append(f"{time.strftime('%T')} {method} {path}")
                elif response.status_code not in TRY_LATER:
                    return response, tries
            self.repeats += 1
            time.sleep(0.3)
        raise TimeoutError(f"no answer to {method} {path}")

    def failed_errands(self) -> list[str]:
        return [str(e) for errand in self._errands if errand.done() and (e := errand.exception())]

    def close(self) -> None:
        self._threads.shutdown()
        for rest in self._rests.values():
            rest.close()
