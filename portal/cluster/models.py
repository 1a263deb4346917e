"""Nodes, their GPUs, join tokens, and the options of the whole cluster."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import cast
from zoneinfo import ZoneInfo

from django.conf import settings
from django.db import models
from django.utils import timezone
from django.utils.functional import cached_property

from portal.core.prepared import prepared
from portal.core.validation import validate_name
from scheduler import gpu_shares, model

SILENT_AFTER = timedelta(seconds=30)
AGENT_BACKEND = "agent"


class NodeState(models.TextChoices):
    ONLINE = "online"
    SILENT = "silent"
    RETIRED = "retired"


class Sharing(models.TextChoices):
    """Whose jobs may be on one of a node's GPUs together."""

    NEVER = "never", "Never"
    TEAM = "team", "Within a team"
    ANYONE = "anyone", "By anyone"


class NodeOptions(models.Model):
    """What an admin chooses for a node, before or after it joins."""

    rack = models.CharField(
        max_length=64, blank=True, help_text="Gangs are kept within a rack if possible."
    )
    trusted = models.BooleanField(
        default=False,
        help_text="If its agent is not root, run everyone's jobs under the agent's own account.",
    )

    class Meta:
        abstract = True


class Serviceable(models.Model):
    """A node or GPU that a fault or a drain can take out of service, until an admin lifts it."""

    fault = models.TextField(blank=True)
    drain_reason = models.CharField(max_length=200, blank=True)
    out_since = models.DateTimeField(null=True)
    resumed_at = models.DateTimeField(null=True)

    class Meta:
        abstract = True

    @property
    def is_out(self) -> bool:
        return bool(self.fault or self.drain_reason)


@dataclass(frozen=True)
class OutsideJob:
    """A job that was submitted to a pool's scheduler directly. A hidden one has no id or names."""

    scheduler: str
    id: str = ""
    name: str = ""
    account: str = ""
    gpus: tuple[int, ...] = ()  # by index
    cpus: int = 0
    memory_mib: int = 0
    share: int = gpu_shares.WHOLE_GPU  # thousandths of each of its GPUs


