"""Why a job is not running, in plain words with numbers."""

from collections import defaultdict
from dataclasses import replace

from scheduler import wording
from scheduler.draft import PREEMPTING, Draft
from scheduler.explanations import admission
from scheduler.explanations.shortage import SHORTAGES, FreeSpace
from scheduler.fairness.amounts import thousandths
from scheduler.mechanisms.reservations import RESERVED
from scheduler.model import (
    BookingWindow,
    Job,
    Plan,
    Reason,
    Request,
    Slots,
    gpu_count,
    gpu_thousandths,
)
from scheduler.placement.cluster import ANY
from scheduler.placement.fit import Shape

POLICY_ORDER = "policy_order"

Barring = tuple[BookingWindow, ...]


def reasons(draft: Draft, plan: Plan) -> dict[int, Reason]:
    """The reason of every queued job that does not start in this plan."""
    why, found, is_firm = _Explainer(draft), {}, draft.guarantees.is_firm
    starting = {start.job for start in plan.starts}
    # A long queue has few distinct answers, so each is worked out once.
    known: dict[tuple[str, str], dict[object, Reason]] = defaultdict(dict)
    for (team, user), jobs in draft.shares.waiting.items():
        has_limits = user in draft.snapshot.user_caps or user in draft.snapshot.users
        alike = known[team, user if has_limits else ""]
        for job in jobs:
            if job.id in starting:
                continue
            barring = draft.windows.barring(job) if draft.windows.all else ()
            phrasing = barring and (job.has_own_limit, job.interruptible or job.resumable)
            key = id(job.request), is_firm(job), barring, phrasing
            if (reason := alike.get(key)) is None:
                reason = alike[key] = why.of(job, barring)
            found[job.id] = reason
    for number, from_policy in plan.waiting.items():
        if number not in draft.placed or from_policy.code == PREEMPTING:
            found[number] = why.with_policy_reason(draft.queued[number], found[number], from_policy)
    return found


