"""The Python client."""

from __future__ import annotations

import csv
import io
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from gpuyard import batches, environment
from gpuyard.connection import Connection
from gpuyard.errors import GpuyardError
from gpuyard.fields import Fields
from gpuyard.job import Job
from gpuyard.printable import one_line
from gpuyard.time_zone import with_local_zone

if TYPE_CHECKING:
    from typing_extensions import Unpack

SLOW_S = 600  # for the portal to check a large upload


class Client(Connection):
    """Without arguments it uses GPUYARD_URL and GPUYARD_TOKEN, else what `gpuyard login` saved."""

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close its connections. A `with` block does this at its end."""
        self._http.close()

    def submit(
        self,
        command: str | None = None,
        *,
        idempotency_key: str | None = None,
        export_env: bool = False,
        **fields: Unpack[Fields],
    ) -> Job:
        """`fields` are those of a REST submission. A retry never makes a second job.

        It gets your tools and caches; with `export_env` all variables, and with `origin={}` none.
        """
        body = self._body(command, _with_origin(fields, export_env))
        return self._create("jobs/", idempotency_key, body)

    def submit_many(
        self,
        jobs: Iterable[str | batches.Submission],
        *,
        idempotency_key: str | None = None,
        export_env: bool = False,
        **shared: Unpack[Fields],
    ) -> list[Job]:
        """Each is a command, or fields that replace the `shared` ones. A mistake submits none.

        Over 1,000 take several requests. If a later one fails, it raises `PartlySubmittedError`.
        """
        if isinstance(jobs, str | Mapping):
            raise TypeError("Give a list of jobs. For one job, call `submit`.")
        origin_of, upload, bodies = cache(environment.origin), cache(self.snapshot), []
        for job in jobs:
            own: Mapping[str, Any] = {"command": job} if isinstance(job, str) else job
            fields = _with_origin({**shared, **own}, export_env, origin_of)
            if isinstance(folder := fields.get("snapshot"), os.PathLike):
                fields["snapshot"] = upload(os.fspath(folder), _included_in(folder))
            bodies.append(self._body(None, fields))
        return batches.submit(self, bodies, idempotency_key)

    def dry_run(
        self, command: str | None = None, *, export_env: bool = False, **fields: Unpack[Fields]
    ) -> dict[str, Any]:
        """Check a submission without storing it: `spec`, `warnings`, and as `Job.why`."""
        body = self._body(command, _with_origin(fields, export_env))
        return dict(self._request("POST", "jobs/", {"dry_run": "true"}, json=body).json())

    def snapshot(self, folder: str | os.PathLike[str] = ".", include: Sequence[str] = ()) -> str:
        """Upload a folder of code, and say so on stderr. Returns the id to submit with.

        What .gitignore names, and files that usually hold credentials, go only if `include` does.
        """
        from gpuyard import snapshot  # slow to import, and rarely needed

        limit_bytes = self._request("GET", "snapshots/").json()["max_bytes"]
        choice = snapshot.choose(Path(folder), [include] if isinstance(include, str) else include)
        with tempfile.TemporaryFile() as archive:
            snapshot.pack(choice, archive, limit_bytes)
            for line in choice.described(archive.tell()):
                print(one_line(line), file=sys.stderr)
            archive.seek(0)
            facts, headers = snapshot.commit_of(Path(folder)), {"Content-Type": "application/gzip"}
            facts |= {"keep_credentials": "true"} if include else {}
            options = {"content": archive.read(), "headers": headers, "timeout": SLOW_S}
            return str(self._request("POST", "snapshots/", facts, **options).json()["id"])

    def templates(self) -> list[dict[str, Any]]:
        """Your own, and those shared with your teams."""
        return list(self._pages("templates/", {}))

    def submit_template(
        self,
        template: int | str,
        parameters: Mapping[str, str | float] | None = None,
        *,
        idempotency_key: str | None = None,
        export_env: bool = False,
        **changes: Unpack[Fields],
    ) -> Job:
        """By its id or its name. `changes` override its fields."""
        if isinstance(template, str):
            found = [each["id"] for each in self.templates() if each["name"] == template]
            if len(found) != 1:
                raise GpuyardError(f"{len(found)} templates are named {template!r}. Give an id.")
            template = int(found[0])
        changed = self._body(None, _with_origin(changes, export_env))
        body = {"parameters": dict(parameters or {}), "changes": changed}
        return self._create(f"templates/{template:d}/submit/", idempotency_key, body)

    def job(self, job_id: int) -> Job:
        """The job with this id, as it is now."""
        return Job(self, self._request("GET", f"jobs/{job_id:d}/").json())

    def jobs(self, **filters: str | Sequence[str] | None) -> Iterator[Job]:
        """Newest first. Filters: state, owner, team, name, search, node and parent."""
        return (Job(self, data) for data in self._newest_jobs(with_local_zone(filters)))

    def cancel(self, jobs: Iterable[Job | int] | None = None, **filters: Any) -> dict[str, Any]:
        """These jobs, or those of yours that match the filters of `jobs`, or with `all=True`, all.

        Returns how many were `done` and `skipped`, and why. `dry_run=True` only counts.
        """
        return self._act("cancel", jobs, filters)

    def hold(self, jobs: Iterable[Job | int] | None = None, **filters: Any) -> dict[str, Any]:
        """Keep waiting jobs from starting. They are chosen as for `cancel`."""
        return self._act("hold", jobs, filters)

    def release(self, jobs: Iterable[Job | int] | None = None, **filters: Any) -> dict[str, Any]:
        """Let held jobs start. They are chosen as for `cancel`."""
        return self._act("release", jobs, filters)

    def retry(self, jobs: Iterable[Job | int] | None = None, **filters: Any) -> dict[str, Any]:
        """Queue failed jobs and tasks again, under their ids. They are chosen as for `cancel`."""
        return self._act("retry", jobs, filters)

    def nodes(self) -> list[dict[str, Any]]:
        """Every node, with its state and its GPUs."""
        return list(self._pages("nodes/", {}))

    def node_doctor(self, name: str, run: bool = False) -> dict[str, Any]:
        """For admins: what the node's doctor last found. `run` runs it again first, and waits."""
        path, began = f"nodes/{quote(name, safe='')}/doctor/", time.monotonic()
        found = asked = self._request("POST" if run else "GET", path).json()
        while run and found["is_running"] and time.monotonic() < began + SLOW_S:
            time.sleep(0.5)
            found = self._request("GET", path).json()
        if run and found["finished_at"] == asked["finished_at"]:
            raise GpuyardError(f"The agent on {name} did not answer.")
        return dict(found)

    def node_variables(self, name: str) -> dict[str, str]:
        """For admins: those that every job on the node gets, unless it has its own."""
        path = f"nodes/{quote(name, safe='')}/variables/"
        return dict(self._request("GET", path).json()["variables"])

    def set_node_variables(self, name: str, changes: Mapping[str, str | None]) -> dict[str, str]:
        """For admins: change some of them. None removes one."""
        path, body = f"nodes/{quote(name, safe='')}/variables/", {"variables": dict(changes)}
        return dict(self._request("PATCH", path, json=body).json()["variables"])

    def set_node_sharing(
        self,
        sharing: str,
        nodes: Sequence[str] = (),
        rack: str | None = None,
        gpu_type: str | None = None,
        all_nodes: bool = False,
    ) -> dict[str, Any]:
        """For admins: whose jobs may share a GPU on these nodes: "never", "team" or "anyone"."""
        which = {"nodes": list(nodes), "rack": rack, "gpu_type": gpu_type, "all": all_nodes}
        body = {"sharing": sharing} | {name: value for name, value in which.items() if value}
        return dict(self._request("POST", "node-sharing/", json=body).json())

    def me(self) -> dict[str, Any]:
        """The user whose token this is."""
        return dict(self._request("GET", "me/").json())

    def defaults(self) -> dict[str, Any]:
        """What you have saved for all of your jobs: `workdir`, `team`, `env` and `setup`."""
        return dict(self._request("GET", "me/defaults/").json())

    def set_defaults(self, **changes: object) -> dict[str, Any]:
        """Change some of them. None removes one, or a variable in `env`."""
        body = self._body(None, changes)
        return dict(self._request("PATCH", "me/defaults/", json=body).json())

    def secrets(self) -> list[dict[str, Any]]:
        """Your own and your teams', without their values."""
        return list(self._pages("secrets/", {}))

    def set_secret(self, name: str, value: str, team: str | None = None) -> dict[str, Any]:
        """Store or replace one. A team's is set by its leads, or by an admin."""
        body = {"name": name, "value": value, "team": team}
        return dict(self._request("POST", "secrets/", json=body).json())

    def delete_secret(self, name: str, team: str | None = None) -> None:
        """Queued jobs that name it wait until it is set again."""
        self._request("DELETE", f"secrets/{quote(name, safe='')}/", {"team": team})

    def quotas(self) -> list[dict[str, Any]]:
        """Your own and your teams', with what is used of each."""
        return list(self._request("GET", "me/quotas/").json()["results"])

    def usage(self, **filters: str | None) -> list[dict[str, str]]:
        """The rows of usage.csv. Filters: since, until, owner and team."""
        return list(csv.DictReader(io.StringIO(self._request("GET", "usage.csv", filters).text)))

    def _act(
        self, action: str, jobs: Iterable[Job | int] | None, filters: Mapping[str, Any]
    ) -> dict[str, Any]:
        named = {} if jobs is None else {"ids": list(jobs)}
        body = self._body(None, with_local_zone(filters) | named)
        return dict(self._request("POST", f"jobs/{action}/", json=body).json())

    def accounting(self, **filters: str | None) -> dict[str, Any]:
        """The Usage page's `results` and `total`. Filters: during="last-week", by, and REST's."""
        return dict(self._request("GET", "accounting/", filters).json())

    def _create(self, path: str, key: str | None, body: object) -> Job:
        return Job(self, self._post_once(path, body, key))

    def _body(self, command: str | None, fields: Mapping[str, Any]) -> dict[str, Any]:
        body = dict(fields) if command is None else {"command": command, **fields}
        if isinstance(folder := body.get("snapshot"), os.PathLike):
            body["snapshot"] = self.snapshot(folder, _included_in(folder))
        if isinstance(body.get("after"), list | tuple):
            body["after"] = [a if isinstance(a, Mapping) else {"job": a} for a in body["after"]]
        return dict(json.loads(json.dumps(body, default=_plain)))


def _included_in(folder: os.PathLike[str]) -> tuple[str, ...]:
    from gpuyard.snapshot import Folder

    return tuple(folder.include) if isinstance(folder, Folder) else ()


def _with_origin(
    fields: Mapping[str, Any],
    export_env: bool,
    origin_of: Callable[[bool, Path | None], dict[str, Any]] = environment.origin,
) -> dict[str, Any]:
    found = dict(fields)
    if export_env or "origin" not in fields:
        code = Path(folder) if isinstance(folder := fields.get("snapshot"), os.PathLike) else None
        found["origin"] = origin_of(export_env, code) | fields.get("origin", {})
    if found["origin"].get("only_tools") is False and (names := environment.secrets()):
        found["secrets"] = list(dict.fromkeys([*names, *fields.get("secrets", ())]))
    return found


def _plain(value: object) -> object:
    """What JSON has no word for."""
    if isinstance(value, Job):
        return value.id
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range | set | frozenset):
        return list(value)
    raise TypeError(f"A {type(value).__name__} cannot be part of a submission.")
