"""Fill an empty PostgreSQL with people, nodes, a year's finished jobs, and a queue."""

import random
from datetime import timedelta

from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.db import connection, transaction
from django.db.models import Model
from django.utils import timezone

from benchmarks.scale import world
from portal.cluster import services as inventory
from portal.cluster.models import Gpu, Node
from portal.jobs import submission
from portal.jobs.models import Attempt, GpuClaim, Job, JobEvent, State, Worker
from portal.monitoring.accounting import day_sums
from portal.monitoring.accounting.models import DaySum, TeamDaySum
from portal.monitoring.speeds.models import AttemptSpeed, EndedJob
from portal.monitoring.telemetry.models import Reading
from portal.people import services as accounts
from portal.people import tokens
from portal.people.models import User
from scheduler.history import KEPT_OF_A_USER, MOST_KEPT
from scheduler.learned_speeds import RUNS_KEPT

RUNNING_A_NODE = 1
YEAR = timedelta(days=365)


def fill(nodes: int, years: int = 1, all_busy: bool = False) -> world.Keys:
    users = [_user(number) for number in range(nodes // world.NODES_A_USER)]
    keys = world.Keys(nodes=list(map(_node, range(nodes))), people=list(map(_person, users)))
    chance = random.Random(1)
    kinds = [
        submission.check(user, world.submission(chance)).job
        for _ in range(world.WORKLOADS_A_USER)
        for user in users
    ]
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET LOCAL session_replication_role = replica")  # checks no foreign key
        _finished(
            Job.objects.bulk_create(kinds), years * nodes * world.FINISHED_A_NODE, years * YEAR
        )
    _learned_lengths(kinds, chance)
    waiting = nodes * (world.QUEUED_A_NODE + RUNNING_A_NODE)
    checked = (
        submission.check(chance.choice(users), world.submission(chance)) for _ in range(waiting)
    )
    Job.objects.bulk_create((each.job for each in checked), 1000)
    if all_busy:
        _hold_every_gpu()
    _vacuum()
    day_sums.catch_up(timezone.now())  # as a year of running would have
    _vacuum(f"{DaySum._meta.db_table}, {TeamDaySum._meta.db_table}")
    return keys


def _learned_lengths(kinds: list[Job], chance: random.Random) -> None:
    """The scheduler's history, as full as so many finished jobs would leave it."""
    kept = min(MOST_KEPT, KEPT_OF_A_USER * len({job.owner_id for job in kinds}))
    rows = (
        EndedJob(
            number=number,
            stamp=number,
            user_id=job.owner_id,
            workload=job.workload,
            gpus=job.resources.gpu_counts[0],
            seconds=chance.expovariate(1 / world.MEAN_RUN_S),
            cut_short=False,
            gpu_type=chance.choice(job.resources.gpu_types or world.TYPES),
        )
        for number, job in enumerate(chance.choices(kinds, k=kept), 1)
    )
    EndedJob.objects.bulk_create(rows, 1000)


def _vacuum(tables: str = "") -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"VACUUM ANALYZE {tables}")


def _hold_every_gpu() -> None:
    """For a run without agents: the latest jobs have not ended after all."""
    latest = GpuClaim.objects.order_by("-pk")[: Gpu.objects.count()]
    jobs = Job.objects.filter(attempts__workers__claims__in=latest)
    with transaction.atomic():
        Job.objects.filter(pk__in=jobs).update(state=State.RUNNING, ended_at=None)
        GpuClaim.objects.filter(pk__in=latest).update(ended_at=None, closed_at=None)


def _user(number: int) -> User:
    team = accounts.team_named(f"team{number // world.USERS_A_TEAM}")
    return accounts.save_user(User(username=f"user{number}", is_admin=not number), [team])


def _person(user: User) -> world.Person:
    session = SessionStore()
    session[auth.SESSION_KEY] = str(user.pk)
    session[auth.BACKEND_SESSION_KEY] = settings.AUTHENTICATION_BACKENDS[0]
    session[auth.HASH_SESSION_KEY] = user.get_session_auth_hash()
    session.create()
    token = tokens.issue(user, "benchmark")[1]
    return world.Person(name=user.username, token=token, session=session.session_key or "")


def _node(number: int) -> str:
    name = world.node_name(number)
    token = inventory.enrol(name, f"r{number // world.NODES_A_RACK}", trusted=True)
    inventory.record_inventory(Node.objects.get(name=name), "boot", world.inventory(number))
    return token


def _finished(kinds: list[Job], count: int, span: timedelta) -> None:
    """Copies of these, each with all that a day on two GPUs leaves behind."""
    first, pks = kinds[-1].pk + 1, [job.pk for job in kinds]
    began, step_s = timezone.now() - span - timedelta(days=1), span.total_seconds() / count
    start = f"('{began.isoformat()}'::timestamptz + (n - {first}) * interval '{step_s} s')"
    end, gpus = f"({start} + interval '1 day')", Gpu.objects.order_by("pk")
    ended = {"id": "n", "started_at": start, "ended_at": end, "exit_code": "0"}
    card = f"{gpus[0].pk} + n * 2 % {gpus.count()}"
    each = f"generate_series({first}, {first + count - 1}) n"
    kind = f"{each} JOIN jobs_job j ON j.id = {pks[0]} + n % {len(pks)}"
    on_gpu = f"{kind} JOIN inventory_gpu g ON g.id = {card}"
    twice = f"{each}, generate_series(0, 1) k"
    copied = {field.column or "": f"j.{field.column}" for field in Job._meta.fields}
    said = {"state": "'succeeded'", "reason_code": "'succeeded'", "reason_text": "'Succeeded.'"}
    _insert(Job, kind, **copied | ended | said | {"submitted_at": start})
    attempt = {"job_id": "n", "number": "1", "master_port": "20000", "outcome": "'succeeded'"}
    is_pruned = f"{end} < now() - interval '180 days'"
    _insert(Attempt, each, **ended, **attempt, placed_at=start, is_pruned=is_pruned)
    slot = {"attempt_id": "n", "node_id": "g.node_id", "rank": "0", "cpus": "8", "memory_mib": "9"}
    _insert(Worker, on_gpu, **ended, **slot, key="md5(n::text)", released_at=end, cause="'exit'")
    claim = {"id": "2 * n + k", "worker_id": "n", "gpu_id": f"{card} + k", "closed_at": end}
    _insert(GpuClaim, twice, **claim, started_at=start, ended_at=end)
    used = {"sampled_s": "86400", "used_s": "60000", "energy_j": "2e7"}
    _insert(Reading, twice, **used, claim_id="2 * n + k", day=f"{start}::date")
    is_recent = f"n > {first + count - RUNS_KEPT * len(pks)}"
    speed = {"attempt_id": "n", "gpu_type": "g.type", "gpus": "2", "tier": "0", "rank": "0"}
    speed |= {"source": "'output'", "done": "9000", "total": "9000", "rate": "5 + random()"}
    workload = f"CASE WHEN {is_recent} THEN j.workload ELSE '' END"
    _insert(AttemptSpeed, on_gpu, **speed, workload=workload, node_id="g.node_id", seen_at=end)
    _insert(JobEvent, f"{each}, generate_series(0, 3)", job_id="n", at=start, text="'It moved.'")
    Job.objects.filter(pk__in=pks).delete()


def _insert(table: type[Model], rows: str, **columns: str) -> None:
    """Columns that are not given get their defaults."""
    name = table._meta.db_table
    rest = [f for f in table._meta.fields if f.column not in columns and not f.primary_key]
    names = ", ".join(f'"{column}"' for column in [*columns, *(field.column for field in rest)])
    values = ", ".join([*columns.values(), *["{}"] * len(rest)])
    sql = f"INSERT INTO {name} ({names}) SELECT {values} FROM {rows}".replace("%", "%%")
    defaults = [field.get_db_prep_save(field.get_default(), connection) for field in rest]
    with connection.cursor() as cursor:
        cursor.execute(sql.replace("{}", "%s"), defaults)
        if "id" in columns:
            cursor.execute(f"SELECT setval('{name}_id_seq', (SELECT max(id) FROM {name}))")
