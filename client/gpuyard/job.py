"""A job, as the Python client shows it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich import filesize

from gpuyard.connection import Connection
from gpuyard.errors import ApiError, GpuyardError, UnreachableError
from gpuyard.job_folder import JobFolder

ENDED = ("succeeded", "failed", "cancelled")


class Job:
    """A job as last fetched. `data` is the whole of REST's answer."""

    def __init__(self, client: Connection, data: dict[str, Any]) -> None:
        self._portal = client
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
        return f"{self._portal.url}/jobs/{self.id}/"

    @property
    def warnings(self) -> list[str]:
        """From its submission, such as directives that were ignored."""
        return list(self.data["warnings"])

    @property
    def is_sweep(self) -> bool:
        return self.data["tasks"] is not None

    def tasks(self, state: str | Sequence[str] | None = None) -> list[Job]:
        """A sweep's, by index."""
        filters = {"parent": self.id, "state": state, "page_size": 1000}
        return [Job(self._portal, data) for data in self._portal._newest_jobs(filters)][::-1]

    def extend(self, hours: float = 4) -> dict[str, Any]:
        """Let it keep its idle GPUs for so long."""
        path = f"jobs/{self.id}/extend/"
        return dict(self._portal._request("POST", path, json={"hours": hours}).json())

    def extend_time_limit(self, seconds: int, force: bool = False) -> Job:
        """Add so much to a running job's limit. With `force`, an admin overrules the rules."""
        limit_s = (self.refresh().data["spec"]["time_limit_s"] or 0) + seconds
        path, body = f"jobs/{self.id}/time-limit/", {"time_limit_s": limit_s, "force": force}
        self.data = self._portal._request("POST", path, json=body).json()
        return self

    def retry_failed(self) -> Job:
        """Queue a failed job again under its id, or a sweep's failed tasks."""
        if not self.is_sweep:
            outcome = self._portal._request("POST", "jobs/retry/", json={"ids": [self.id]}).json()
            for skipped in outcome["skipped_by_reason"]:
                raise ApiError(400, {"detail": skipped["reason"]})
            return self.refresh()
        self.data = self._portal._post_once(f"jobs/{self.id}/retry-failed/")
        return self

    def outputs(self, attempt: int | None = None) -> list[dict[str, Any]]:
        """The `path` and `size_bytes` of each file of the latest attempt that left any."""
        query = {"attempt": attempt}
        return list(self._portal._request("GET", f"jobs/{self.id}/outputs/", query).json())

    def outputs_summary(self, attempt: int | None = None) -> dict[str, Any]:
        """How many `files` came back, `kept_until` when, and `notes` on what did not."""
        path = f"jobs/{self.id}/outputs-summary/"
        return dict(self._portal._request("GET", path, {"attempt": attempt}).json())

    def output_notes(self, attempt: int | None = None) -> list[str]:
        """What did not come back, and where it is. A sweep's name their tasks."""
        if not self.is_sweep:
            return list(self.outputs_summary(attempt)["notes"])
        return [f"{t.name}, {note}" for t in self.tasks(ENDED) for note in t.output_notes(attempt)]

    def download_hint(self) -> str:
        """For its owner to read at its end. Empty if no file came back."""
        spec = self.data["spec"]
        summary = self.outputs_summary() if spec.get("snapshot") or spec.get("outputs") else {}
        if not summary.get("files"):
            return ""
        size = filesize.decimal(summary["size_bytes"])
        files = f"{summary['files']:,} file{'s' * (summary['files'] > 1)} ({size})"
        kept = f"for {summary['kept_days']:,} days" if summary["kept_days"] else "for good"
        return f"{files} came back, kept {kept}. To save them here: gpuyard download {self.id}"

    def download(self, folder: str | os.PathLike[str], attempt: int | None = None) -> list[Path]:
        """Save its outputs. A sweep's go into a folder for each task."""
        if self.is_sweep:
            folders = {t: Path(folder, str(t.data["task_index"])) for t in self.tasks(ENDED)}
            return [path for task, own in folders.items() for path in task.download(own, attempt)]
        saved, failures, query = [], [], f"?attempt={attempt:d}" if attempt else ""
        for name in (output["path"] for output in self.outputs(attempt)):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise GpuyardError(f"The output {name!r} would land outside {folder}.")
            route, target = f"jobs/{self.id}/outputs/{quote(name)}{query}", Path(folder, name)
            try:
                self._portal._download(route, target)
            except (ApiError, UnreachableError):
                raise
            except GpuyardError as error:  # a name that this disk refuses must not cost the rest
                failures.append(error)
            else:
                saved.append(target)
        if failures:
            counts = f"{len(saved):,} of {len(saved) + len(failures):,} files are saved."
            raise GpuyardError(f"{failures[0]} {counts}")
        return saved

    def folder(self, worker: int = 0, attempt: int | None = None) -> JobFolder:
        """Its working folder as it is now, on the node of this rank."""
        return JobFolder(self._portal, self.id, worker, attempt)

    def refresh(self) -> Job:
        """Fetch it again."""
        self.data = self._portal._request("GET", f"jobs/{self.id}/").json()
        return self

    def why(self) -> dict[str, Any]:
        """Its `reason`, `estimated_start` (four times in five between `estimated_start_earliest`
        and `estimated_start_latest`), and `suggestions` that would start it sooner."""
        return dict(self._portal._request("GET", f"jobs/{self.id}/why/").json())

    def speed(self) -> dict[str, Any]:
        """Its progress, `time_left_s`, `expected_length`, and `speeds` by GPU type and server."""
        return dict(self._portal._request("GET", f"jobs/{self.id}/speed/").json())

    def metrics(self) -> dict[str, list[list[Any]]]:
        """Its curves, as `{"loss": [[step, value], ...]}`. None is NaN or infinity."""
        return dict(self._portal._request("GET", f"jobs/{self.id}/metrics/").json())

    def results(
        self,
        metric: str | None = None,
        better: str | None = None,
        value: str | None = None,
        sort: str | None = None,
    ) -> dict[str, Any]:
        """A sweep's `tasks` with their `parameters` and `results`, and the `best` of them."""
        query = {"metric": metric, "better": better, "value": value, "sort": sort}
        while True:  # the portal reads only so many tasks for one answer
            answer = dict(self._portal._request("GET", f"jobs/{self.id}/results/", query).json())
            if not answer["unread_tasks"]:
                return answer

    def efficiency(self) -> dict[str, Any]:
        """Its mean `utilization` in percent, `peak_memory_mib` and `energy_kwh`.

        With them come the `share` of a GPU that it had, and a `suggested_share`, or None.
        """
        return dict(self._portal._request("GET", f"jobs/{self.id}/efficiency/").json())

    def cancel(self) -> Job:
        """Ask it to stop. `wait` returns once it has."""
        self.data = self._portal._request("POST", f"jobs/{self.id}/cancel/").json()
        return self

    def edit(self, command: str | None = None, **fields: Any) -> Job:
        """Change a waiting job. `fields` are those of `Client.submit`, and None takes one back."""
        body = self._portal._body(command, fields)
        self.data = self._portal._request("PATCH", f"jobs/{self.id}/", json=body).json()
        return self

    def hold(self) -> Job:
        """Keep a waiting job from starting, until it is released."""
        self.data = self._portal._request("POST", f"jobs/{self.id}/hold/").json()
        return self

    def release(self) -> Job:
        """Let a held job start."""
        self._portal._request("POST", f"jobs/{self.id}/release/")
        return self.refresh()

    def rerun(self, command: str | None = None, **fields: Any) -> Job:
        """Submit the same again as a new job, with changes as for `edit`."""
        body = self._portal._body(command, fields)
        return Job(self._portal, self._portal._post_once(f"jobs/{self.id}/rerun/", body))

    def dry_run_edit(self, command: str | None = None, **fields: Any) -> dict[str, Any]:
        """As `Client.dry_run`, and whether it `keeps_place`."""
        return self._dry_run("PATCH", "", self._portal._body(command, fields))

    def dry_run_rerun(self, command: str | None = None, **fields: Any) -> dict[str, Any]:
        """As `Client.dry_run`."""
        return self._dry_run("POST", "rerun/", self._portal._body(command, fields))

    def _dry_run(self, method: str, route: str, body: object) -> dict[str, Any]:
        path = f"jobs/{self.id}/{route}"
        return dict(self._portal._request(method, path, {"dry_run": "true"}, json=body).json())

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
        response = self._portal._request("GET", f"jobs/{self.id}/log/", query)
        return response.content, int(response.headers["X-Next-Offset"])
