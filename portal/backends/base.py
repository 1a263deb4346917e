"""What a back end does for an attempt: admit, start, watch and stop it.

A back end is a package with a subclass of `Backend`, listed in `settings.BACKENDS`. Each node
names the one that serves it. The tick calls a back end inside transactions, so a back end only
writes rows there. Its `Session` then carries them to whatever runs the processes.

A back end may stand for another scheduler, which picks the nodes itself. The nodes of one such
scheduler are a pool (`Node.pool`), and an attempt waits in that pool's queue until it is placed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar, Literal

from django.conf import settings
from django.db.models import Model
from django.dispatch import Signal
from django.utils.module_loading import import_string

from agents.protocol.messages import Desired, Report
from portal.cluster.models import JoinToken, Node
from portal.jobs.models import Attempt, GpuClaim, Job, Worker
from scheduler.model import Placement, Reason, Snapshot
from scheduler.pools import HandedJob

# Raise a running job's time limit; open a shell or a port; send it a signal, or requeue it;
# read a job's folder.
Action = Literal["extend", "connect", "signal", "browse"]

# Sent when the portal cannot take in what nodes report, so that no node is blamed for the delay.
intake_stalled = Signal()


@dataclass(frozen=True)
class Start:
    """An attempt that the scheduler has placed. Neither it nor its workers are saved yet."""

    attempt: Attempt
    workers: Sequence[Worker]
    placement: Placement

    def claims(self) -> Iterator[GpuClaim]:
        """On exactly the GPUs that the scheduler chose."""
        for worker, slot in zip(self.workers, self.placement.slots, strict=True):
            for gpu in worker.node.cards:
                if gpu.uuid in slot.gpus:
                    at = self.attempt.placed_at
                    yield GpuClaim(worker=worker, gpu=gpu, share=slot.share, started_at=at)


@dataclass(frozen=True)
class Started:
    reason: Reason  # what the job's owner reads until it runs
    rows: Sequence[Model]  # saved with the attempt: its claims, or its `ExternalJob`


@dataclass(frozen=True, kw_only=True)
class Queued(HandedJob):
    """An attempt in a pool's queue. It has no claims, and its workers' nodes are only a plan."""

    excluded_nodes: Collection[str] = ()  # those that the pool was told to avoid
    is_withdrawn: bool = False
    is_forbidden: bool = False  # the pool no longer takes its owner's jobs


@dataclass(frozen=True)
class Problem:
    """For the page of what needs an admin."""

    kind: str
    level: str
    title: str
    text: str
    since: datetime | None = None


class SupersededError(Exception):
    """The peer has a newer session, or was retired."""


class Session(ABC):
    """The portal's end of one connection from a program that runs workers.

    It stores what the peer observed on the workers' rows, and answers with what should run and
    what should stop (`Attempt.stop_requested_at`). Blocking, and for one caller at a time.
    """

    report_type: ClassVar[type[Report]] = Report
    node_id: int | None = None  # None if it serves many nodes
    peer: str = ""  # as in `Backend.peer_of`, if it answers calls

    @abstractmethod
    def receive(self, report: Any) -> Desired:
        """Takes a `report_type`. Raises SupersededError."""

    @abstractmethod
    def refresh(self) -> Desired | None:
        """After a hint that something has changed: what to tell the peer, if anything."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def has_more(self) -> bool:
        """Whether `refresh` has more to tell, without a new hint."""
        return False


class Backend(ABC):
    """It keeps no state of its own."""

    # How each kind of peer joins, by its role: given the join token and a name, its own token.
    roles: ClassVar[Mapping[str, Callable[[JoinToken, str], str]]] = {}

    # Admit.

    def admit(
        self, values: Mapping[str, Any], passed_on: Mapping[str, str], nodes: Sequence[Node]
    ) -> list[str]:
        """The features that a node needs for this submission. Raises ValidationError.

        `passed_on` are the options of a batch script that are left to a pool's scheduler.
        `nodes` are those of every back end.
        """
        return []

    # Start.

    @abstractmethod
    def start(self, starts: Sequence[Start], state: Snapshot) -> Iterable[Started]:
        """One for each, in order. It may also set fields of the attempts and workers."""

    def queued(self, now: datetime) -> dict[int, Queued]:
        """The attempts in its pools' queues, by job."""
        return {}

    # Watch.

    @abstractmethod
    def connect(self, token: str) -> Session | None:
        """None unless the token is that of one of its peers."""

    def peer_of(self, node: Node) -> str:
        """A name for the peer that answers calls about this node's jobs (`messages.Call`)."""
        return str(node.pk)

    def peer_for(self, token: str) -> str:
        """The same name, when that peer dials back. Empty if the token is of no such peer."""
        return ""

    @abstractmethod
    def forget_connections(self) -> None:
        """After a restore, no peer is connected, whatever the backup says."""

    def follow(self, attempt: Attempt, job: Job, workers: Sequence[Worker], now: datetime) -> None:
        """In the tick, before an attempt is judged: record where its pool has placed it."""
        return None

    def problems(self) -> Iterable[Problem]:
        return ()

    # Stop, or otherwise change.

    def withdraw(self, jobs: Collection[int]) -> set[int]:
        """Take these jobs out of its queues, unless they have started. Returns their nodes."""
        return set()

    def refusal(self, action: Action, worker: Worker) -> str:
        """Why this cannot be done to a worker. Empty if it can."""
        return f"That is not possible on {worker.node}."


def of(node: Node) -> Backend:
    return _load(settings.BACKENDS[node.backend])


def every() -> list[Backend]:
    return [_load(path) for path in settings.BACKENDS.values()]


def roles() -> dict[str, Callable[[JoinToken, str], str]]:
    return {role: enrol for backend in every() for role, enrol in backend.roles.items()}


def connect(token: str) -> Session | None:
    return next(filter(None, (backend.connect(token) for backend in every())), None)


def peer_for(token: str) -> str:
    return next(filter(None, (backend.peer_for(token) for backend in every())), "")


def queued(now: datetime) -> dict[int, Queued]:
    """What waits in any pool's queue, by job."""
    return {job: waiting for backend in every() for job, waiting in backend.queued(now).items()}


def _load(path: str) -> Backend:
    backend: Backend = import_string(path)()
    return backend
