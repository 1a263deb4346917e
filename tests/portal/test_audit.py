from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from portal.accounts.models import Team
from portal.audit.actors import acting_as
from portal.audit.models import Entry
from portal.audit.services import changing, record


def entries(**where):
    found = Entry.objects.filter(**where).order_by("id")
    return [(e.action, e.subject, e.before, e.after) for e in found]


def test_only_what_differs_is_stored(db):
    record("thing", "a", {"x": 1, "y": 2}, {"x": 1, "y": 2})
    record("thing", "a", {"x": 1, "y": 2}, {"x": 1, "y": None})
    assert entries() == [("changed", "a", {"y": 2}, {"y": None})]
    assert Entry.objects.get().actor == "gpuyard"


def test_any_value_is_kept_as_text_and_no_secret_is(db):
    noon = datetime(2026, 7, 1, 12, tzinfo=ZoneInfo("Europe/Paris"))
    values = {"at": noon, "team": Team(name="t"), "odd": ["\0", float("inf")], "password": "pw"}
    with acting_as("someone", "page"):
        record("thing", "a", {}, values)
    stored = {"at": "2026-07-01T10:00:00+00:00", "team": "t", "odd": ["\ufffd", "inf"]}
    assert entries(actor="someone") == [("created", "a", {}, {**stored, "password": "(hidden)"})]


def test_a_block_is_recorded_from_creation_to_deletion_unless_it_fails(db):
    team = Team(name="t")
    with changing("thing", team, "weight", "max_gpus"):
        team.save()
    team.weight = 2  # before the block, as a form does
    with changing("thing", team, "weight", "max_gpus"):
        team.save()
    with pytest.raises(ZeroDivisionError), changing("thing", team, "weight"):
        Team.objects.update(weight=Team.objects.update(weight=9) / 0)
    with changing("thing", team, "weight"):
        team.delete()
    assert entries() == [
        ("created", "t", {}, {"weight": 1}),
        ("changed", "t", {"weight": 1}, {"weight": 2}),
        ("deleted", "t", {"weight": 2}, {}),
    ]
