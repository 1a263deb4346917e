import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from portal.jobs.field_validation import SubmissionSerializer, validated
from portal.jobs.models import Job
from portal.people.models import Team
from portal.scheduling.bookings.services import NewBookingSerializer
from portal.scheduling.whatif.changes import WhatIfSerializer
from tests.support.pages import form_on

JOBS = "/api/v1/jobs/"


@pytest.fixture
def api(lab):
    lab.agent(gpus=8)
    return lab.api()


def test_a_submission_comes_back_with_its_defaults_and_can_be_sent_again(api):
    made = api.post(
        JOBS, {"command": "true", "gpus": [4, 2], "gpu_types": ["A100"], "resumable": True}
    )
    job = made.json()
    assert (made.status_code, job["state"], job["owner"], job["team"]) == (
        201,
        "queued",
        "owner",
        "vision",
    )
    assert (job["exit_code"], job["attempts"], job["estimated_start"]) == (None, [], None)
    assert (
        job["spec"].items()
        >= {"gpus": [4, 2], "gpu_types": ["a100"], "interruptible": True}.items()
    )
    assert api.post(JOBS, job["spec"]).json()["spec"] == job["spec"]
    assert api.post(f"{JOBS}{job['id']}/rerun/").json()["spec"] == job["spec"]


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({"gpus": 9}, "gpus", "Ask for 8 or fewer"),
        ({"gpu_types": ["h100"]}, "gpu_types", "This cluster has a100"),
        ({"gpu_types": ["a100", "a1000"]}, "gpu_types", "no GPU type 'a1000'"),
        ({"gpu": 2}, "gpu", "Did you mean gpus?"),
        ({"gpus": True}, "gpus", "whole number"),
        ({"gpus": []}, "gpus", "whole number"),
        ({"command": " \n"}, "command", "Give a command or a script"),
        ({"script": "true"}, "command", "not both"),
        ({"command": "é" * 60_000}, "command", "the limit is 102,400"),
        ({"command": "a\0b"}, "command", "Null characters"),
        ({"command": None, "script": "#!/bin/sh\n#SBATCH --gpsu=2\n"}, "script", "Line 2"),
        ({"env": {"A=B": "c"}}, "env", "not the name of a variable"),
        ({"env": {"A": 1}}, "env", "Not a valid string"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "env", "Leave it out"),
        ({"workdir": "relative"}, "workdir", "absolute path"),
        ({"name": "a\x1b[2J"}, "name", "control character (U+001B)"),
        ({"team": "speech"}, "team", "Yours: vision"),
        ({"time_limit_s": 0}, "time_limit_s", "greater than or equal to 1"),
        ({"min_gpu_memory_gib": "nan"}, "min_gpu_memory_gib", "valid number"),
    ],
)
def test_a_bad_request_is_refused_by_field_and_nothing_is_stored(api, fields, field, words):
    response = api.post(JOBS, {"command": "true", **fields})
    assert response.status_code == 400
    assert words in str(response.json()[field])
    assert not Job.objects.exists()


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff\xfe\x00",
        b"[" * 100_000,
        b'{"\\ud800": 1}',
        b'{"gpus": 1e999}',
    ],
    ids=range(8),
)
def test_a_malformed_body_is_a_400(api, raw):
    assert api.generic("POST", JOBS, raw, content_type="application/json").status_code == 400


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
FIELDS = {
    JOBS: (list(SubmissionSerializer().fields), {"command": "true"}),
    "/api/v1/teams/": (["name", "weight", "max_gpus", "guaranteed_gpus", "members"], {"name": "t"}),
    "/api/v1/users/": (
        ["username", "teams", "max_gpus", "unix_account", "is_admin"],
        {"username": "u"},
    ),
    "/api/v1/join-tokens/": (["rack", "trusted"], {}),
    "/api/v1/reservations/": (list(NewBookingSerializer().fields), {"team": None, "reason": "x"}),
    "/api/v1/what-if/": (list(WhatIfSerializer().fields), {}),
}


@pytest.mark.parametrize("path", FIELDS)
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_value_of_any_field_is_a_500(lab, api, path, data):
    names, base = FIELDS[path]
    fields = data.draw(st.dictionaries(st.sampled_from(names), ANY_JSON, min_size=1, max_size=2))
    raw = json.dumps(base | fields)
    assert lab.api(lab.admin).post(path, raw, content_type="application/json").status_code in (
        201,
        400,
    )


@pytest.mark.parametrize(
    ("path", "status"),
    [
        *((f"jobs/?{query}", 400) for query in ("state=done", "stat=queued", "owner=%00")),
        *((path, 404) for path in (f"jobs/{10**30}/", "jobs/x/", "nothing/", "jobs/?page=9")),
        ("teams/%00/", 400),
        ("usage.csv?since=soon", 400),
    ],
)
def test_a_bad_address_gets_a_json_answer(api, path, status):
    response = api.get(f"/api/v1/{path}")
    assert (response.status_code, response["Content-Type"]) == (status, "application/json")


