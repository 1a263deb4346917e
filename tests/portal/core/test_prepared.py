"""A prepared query does what the plain one does."""

from datetime import timedelta

import pytest
from django.db import IntegrityError
from django.utils import timezone

from portal.core.prepared import FEW_ROWS, insert_all, insert_pair, prepared, update
from portal.jobs import services
from portal.jobs.models import Job, JobEvent


def wanted(names, owner, since):
    jobs = Job.objects.filter(given_name__in=names, owner=owner, submitted_at__gt=since)
    return jobs.exclude(given_name__contains="%s").select_related("team")


def test_a_prepared_query_answers_as_the_plain_one_does(lab):
    lab.agent()
    names = ["a", "b", "100%", "it's", "%s"]
    for name in names:
        for user in (lab.owner, lab.outsider):
            lab.submit(user, name=name)
    once, hour = prepared(wanted), timedelta(hours=1)
    for asked in (names, names[2:], ["b"], [], ['{"a"}', "NULL", "a,b"], names * 3):
        for user in (lab.owner, lab.outsider):
            for since in (timezone.now() - hour, timezone.now() + hour):
                assert once(asked, user.pk, since) == list(wanted(asked, user.pk, since))
    assert len(once(names, lab.owner.pk, timezone.now() - hour)) == 4


def test_a_prepared_update_touches_the_rows_that_the_plain_one_would(lab):
    lab.agent()
    first, second = lab.submit(name="a"), lab.submit(name="a")
    assert update(Job, {"id": first.pk}, exit_code=3, reason_text="100%s") == 1
    assert update(Job, {"given_name": "a", "exit_code": None}, stored_payload={"x": None}) == 1
    assert update(Job, {"given_name": "b"}, exit_code=None) == 0
    assert Job.objects.get(exit_code=3, reason_text="100%s") == first
    assert Job.objects.get(stored_payload={"x": None}) == second


@pytest.mark.django_db(transaction=True)
def test_a_job_and_its_first_event_are_stored_together_or_not_at_all(lab):
    lab.agent()
    job = services.submit(lab.owner, {"command": "true"})
    assert [event.text for event in job.events.all()] == [f"Submitted by {lab.owner}."]
    job.pk = None
    with pytest.raises(IntegrityError):
        insert_pair(job, JobEvent(at=None), "job")
    assert (Job.objects.count(), JobEvent.objects.count()) == (1, 1)


@pytest.mark.parametrize("count", [1, FEW_ROWS + 3])
def test_rows_that_are_inserted_together_each_get_their_own_id(lab, count):
    lab.agent()
    job = lab.submit()
    rows = [JobEvent(job=job, at=timezone.now(), text=f"'{n}%s") for n in range(count)]
    insert_all(JobEvent, rows)
    assert [JobEvent.objects.get(pk=row.pk).text for row in rows] == [row.text for row in rows]


def test_prepared_tuples_are_converted_as_plain_ones_are(lab):
    lab.agent()
    lab.submit(name="a")
    for columns in (("pk", "given_name"), ("submitted_at", "stored_resources", "is_sweep")):
        plain = Job.objects.values_list(*columns)
        assert repr(prepared(plain.all)()) == repr(list(plain))
