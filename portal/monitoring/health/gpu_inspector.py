"""Check a node's GPU samples for faults, and for outsiders: processes that are no job's."""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta

from django.db import transaction
from django.db.models import QuerySet

from agents.protocol.messages import GpuProcess, Sample
from portal.cluster.models import ClusterOptions, Gpu
from portal.core.wakeups import wake_scheduler
from portal.jobs.models import Job, JobEvent
from portal.monitoring.health import faults, xids
from portal.notifications import services as notices
from portal.people.models import User
from scheduler import wording

THROTTLED_FOR = timedelta(minutes=5)
OUTSIDE_FOR = timedelta(seconds=5)  # a job's last process may show in a sample after its end
NOT_READY_FOR = timedelta(seconds=30)  # at a boot, Fabric Manager may just be late
NAME_LENGTH = 15  # to which Linux cuts a program's name


class Inspector:
    """One for each node. It writes to the database only when something has changed."""

    def __init__(self) -> None:
        self._throttled_since: dict[str, datetime] = {}
        self._seen_since: dict[str, dict[int, datetime]] = {}  # by GPU and process
        self._inspected_at: datetime | None = None

    def inspect(
        self,
        gpus: Collection[Gpu],
        samples: Mapping[str, Sample],
        held: Collection[str],
        now: datetime,
        options: ClusterOptions,
        clock_shift_s: float = 0,
    ) -> None:
        """Check one round of samples. Whatever it stores, it also sets on `gpus`."""
        self._check_readiness(gpus, now)
        for gpu in gpus:
            if sample := samples.get(gpu.uuid):
                _check_xids(gpu, sample, now, clock_shift_s)
                _check_ecc(gpu, sample)
                if sample.needs_reset and not gpu.fault:
                    _fault(gpu, "The driver says that it needs a reset, or the node a reboot.")
                self._check_throttling(gpu, sample, now)
                if sample.processes is not None:
                    is_free = gpu.uuid not in held and not gpu.quarantined_for
                    outside = [p for p in sample.processes if p.is_outside or is_free]
                    self._check_outsiders(gpu, outside, now, options)

    def _check_readiness(self, gpus: Collection[Gpu], now: datetime) -> None:
        before, self._inspected_at = self._inspected_at or now, now
        due = [
            gpu
            for gpu in gpus
            if gpu.not_ready_since and before < gpu.not_ready_since + NOT_READY_FOR <= now
        ]
        faults.tell_of_not_ready([gpu for gpu in due if not (gpu.is_out or gpu.node.is_out)])

    def _check_throttling(self, gpu: Gpu, sample: Sample, now: datetime) -> None:
        if not sample.throttled or gpu.fault:
            self._throttled_since.pop(gpu.uuid, None)
        elif now - self._throttled_since.setdefault(gpu.uuid, now) >= THROTTLED_FOR:
            _fault(gpu, "Its hardware has slowed it for 5 minutes. Check its cooling and power.")

    def _check_outsiders(
        self, gpu: Gpu, outside: list[GpuProcess], now: datetime, options: ClusterOptions
    ) -> None:
        before, known = self._seen_since.get(gpu.uuid, {}), {p["pid"] for p in gpu.outsiders}
        since = self._seen_since[gpu.uuid] = {p.pid: before.get(p.pid, now) for p in outside}
        if gpu.allowed_pids and since.keys().isdisjoint(gpu.allowed_pids):
            _store(gpu, allowed_pids=[])  # another process may get the same id
        found = [
            process.model_dump(include={"pid", "account", "name"})
            for process in sorted(outside, key=lambda process: process.pid)
            if (process.pid in known or now - since[process.pid] >= OUTSIDE_FOR)
            and process.pid not in gpu.allowed_pids
            and not _is_allowed(process, options.allowed_outsiders)
        ]
        if found != gpu.outsiders:
            with transaction.atomic():
                is_new = not gpu.outsiders
                first_at = (gpu.outsiders_since or now) if found else None
                _store(gpu, outsiders=found, outsiders_since=first_at)
                if is_new:
                    _notify_of_outsiders(gpu)
                wake_scheduler()


def _check_xids(gpu: Gpu, sample: Sample, now: datetime, clock_shift_s: float) -> None:
    new = [xid for xid in sample.xids if xid.at > gpu.xid_seen_at]
    for xid in new:
        what = xids.describe(xid.code)
        if xids.is_fault(xid.code, driver_can_tell=sample.needs_reset is not None):
            _fault(gpu, f"The driver reported {what}.")
        elif xid.code not in xids.HARMLESS:
            moment = datetime.fromtimestamp(min(xid.at + clock_shift_s, now.timestamp()), UTC)
            _note_on_timelines(gpu, xid.code, faults.jobs_at(gpu, moment), now)
    if new:
        _store(gpu, xid_seen_at=max(xid.at for xid in new))


def _note_on_timelines(gpu: Gpu, code: int, jobs: list[Job], now: datetime) -> None:
    """The driver does not say which process it was, so on a shared GPU nobody is blamed."""
    what = xids.describe(code)
    if any(job.resources.is_shared for job in jobs):
        text = f"The driver reported {what} on {gpu}. It may concern any job that shares that GPU."
    else:
        who = "The program caused" if code in xids.OF_THE_PROGRAM else "The driver reported"
        text = f"{who} {what} on {gpu}."
    JobEvent.objects.bulk_create(JobEvent(job=job, at=now, text=text) for job in jobs)


def _check_ecc(gpu: Gpu, sample: Sample) -> None:
    if sample.ecc_errors is not None and sample.ecc_errors != gpu.ecc_errors_seen:
        if sample.ecc_errors:  # a reset takes it back to 0
            _fault(gpu, f"It has {wording.count(sample.ecc_errors, 'uncorrected ECC error')}.")
        _store(gpu, ecc_errors_seen=sample.ecc_errors)


def _is_allowed(process: GpuProcess, allowed: list[str]) -> bool:
    return any(entry == process.account or entry[:NAME_LENGTH] == process.name for entry in allowed)


def describe_outsiders(gpu: Gpu) -> str:
    users = dict(_owners(gpu).values_list("unix_account", "username"))

    def whose(account: str) -> str:
        if account in users:
            return f"{users[account]} (account {account})"
        return f"the account {account}, which no user has" if account else "an unknown account"

    return "; ".join(
        f"{p['name'] or 'a program'} (process {p['pid']}) of {whose(p['account'])}"
        for p in gpu.outsiders[:5]
    )


def _owners(gpu: Gpu) -> QuerySet[User]:
    accounts = {process["account"] for process in gpu.outsiders} - {""}
    return User.objects.filter(unix_account__in=accounts)


def _notify_of_outsiders(gpu: Gpu) -> None:
    title = f"{gpu} is used outside the portal"
    text = f"It runs {describe_outsiders(gpu)}. No job gets it meanwhile."
    notices.alert_admins(title, text)
    notices.alert(_owners(gpu).filter(is_admin=False), title, text, f"/nodes/{gpu.node}/")


def _fault(gpu: Gpu, text: str) -> None:
    faults.take_out(gpu, text)
    gpu.fault = gpu.fault or text


def _store(gpu: Gpu, **values: object) -> None:
    Gpu.objects.filter(pk=gpu.pk).update(**values)
    vars(gpu).update(values)