class _Explainer:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._spaces: dict[tuple[bool, Barring], FreeSpace] = {}

    def of(self, job: Job, barring: Barring) -> Reason:
        """The job's reason. Causes are tried from the longest-lasting to the briefest."""
        draft, request = self._draft, job.request
        if not (shapes := draft.finder.shapes(request)):
            return self._no_longer_fits(request)
        least = thousandths(draft.cluster, request, shapes[-1].gpus)
        if cap := draft.caps.refusal(job, least):
            return cap
        if not draft.finder.ways(request):
            return self._out_of_service(request, shapes[-1])
        free = self._space(barring)
        if fits := free.fits(request):
            return self._rule_against_all(job, fits) or self._passed_over(job, fits)
        if barring and (window := self._window(request, barring)):
            return draft.windows.reason(job, window)
        if draft.caps.by_type or draft.guarantees.barring(job, least, ANY) is not None:
            later = self._space(barring, is_empty=True).fits(request)
            if rule := self._rule_against_all(job, later):
                return rule
        return free.shortage(request)

    def with_policy_reason(self, job: Job, found: Reason, from_policy: Reason) -> Reason:
        """Combine the cause that was found with the policy's own reason, hiding neither."""
        draft = self._draft
        if from_policy.code == RESERVED:
            space = self._space(draft.windows.barring(job))
            cause = space.shortage_despite(job, draft.kept[job.id])
            if not cause and found.code not in (*SHORTAGES, POLICY_ORDER):
                cause = found  # there is room, but a cap, a guarantee or a booking forbids it
            return (
                replace(from_policy, text=f"{cause.text} {from_policy.text}")
                if cause
                else from_policy
            )
        if job.id in draft.placed or job.id in draft.kept or found.code == POLICY_ORDER:
            return from_policy
        if from_policy.code == POLICY_ORDER and found.code in SHORTAGES:
            return replace(found, text=f"{found.text} {from_policy.text}")
        return found

    def _space(self, barring: Barring, is_empty: bool = False) -> FreeSpace:
        if (space := self._spaces.get((is_empty, barring))) is None:
            ledger = self._draft.finder.working if is_empty else self._draft.free
            space = self._spaces[is_empty, barring] = FreeSpace(self._draft, ledger, barring)
        return space

    def _window(self, request: Request, barring: Barring) -> BookingWindow | None:
        """The first booking that leaves the request no room: now, or else on the empty cluster."""
        is_empty = not self._space(()).fits(request)
        if self._space(barring, is_empty).fits(request):
            return None
        return next(
            window
            for count, window in enumerate(barring, 1)
            if not self._space(barring[:count], is_empty).fits(request)
        )

    def _rule_against_all(self, job: Job, placements: list[Slots]) -> Reason | None:
        """If caps or others' guarantees forbid every placement, the rule against the first."""
        rules = [self._rule_against(job, slots) for slots in placements]
        return rules[0] if rules and all(rules) else None

    def _rule_against(self, job: Job, slots: Slots) -> Reason | None:
        draft, amount = self._draft, gpu_thousandths(slots)
        if cap := draft.caps.refusal_on_every(job, [slots]):
            return cap
        kind, *others = set(draft.cluster.types_in(slots)) or {ANY}
        if job.request.is_shared:
            barred, whole = draft.guarantees.barring_on(job, slots), ", which ties up a whole GPU"
        else:
            barred, whole = draft.guarantees.barring(job, amount, ANY if others else kind), ""
        if barred is None:
            return None
        reach = wording.figure(draft.guarantees.within_reach(job.team, barred))
        return Reason(
            "guaranteed_to_others",
            f"Needs {wording.amount(amount, f'{barred} GPU'.strip())}{whole}; "
            f"team {job.team} may keep {reach} more, as the rest are guaranteed "
            "to other teams. To borrow them, mark the job interruptible, or give it a time limit "
            f"of at most {draft.policy.short_s / 60:g} min if it needs no longer.",
        )

    def _passed_over(self, job: Job, fits: list[Slots]) -> Reason:
        """The reason of a job that fits, but that the policy did not start."""
        draft, name = self._draft, self._draft.policy.name
        allowed = [slots for slots in fits if not self._rule_against(job, slots)]
        room = f"There is room for {wording.gpus(job.request, gpu_count(allowed[0]))}"
        fixed = {o.gpus for o in draft.options(job)} if draft.fixes_gpu_count else set()
        if fixed and fixed.isdisjoint(map(gpu_count, allowed)):
            text = f"{room}, but the {name} policy runs it on {min(fixed)}, its middle count."
        elif job.request.distributed and all(len(slots) > 1 for slots in allowed):
            text = f"{room} over several nodes, but others come first, or it waits for fewer nodes."
        else:
            text = f"{room}, but others come first."
        return Reason(POLICY_ORDER, text)

    def _no_longer_fits(self, request: Request) -> Reason:
        finder = self._draft.finder
        if request not in finder.misfits:
            finder.misfits[request] = admission.misfit(
                request, request.least, finder.installed
            ).text
        if finder.misfits[request] == admission.ADMINS_ONLY.text:
            return Reason("admins_only", admission.ADMINS_ONLY.text)
        return Reason("no_longer_fits", f"The cluster has changed. {finder.misfits[request]}")

    def _out_of_service(self, request: Request, shape: Shape) -> Reason:
        installed, working = self._draft.finder.installed, self._draft.finder.working
        silent = len(installed.serving(request)) - len(working.serving(request))
        away = len(installed.acceptable(request)) - len(working.acceptable(request))
        return Reason(
            "out_of_service",
            f"Needs {wording.gpus(request, shape.gpus)} {wording.on_nodes(shape.nodes)}, "
            f"which cannot be had with {wording.count(away, 'suitable GPU')} out of service "
            f"({wording.count(silent, 'silent or drained node')}).",
        )
