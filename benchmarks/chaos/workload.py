"""Who submits what. The seed decides all of it."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from scheduler.gpu_shares import WHOLE_GPU, Sharing, as_gpus

GPUS_PER_NODE, CARD_GIB = 4, 80
SHARING: dict[str, Sharing] = {"n1": "anyone", "n2": "never", "n3": "team", "n4": "team"}
LOG_CAP_BYTES = 1 << 20
TEAM_OF = {"user-1": "capped", "user-2": "capped", "user-3": "owners", "user-4": "borrowers"}
TEAM_CAPS = {"capped": 8}
USER_CAPS = {"user-1": 3}
GUARANTEES = {"owners": 8}
LONG_STEPS = 30  # enough to be preempted
TIME_LIMIT_S = 3
FAILURE_CODE = 7  # as in job.sh
LEDGER_VARIABLE = "CHAOS_LEDGER"
SCRIPT = Path(__file__).with_name("job.sh").read_text()
# The shortest ones let an edit or a hold race with the tick that a release has woken.
PAUSES_S = (0, 0.02, 0.05, 0.1, 0.5, 2, 6)
BEFORE_THE_UPGRADE = 0.15  # of the jobs. As many again are submitted while it goes on


class Shape(NamedTuple):
    gpus: int = 1
    nodes: int = 1
    share: int = WHOLE_GPU  # of each GPU, in thousandths

    def fields(self) -> dict[str, object]:
        return {"gpus": as_gpus(self.gpus * self.share), "nodes": self.nodes}


class Change(NamedTuple):
    """What its owner does to a job that may still be waiting."""

    action: Literal["hold", "release", "edit"]
    after_s: float


@dataclass(frozen=True)
class JobSpec:
    name: str  # and its idempotency key
    user: str
    shapes: tuple[Shape, ...] = (Shape(),)  # by edition: as submitted, and after each edit
    steps: int = 1
    lines_a_step: int = 1
    overruns: int = 0  # so many attempts run until their time limit stops them
    failures: int = 0  # and so many after those exit with an error
    continuations: int = 0
    retries: int = 0
    interruptible: bool = False
    stubborn: bool = False  # it ignores SIGTERM
    straggler: bool = False  # it leaves a process behind
    spans_upgrade: bool = False  # it runs until the last agent is upgraded
    held: bool = False
    changes: tuple[Change, ...] = ()
    cancel_after_s: float | None = None  # from its start, or else from its submission
    cancel_once_started: bool = False
    batch: int | None = None  # neighbours with the same one are submitted in one request

    def submission(self, ledger: Path) -> dict[str, object]:
        shown = ("name", "steps", "lines_a_step", "overruns", "failures")
        flags = ("stubborn", "straggler", "spans_upgrade")
        env = {name.upper(): str(getattr(self, name)) for name in shown}
        env |= {name.upper(): str(int(getattr(self, name))) for name in flags}
        body = {name: getattr(self, name) for name in ("name", "retries", "interruptible")}
        body |= self.shapes[0].fields() | {"script": SCRIPT, "workdir": "/"}
        body["env"] = env | {"EDITION": "0", LEDGER_VARIABLE: str(ledger)}
        if self.held:
            body["held"] = True
        if self.continuations:
            body |= {"resumable": True, "continuations": self.continuations}
            body["time_limit_s"] = TIME_LIMIT_S
        return body

    def edit(self, edition: int) -> dict[str, object]:
        return self.shapes[edition].fields() | {"env": {"EDITION": str(edition)}}

    @property
    def is_new_to_the_release(self) -> bool:
        is_shared = self.shapes[0].share < WHOLE_GPU
        return bool(self.changes or self.continuations or is_shared or self.batch is not None)


# One worker on each node.
SPANNING = JobSpec("spanning", "user-3", (Shape(4, 4),), 3, 3000, spans_upgrade=True)


def specs(jobs: int, seed: int, upgrades: bool = False) -> list[JobSpec]:
    """For an upgrade, the first ones ask for nothing that the last release lacks."""
    chance, before = random.Random(seed), int(jobs * BEFORE_THE_UPGRADE) * upgrades
    found: list[JobSpec] = []
    while (number := len(found)) < jobs:
        user = chance.choice(list(TEAM_OF))
        if upgrades and number == before:
            found.append(SPANNING)
        elif number < 2 * before:
            found.append(_plain(number, user, chance))
        else:
            size, batch = (chance.randint(2, 8), number) if chance.random() < 0.06 else (1, None)
            more = (_with_more(_plain(number + n, user, chance), chance) for n in range(size))
            found += [replace(spec, batch=batch) for spec in more]
    return found[:jobs]


def output(job: int, attempt: int, rank: int, lines: int) -> bytes:
    """What job.sh writes. No two workers have a line in common."""
    first = job * 10**9 + attempt * 10**7 + rank * 10**6
    return "".join(f"{number}\n" for number in range(first, first + lines)).encode()


def _plain(number: int, user: str, chance: random.Random) -> JobSpec:
    is_cancelled = chance.random() < 0.12
    steps = chance.choice([12] if is_cancelled else [1, 1, 1, 2, 2, 3, 5, 12])
    lines = chance.choices([12, 3000, 60_000, 250_000], [60, 28, 9, 3])[0]  # the last pass the cap
    failures, retries = chance.choices([(0, 0), (0, 2), (1, 1), (2, 1), (1, 0)], [6, 6, 2, 1, 1])[0]
    borrows = user == "user-4" and not failures
    steps = LONG_STEPS if borrows and chance.random() < 0.25 else steps
    return JobSpec(
        f"chaos-{number}",
        user,
        (_whole(user, chance),),
        steps,
        max(lines // steps, 1),
        failures=failures,
        retries=retries,
        interruptible=borrows,
        stubborn=chance.random() < 0.1,
        straggler=chance.random() < 0.1,
        cancel_after_s=chance.expovariate(2) if is_cancelled else None,
        cancel_once_started=chance.random() < 0.75,
    )


def _with_more(spec: JobSpec, chance: random.Random) -> JobSpec:
    if chance.random() < 0.35:
        spec = replace(spec, shapes=(_share(chance),))
    if chance.random() < 0.06:
        spec = _continuing(spec, chance)
    return _changing(spec, chance) if chance.random() < 0.25 else spec


def _whole(user: str, chance: random.Random) -> Shape:
    shapes = [(1, 1)] * 12 + [(2, 1)] * 3 + [(2, 2)] * 2 + [(3, 1), (4, 1), (4, 2), (8, 2)]
    return Shape(*chance.choice([s for s in shapes if s[0] <= USER_CAPS.get(user, s[0])]))


def _share(chance: random.Random) -> Shape:
    """Some add up to a whole card, and some to one thousandth more."""
    return Shape(share=chance.choice([100, 250, 250, 250, 333, 334, 500, 501, 750]))


def _continuing(spec: JobSpec, chance: random.Random) -> JobSpec:
    """Most need every retry after their continuations. Some run out of continuations."""
    overruns, continuations = chance.choice([(1, 1), (1, 3), (2, 2), (2, 1)])
    failures = chance.choice([0, 1, 1])
    return replace(
        spec,
        steps=1,
        overruns=overruns,
        continuations=continuations,
        failures=failures,
        retries=failures,
        interruptible=True,
        stubborn=False,  # it would have a minute to save
    )


def _changing(spec: JobSpec, chance: random.Random) -> JobSpec:
    held = is_held = chance.random() < 0.4
    changes, shapes, count = list[Change](), list(spec.shapes), chance.randint(1, 6)
    while len(changes) < count or is_held:
        after_s = chance.choice(PAUSES_S)
        if chance.random() < 0.5:
            changes.append(Change("edit", after_s))
            shapes.append(_share(chance) if chance.random() < 0.35 else _whole(spec.user, chance))
        else:
            changes.append(Change("release" if is_held else "hold", after_s))
            is_held = not is_held
    return replace(spec, held=held, changes=tuple(changes), shapes=tuple(shapes))
