"""A tick whose connection PostgreSQL really ends. On SQLite the lock is a file, never lost."""

import socket

import psycopg
import pytest
from django.db import Error, connection

from portal.jobs import services as jobs
from portal.jobs import sweeps
from portal.jobs.models import Attempt, Job
from portal.scheduling import lock, schedule, settle
from portal.scheduling.tick import tick

__test__ = connection.vendor == "postgresql"
pytestmark = pytest.mark.django_db(transaction=True)


def end_connection():
    given = connection.settings_dict
    where = {"host": given["HOST"], "port": given["PORT"], "user": given["USER"]}
    with psycopg.connect(dbname=given["NAME"], **where) as other:
        pid = connection.connection.info.backend_pid
        assert other.execute("SELECT pg_terminate_backend(%s, 5000)", [pid]).fetchone()[0]


@pytest.mark.parametrize(
    ("module", "step"), [(settle, "workers_of"), (sweeps, "advance"), (schedule, "_store_starts")]
)
def test_a_tick_that_loses_its_connection_starts_nothing_and_the_next_one_does(
    lab, monkeypatch, module, step
):
    def cut_off(*args):
        patch.undo()
        end_connection()
        return getattr(module, step)(*args)

    agent = lab.agent()
    agent.start(lab.submit())
    Job.objects.update(reason_code="node_silent")  # so that there is something to settle
    jobs.submit(lab.owner, {"command": "true", "array": {"indices": [0]}})
    jobs.submit(lab.owner, {"command": "true"})
    with monkeypatch.context() as patch:
        patch.setattr(module, step, cut_off)
        with pytest.raises(Error):
            tick()
    assert Attempt.objects.count() == 1
    assert not Job.objects.filter(reason_code="parked").exists()
    tick()
    assert Attempt.objects.count() == 3


def test_the_holder_gets_no_other_connection_whatever_errors_it_swallows(lab):
    with lock.tick_lock() as held:
        assert held
        end_connection()
        for _ in range(2):
            with pytest.raises(Error):
                Job.objects.count()
            connection.close()
    with lock.tick_lock() as held:
        assert held


def test_both_ends_give_up_a_silent_connection_and_so_its_locks_within_half_a_minute(lab):
    """Each is asked for what its kernel has, which by default waits for two hours."""
    with lock.tick_lock(), connection.cursor() as cursor:
        names = "keepalives_idle", "keepalives_interval", "keepalives_count", "user_timeout"
        theirs = [int(cursor.execute(f"SHOW tcp_{name}").fetchone()[0]) for name in names]
        with socket.fromfd(connection.connection.fileno(), socket.AF_INET, 0) as end:
            options = "TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_USER_TIMEOUT"
            ours = [end.getsockopt(socket.IPPROTO_TCP, getattr(socket, name)) for name in options]
    for idle_s, interval_s, count, unacknowledged_ms in (theirs, ours):
        assert (idle_s + count * interval_s, unacknowledged_ms) == (30, 30_000)