def test_a_request_above_a_cap_is_refused_at_once(api):
    Team.objects.update(max_gpus=3)
    assert "at most 3 GPUs" in api.post(JOBS, {"command": "true", "gpus": 4}).json()["gpus"][0]


def test_a_dry_run_warns_and_stores_nothing(api):
    answer = api.post(f"{JOBS}?dry_run=true", {"command": "true", "gpus": [8, 16]})
    assert (answer.status_code, answer.json()["spec"]["gpus"]) == (200, [8, 16])
    assert "cannot run with 16 GPUs" in answer.json()["warnings"][0]
    assert api.post(f"{JOBS}?dryrun=true", {"command": "true"}).status_code == 400
    assert not Job.objects.exists()


def test_an_owner_without_a_unix_account_is_told_at_submission(lab):
    lab.agent("rooted", is_root=True)
    assert "Unix account" in lab.api().post(JOBS, {"command": "true"}).text
    lab.api(lab.admin).patch("/api/v1/users/owner/", {"unix_account": "someone"})
    assert lab.agents[0].wish(lab.submit()).launch.account == "someone"


def test_an_untrusted_agent_that_is_not_root_serves_only_its_own_user(lab):
    lab.agent(trusted=False, account="lab")
    assert lab.submit(lab.user("its-user", "vision", unix_account="lab")).state == "starting"
    assert (
        lab.api(lab.user("other", "vision", unix_account="x"))
        .post(JOBS, {"command": "id"})
        .status_code
        == 400
    )


def test_an_admins_longest_time_limit_is_the_default_and_the_bound(api, settings):
    settings.MAX_TIME_LIMIT_S = 3600
    assert api.post(JOBS, {"command": "true"}).json()["spec"]["time_limit_s"] == 3600
    assert {
        api.post(JOBS, {"command": "true", "time_limit_s": s}).status_code for s in (None, 3601)
    } == {400}


def test_a_repeated_key_returns_the_same_job_to_the_same_user_only(lab, api):
    def post(client, command):
        return client.post(JOBS, {"command": command}, headers={"Idempotency-Key": "k"})

    first = post(api, "true").json()["id"]
    assert post(lab.api(lab.teammate), "true").json()["id"] != first
    Team.objects.update(max_gpus=0)
    assert (post(api, "true").json()["id"], post(api, "false").status_code) == (first, 409)


def test_crlf_and_a_byte_order_mark_are_normalised_by_rest_and_by_the_form(lab, api):
    saved = "\ufeff#!/bin/sh\r\necho a\r\n"
    api.post(JOBS, {"script": saved})
    lab.browser().post(
        "/jobs/new/", {"command": saved, "env": "A=1\r\n# note\r\nexport B='x y'\r\n"}
    )
    api.post(JOBS, {"command": "echo a\r\necho b"})
    command, form, rest = (job.payload for job in Job.objects.all())
    assert form.script == rest.script == "#!/bin/sh\necho a\n"
    assert (form.env, command.command) == ({"A": "1", "B": "x y"}, "echo a\necho b")


def test_the_form_sent_twice_is_one_job_and_edited_is_another(lab, api):
    form = form_on(lab.browser().get("/jobs/new/"), "Submit")
    pages = [form.fill(command=text).send(follow=False).url for text in ("a", "a", "b")]
    assert pages[0] == pages[1] != pages[2]


def test_a_refused_form_keeps_what_was_typed_and_marks_the_field(lab, api):
    page = lab.browser().post(
        "/jobs/new/", {"command": "echo <keep>", "memory": "9T", "time_limit": "2h"}
    )
    assert page.status_code == 400
    assert "echo &lt;keep&gt;" in page.text
    assert "at most 512 GiB" in page.context["form"].errors["memory"][0]


def test_a_copy_made_through_the_form_is_the_same_submission(lab, api):
    env = {"A": " padded ", "B": "'quoted'", "C": "two\nlines", "D": "back\\slash=#"}
    fields = {
        "script": "echo $1",
        "args": ["a b", ""],
        "env": env,
        "gpus": [1, 2],
        "memory_mib": 1500,
    }
    fields |= {
        "time_limit_s": 90061,
        "gpu_types": ["a100"],
        "interruptible": True,
        "name": "n",
        "retries": 2,
    }
    original = api.post(JOBS, fields).json()
    form = lab.browser().get(f"/jobs/{original['id']}/copy/").context["form"]
    lab.browser().post("/jobs/new/", {field.name: field.value() for field in form if field.value()})
    assert Job.objects.count() == 2
    assert Job.objects.first().spec(private=True) == original["spec"]


@pytest.mark.parametrize("route", ["reservations/", "audit/", "usage.csv"])
def test_a_time_of_any_offset_is_taken_or_refused(lab, route):
    def status(since):
        return lab.api(lab.admin).get(f"/api/v1/{route}", {"since": since}).status_code

    assert status("0130-01-24T02:11:17+17:26") == 200
    assert status("0001-01-01T00:00:00+17:26") == 400


def test_submissions_from_one_shell_each_get_their_own_copy_of_it():
    given = {"origin": {"env": {"PATH": "/bin"}, "only_tools": True}}
    validated(given)["origin"]["env"].clear()
    assert validated(given) == given
