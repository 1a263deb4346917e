"""The database itself refuses more than a whole GPU. These run on it as last migrated."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.models import Sum
from django.utils import timezone

from portal.jobs.claim_guard import REFUSAL
from portal.jobs.models import GpuClaim

LEVELS = ["READ COMMITTED", "REPEATABLE READ"] if connection.vendor == "postgresql" else [""]


@pytest.fixture
def claim(lab):
    """Makes claims beside one of 600 thousandths, which is on the first of two GPUs."""
    lab.agent(gpus=2)
    lab.submit(gpus=2)
    first, second = GpuClaim.objects.all()
    GpuClaim.objects.filter(pk=first.pk).update(share=600)
    GpuClaim.objects.filter(pk=second.pk).delete()

    def unsaved(share, elsewhere=False, **more):
        where = {"worker_id": first.worker_id, "gpu_id": (second if elsewhere else first).gpu_id}
        return GpuClaim(**where, share=share, started_at=timezone.now(), **more)

    return unsaved


def stored(row):
    row.save()
    return GpuClaim.objects.filter(pk=row.pk)


def held():
    return GpuClaim.objects.filter(ended_at=None).aggregate(all=Sum("share"))["all"]


WRITES = {
    "insert": lambda claim, share: claim(share).save(),
    "insert many": lambda claim, share: GpuClaim.objects.bulk_create([claim(share - 1), claim(1)]),
    "enlarge": lambda claim, share: stored(claim(1)).update(share=share),
    "reopen": lambda claim, share: stored(claim(share, ended_at=timezone.now())).update(
        ended_at=None
    ),
    "move": lambda claim, share: stored(claim(share, elsewhere=True)).update(gpu=claim(1).gpu_id),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_any_write_may_fill_a_gpu_and_none_may_overfill_it(claim, write):
    with pytest.raises(IntegrityError, match=REFUSAL), transaction.atomic():
        write(claim, 401)
    write(claim, 400)
    assert held() == 1000


def test_a_share_is_more_than_nothing_and_at_most_a_gpu(claim):
    for share in (-400, 0, 1001):
        with pytest.raises(IntegrityError), transaction.atomic():
            claim(share, ended_at=timezone.now()).save()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("level", LEVELS)
def test_transactions_that_each_see_room_cannot_overfill_a_gpu_together(claim, level):
    writers = 6
    together = Barrier(writers, timeout=100)

    def write(_):
        try:
            if not level:  # in SQLite, a transaction waits at its beginning
                together.wait()
            with transaction.atomic():
                if level:
                    connection.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
                    assert held() == 600
                    together.wait()
                claim(300).save()
                if level:  # so that the others write before this one commits
                    connection.cursor().execute("SELECT pg_sleep(0.2)")
        except DatabaseError:
            return False
        finally:
            connection.close()
        return True

    with ThreadPoolExecutor(writers) as pool:
        assert (sum(pool.map(write, range(writers))), held()) == (1, 900)
