"""Say what a request lacks: GPUs, GPUs side by side, CPUs or memory."""

from bisect import bisect_right
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from scheduler import wording
from scheduler.draft import Draft
from scheduler.fairness.bookings import outside
from scheduler.gpu_shares import memory_of
from scheduler.model import BookingWindow, Job, Reason, Request, Slots
from scheduler.placement.fit import Shape, find, place
from scheduler.placement.ledger import Ledger
from scheduler.placement.offers import first_for_share
from scheduler.placement.room import SharedGpu

SHORTAGES = ("gpus_busy", "scattered", "short_of_cpus", "short_of_memory")

_Split = tuple[tuple[str, int], ...]  # nodes, and the number of GPUs on each


class _Idle(NamedTuple):
    """What is free of the GPUs that suit a request."""

    sizes: list[int]  # for a whole job, the free GPUs on each node that has any
    rests: list[SharedGpu]  # the shared GPUs that are not full, the emptiest first
    places: dict[tuple[str, int], _Split]  # by team and share, as `_but_for_host` finds them


class FreeSpace:
    """What is free in a ledger, for jobs that must keep off these bookings."""

    def __init__(self, draft: Draft, ledger: Ledger, barring: tuple[BookingWindow, ...]) -> None:
        self._draft, self._all, self._barring = draft, ledger, barring
        self._free = outside(ledger, barring)
        self._fits: dict[Request, list[Slots]] = {}
        self._shortages: dict[object, Reason] = {}
        self._idle: dict[object, _Idle] = {}
        self._notes: dict[object, str] = {}

    def fits(self, request: Request) -> list[Slots]:
        """A placement for each shape and type that has room, the fewest GPUs first."""
        if (fits := self._fits.get(request)) is None:
            fits = self._fits[request] = []
            if not request.is_shared or first_for_share(request, self._free):
                ways = dict.fromkeys(way[:2] for way in self._draft.finder.ways(request))
                in_order = sorted(ways, key=lambda way: way[0].gpus)
                found = (find(request, shape, self._free, kind) for shape, kind in in_order)
                fits += [fit.slots(request) for fit in found if fit]
        return fits

    def shortage(self, request: Request) -> Reason:
        """What a request lacks, given that it does not fit."""
        if (reason := self._shortages.get(request)) is None:
            if (idle := self._idle.get(request.suitability)) is None:
                idle = self._idle[request.suitability] = self._idle_for(request)
            # A share's team matters only for where it finds room, so teams share their answers.
            but_for_host = self._but_for_host(request, idle)
            key: object = request
            if request.is_shared and not self._barring:
                host = request.cpus, request.memory_mib
                key = request.suitability, request.share, host, but_for_host
            reason = self._shortages.get(key) or self._shortage(request, idle, but_for_host)
            self._shortages[request] = self._shortages[key] = reason
        return reason

    def shortage_despite(self, job: Job, kept: Slots) -> Reason | None:
        """What the job still lacks if the slots that are reserved for it count as free."""
        self._free.give(kept)
        try:
            if self._draft.finder.has_room(job.request, self._free):
                return None
            idle = self._idle_for(job.request)
            return self._shortage(job.request, idle, self._but_for_host(job.request, idle), job.id)
        finally:
            self._free.take(kept)

    def _idle_for(self, request: Request) -> _Idle:
        free, suitable = self._free, self._draft.cluster.suitable(request)
        rooms = () if request.is_shared else free.each(free.open_to(request))
        sizes = [size for room in rooms if (size := sum(map(request.accepts, room.gpus)))]
        nodes = 0
        for kind, mask in free.with_part.items():
            nodes |= mask & suitable.get(kind, 0)
        cards = (card for room in free.each(nodes) for card in room.shared.values())
        rests = [card for card in cards if card.free and request.accepts(card.gpu)]
        return _Idle(sizes, sorted(rests, key=lambda card: -card.free), {})

    def _shortage(
        self, request: Request, idle: _Idle, but_for_host: _Split, asker: int | None = None
    ) -> Reason:
        for node, gpus in but_for_host:
            if reason := self._short_of_host(request, gpus, node, asker):
                return reason
        if request.is_shared:
            reason = self._short_of_share(request, idle.rests)
        else:
            shape = self._draft.finder.shapes(request)[-1]
            reason = self._short_of_gpus(request, shape, idle.sizes)
            if idle.rests:
                in_part = f" Another {wording.are(len(idle.rests))} partly held by shares."
                reason = replace(reason, text=reason.text + in_part)
        part = self._barring and (request.share, request.team)
        if (key := (request.suitability, part, asker)) not in self._notes:
            self._notes[key] = self._booked(request) + self._kept(request, asker)
        return Reason(reason.code, reason.text + self._notes[key])

    def _but_for_host(self, request: Request, idle: _Idle) -> _Split:
        """Where it would go if it needed no CPUs or memory. For a share, the first such place."""
        if request.is_shared:
            if (found := idle.places.get(key := (request.team, request.share))) is None:
                offer = first_for_share(_without_host(request), self._free)
                found = idle.places[key] = ((offer.room.node.name, 1),) if offer else ()
            return found
        shape = self._draft.finder.shapes(request)[-1]
        slots = sum(idle.sizes) >= shape.gpus and place(_without_host(request), shape, self._free)
        return tuple([(slot.node, len(slot.gpus)) for slot in slots or ()])

    def _short_of_host(
        self, request: Request, gpus: int, node: str, asker: int | None
    ) -> Reason | None:
        room = self._free.rooms[node]
        cpus, memory_mib = room.least(request, gpus)
        has = "room on a GPU" if request.is_shared else "enough free GPUs"
        where = f"{node} has {has}, but" if gpus else f"{node} has"
        kept = {n: s for n, slots in self._others_kept(asker) for s in slots if s.node == node}
        if cpus > room.cpus:
            have = (
                f"only {wording.count(room.cpus, 'free CPU')}" if room.cpus > 0 else "no free CPU"
            )
            more = _more_kept([number for number, slot in kept.items() if slot.cpus])
            text = f"Needs {wording.count(cpus, 'CPU')} on a node; {where} {have}.{more}"
            return Reason("short_of_cpus", text)
        if memory_mib > room.memory_mib:
            needs = wording.memory(memory_mib)
            have = f"only {wording.memory(room.memory_mib)} of" if room.memory_mib > 0 else "no"
            more = _more_kept([number for number, slot in kept.items() if slot.memory_mib])
            text = f"Needs {needs} of memory on a node; {where} {have} memory free.{more}"
            return Reason("short_of_memory", text)
        return None

    def _short_of_gpus(self, request: Request, shape: Shape, sizes: list[int]) -> Reason:
        needs, suitable = f"Needs {wording.gpus(request, shape.gpus)}", sum(sizes)
        if suitable < shape.gpus:
            others = sum(self._free.free_gpus.values()) - suitable
            aside = (
                f" ({wording.count(others, 'other free GPU')} would not suit it)" if others else ""
            )
            total = self._draft.finder.suitable_gpus(request)
            return Reason(
                "gpus_busy", f"{needs}; of {total:,}, {wording.are(suitable)} free{aside}."
            )
        alike = "" if shape.mixed or len(request.gpu_types) == 1 else " of one type"
        whole = ", and all of the GPUs there" if request.whole_nodes else ""
        return Reason(
            "scattered",
            f"{needs}{alike} {wording.on_nodes(shape.nodes)}{whole}; "
            f"{wording.are(suitable)} free, on "
            f"{wording.count(len(sizes), 'node')} with at most {max(sizes, default=0)} on one.",
        )

    def _short_of_share(self, request: Request, rests: list[SharedGpu]) -> Reason:
        needs, least = f"Needs {wording.gpus(request, 1)}", self._draft.shares.least(request)
        theirs = bisect_right(rests, -least, key=lambda card: -card.free)
        if request.share_memory_mib:
            theirs = sum(card.free >= request.share_of(card.gpu) for card in rests[:theirs])
        if theirs:
            return Reason(
                "gpus_busy",
                f"{needs}; only GPUs that another team shares have room ({theirs:,}), "
                "and their nodes keep teams apart.",
            )
        total = self._draft.finder.suitable_gpus(request)
        if not rests:
            return Reason("gpus_busy", f"{needs}; of {total:,} that may be shared, none has room.")
        if request.share_memory_mib:
            most = wording.memory(max(memory_of(c.free, c.gpu.memory_mib or 0) for c in rests))
        else:
            most = wording.figure(rests[0].free)
        text = f"{needs}; of {total:,} that may be shared, none has more than {most} free."
        return Reason("gpus_busy", text)

    def _booked(self, request: Request) -> str:
        """A sentence on the idle GPUs that would suit the request, but are booked."""
        idle = {gpu.uuid for gpu in self._all.acceptable(request)} if self._barring else set()
        if not (windows := [w for w in self._barring if not idle.isdisjoint(w.gpus)]):
            return ""
        gpus = len({uuid for window in windows for uuid in idle & window.gpus})
        what = windows[0].label if len(windows) == 1 else f"{len(windows)} reservations"
        return f" Another {wording.are(gpus)} set aside for {what}."

    def _kept(self, request: Request, asker: int | None) -> str:
        """A sentence on the idle GPUs that would suit the request, but are reserved for others."""
        nodes, booked = self._draft.cluster.by_name, [window.gpus for window in self._barring]
        kept = [
            number
            for number, slots in self._others_kept(asker)
            for slot in slots
            if slot.gpus and request.may_use(nodes[slot.node])
            for gpu in nodes[slot.node].gpus
            if gpu.uuid in slot.gpus and request.accepts(gpu)
            if not any(gpu.uuid in gpus for gpus in booked)
        ]
        return f" Another {wording.are(len(kept))} kept for {_whom(kept)}." if kept else ""

    def _others_kept(self, asker: int | None) -> list[tuple[int, Slots]]:
        return [(number, slots) for number, slots in self._draft.kept.items() if number != asker]


@lru_cache(maxsize=8192)
def _without_host(request: Request) -> Request:
    return replace(request, cpus=0, memory_mib=0)


def _more_kept(jobs: list[int]) -> str:
    return f" More is kept there for {_whom(jobs)}." if jobs else ""


def _whom(jobs: list[int]) -> str:
    whom = f"job {jobs[0]}" if len(set(jobs)) == 1 else f"{len(set(jobs))} jobs"
    return f"{whom}, whose turn came first"