class Node(NodeOptions, Serviceable):
    name = models.CharField(max_length=64, unique=True, validators=[validate_name])
    local = models.BooleanField(default=False)  # served by `gpuyard-server up`
    token_digest = models.CharField(max_length=64, unique=True, null=True)
    retired_at = models.DateTimeField(null=True)
    backend = models.CharField(max_length=32, default=AGENT_BACKEND)  # in settings.BACKENDS
    # Set if another scheduler places the jobs on it. The nodes of one such scheduler share it.
    pool = models.CharField(max_length=64, blank=True)
    # What that scheduler says: `condition` (drained or down), `reason`, `holders` (OutsideJobs),
    # and whatever else its back end keeps.
    pool_state = models.JSONField(default=dict)

    sharing = models.CharField(
        max_length=8, choices=Sharing, default=Sharing.TEAM, db_default=Sharing.TEAM.value
    )
    variables = models.JSONField(default=dict)  # that admins have set for every job on it
    doctor_asked_at = models.DateTimeField(null=True)  # null once its agent has answered
    examined_at = models.DateTimeField(null=True)

    # Reported by its agent.
    agent_version = models.CharField(max_length=128, blank=True)
    epoch = models.BigIntegerField(default=0)  # counts its sessions; only the latest may write
    connected_at = models.DateTimeField(null=True)  # null between sessions
    last_seen_at = models.DateTimeField(null=True)
    boot_id = models.CharField(max_length=128, blank=True)
    address = models.CharField(max_length=128, blank=True)
    hostname = models.CharField(max_length=128, blank=True)
    agent_account = models.CharField(max_length=128, blank=True)
    agent_is_root = models.BooleanField(default=False)
    cpus = models.PositiveIntegerField(default=0)
    memory_mib = models.PositiveIntegerField(default=0)
    simulated = models.BooleanField(default=False)
    enforced = models.JSONField(default=list)
    driver = models.CharField(max_length=128, blank=True)
    problem = models.TextField(blank=True)
    disk_full = models.BooleanField(default=False)
    ephemeral_ports = models.JSONField(default=list)
    busy_ports = models.JSONField(default=list)
    features = models.JSONField(default=list)
    unknown_workers = models.PositiveIntegerField(default=0)

    class Meta:
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    @property
    def state(self) -> NodeState:
        return state_of(self.retired_at, self.connected_at, self.last_seen_at)

    @property
    def scheduler_name(self) -> str:
        """Of its pool's scheduler, for messages."""
        return self.backend.capitalize()

    @property
    def pool_condition(self) -> str:
        return str(self.pool_state.get("condition", ""))

    @property
    def shown_state(self) -> str:
        """Also `drained` or `down`, where its pool's scheduler says so."""
        return (self.state == NodeState.ONLINE and self.pool_condition) or self.state.value

    @property
    def shown_sharing(self) -> Sharing:
        """A pool's scheduler knows no teams, so it keeps none apart."""
        return (
            Sharing.ANYONE if self.pool and self.sharing == Sharing.TEAM else Sharing(self.sharing)
        )

    @property
    def is_out(self) -> bool:
        return super().is_out or self.disk_full or bool(self.pool_condition)

    @property
    def out_because(self) -> str:
        said = self.pool_state.get("reason") or "no reason given"
        by_pool = (
            self.pool_condition and f"{self.scheduler_name} has it {self.pool_condition}: {said}"
        )
        by_disk = "its agent's disk is full." * self.disk_full
        return self.fault or self.drain_reason or by_pool or by_disk

    @cached_property
    def outside_jobs(self) -> list[OutsideJob]:
        return [
            OutsideJob(self.scheduler_name, **holder | {"gpus": tuple(holder.get("gpus", ()))})
            for holder in self.pool_state.get("holders", ())
        ]

    @cached_property
    def outside_jobs_by_gpu(self) -> dict[int, OutsideJob]:
        """By the GPU's index."""
        return {index: job for job in self.outside_jobs for index in job.gpus}

    def outside_jobs_on(self, index: int) -> tuple[OutsideJob, ...]:
        """Several, if they hold shares of that GPU."""
        return tuple(job for job in self.outside_jobs if index in job.gpus)

    def address_among(self, nodes: Iterable["Node"]) -> str:
        """An agent on the portal's own machine may know only its loopback address."""
        is_unreachable = self._is_loopback and not all(node._is_loopback for node in nodes)
        return self.hostname if is_unreachable else self.address

    @property
    def _is_loopback(self) -> bool:
        return self.address.startswith("127.") or self.address == "::1"

    @property
    def switches_accounts(self) -> bool:
        return self.agent_is_root and not self.local

    @property
    def admins_only(self) -> bool:
        """Its jobs run as the portal's own account, so they can read all of the portal's data."""
        return self.local and not self.trusted

    @property
    def only_account(self) -> str:
        """The one Unix account whose jobs it runs, if it is so limited."""
        return "" if self.local or self.trusted or self.agent_is_root else self.agent_account

    @cached_property
    def cards(self) -> list["Gpu"]:
        return list(self.gpus.all())

    @cached_property
    def as_scheduled(self) -> dict[bool, model.Node]:
        """The node as the scheduler sees it, by whether it is online."""
        silent = model.Node(
            name=self.name,
            gpus=tuple(
                model.Gpu(
                    g.uuid, g.type, g.memory_mib, g.link_group, bool(g.parent_uuid), g.in_service
                )
                for g in self.cards
            ),
            cpus=self.cpus,
            memory_mib=self.memory_mib,
            rack=self.rack,
            online=False,
            needs_account=self.switches_accounts,
            only_account=self.only_account,
            features=frozenset(self.features),
            admins_only=self.admins_only,
            sharing=cast(gpu_shares.Sharing, str(self.sharing)),
        )
        if self.pool:
            silent = self._in_pool(silent)
        takes_jobs = not (self.is_out or self.unknown_workers or silent.is_shunned)
        return {False: silent, True: replace(silent, online=takes_jobs)}

    def _in_pool(self, node: model.Node) -> model.Node:
        outside = model.Outside(
            frozenset(gpu.uuid for gpu in self.cards if gpu.index in self.outside_jobs_by_gpu),
            sum(job.cpus for job in self.outside_jobs),
            sum(job.memory_mib for job in self.outside_jobs),
        )
        # A pool's scheduler cannot be told to avoid one GPU.
        is_shunned = super().is_out or any(gpu.is_out for gpu in self.cards)
        return replace(
            node,
            pool=self.pool,
            outside=outside if self.outside_jobs else None,
            is_shunned=is_shunned,
        )


def state_of(
    retired_at: datetime | None, connected_at: datetime | None, last_seen_at: datetime | None
) -> NodeState:
    if retired_at:
        return NodeState.RETIRED
    is_heard = connected_at and last_seen_at and timezone.now() - last_seen_at < SILENT_AFTER
    return NodeState.ONLINE if is_heard else NodeState.SILENT


class Gpu(Serviceable):
    """A whole GPU or a MIG instance."""

    uuid = models.CharField(max_length=128, unique=True)
    node = models.ForeignKey(Node, models.PROTECT, related_name="gpus")
    index = models.PositiveIntegerField()
    type = models.CharField(max_length=128)
    model = models.CharField(max_length=128)
    memory_mib = models.PositiveIntegerField(null=True)
    parent_uuid = models.CharField(max_length=128, blank=True)
    link_group = models.CharField(max_length=128, blank=True)
    missing_since = models.DateTimeField(null=True)
    # Why its agent wants no new job on it for now. Unlike a fault, it evicts none, and passes.
    not_ready = models.TextField(blank=True)
    not_ready_since = models.DateTimeField(null=True)
    # The keys of the workers that may be left on it, between spaces.
    quarantined_for = models.TextField(blank=True)
    removed = models.BooleanField(default=False)  # gone for good; the row stays for its claims
    outsiders = models.JSONField(default=list)  # each with `pid`, `account` and `name`
    outsiders_since = models.DateTimeField(null=True)
    allowed_pids = models.JSONField(default=list)  # outsiders that an admin has let be
    # What has been acted on, since the agent repeats it.
    xid_seen_at = models.FloatField(default=0)
    ecc_errors_seen = models.BigIntegerField(default=0)

    class Meta:
        ordering = ("node_id", "index", "id")

    def __str__(self) -> str:
        return f"GPU {self.index} of {self.node}"

    @property
    def in_service(self) -> bool:
        return not (
            self.missing_since
            or self.not_ready
            or self.quarantined_for
            or self.removed
            or self.is_out
            or self.outsiders
        )


class JoinToken(NodeOptions):
    digest = models.CharField(max_length=64, unique=True)
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True)
    expires_at = models.DateTimeField()


def desktop_programs() -> list[str]:
    desktops = ["Xorg", "Xwayland", "gnome-shell", "gnome-remote-desktop-daemon", "kwin_wayland"]
    desktops += ["X", "kwin_x11", "plasmashell", "sddm-greeter", "cinnamon", "xfwm4", "gdm"]
    return [*desktops, "nv-hostengine", "nvidia-cuda-mps-server"]


def home_only() -> list[str]:
    return ["~"]


class ClusterOptions(models.Model):
    """At most one row: what admins have chosen for the whole cluster."""

    time_zone = models.CharField(max_length=64, default="UTC")
    prices = models.JSONField(default=dict)  # of a GPU-hour, by type
    idle_after_s = models.PositiveIntegerField(null=True, default=1800)
    idle_below_percent = models.FloatField(default=2.0)
    reclaim_after_s = models.PositiveIntegerField(null=True)
    allowed_outsiders = models.JSONField(default=desktop_programs)  # programs and accounts
    keep_logs_days = models.PositiveIntegerField(null=True, default=180)
    max_interactive_jobs = models.PositiveIntegerField(null=True, default=4)  # for each user
    max_interactive_gpus = models.PositiveIntegerField(null=True, default=8)  # for each user
    max_interactive_s = models.PositiveIntegerField(null=True, default=12 * 3600)
    reclaim_interactive_after_s = models.PositiveIntegerField(null=True, default=1800)
    container_mounts = models.JSONField(default=home_only)

    def __str__(self) -> str:
        return "the cluster's options"

    @classmethod
    def current(cls) -> "ClusterOptions":
        return next(iter(_options()), None) or cls(pk=1)

    @classmethod
    def locked(cls) -> "ClusterOptions":
        return cls.objects.select_for_update(no_key=True).get_or_create(pk=1)[0]

    @property
    def zone(self) -> ZoneInfo:
        return ZoneInfo(self.time_zone)

    def price(self, gpu_type: str) -> float:
        return float(self.prices.get(gpu_type, 1))


_options = prepared(lambda: ClusterOptions.objects.all())
