import httpx
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from gpuyard import ApiError, Client, PartlySubmittedError, batches
from portal.jobs import default_queue_limits, services
from portal.jobs.models import Job, State
from portal.people.models import Team

PLAIN = {"command": "true"}


@pytest.fixture(autouse=True)
def node(lab, monkeypatch):
    monkeypatch.setattr(default_queue_limits, "_rooms", {})
    return lab.agent()


@pytest.fixture
def client(lab, monkeypatch):
    """The real one, with pieces of three jobs. `client.sent` has its requests."""
    api = lab.api()

    def portal(_, request):
        made.sent.append(request)
        headers = {"Idempotency-Key": request.headers.get("Idempotency-Key", "")}
        kind = request.headers.get("Content-Type", "")
        path = request.url.raw_path.decode()
        answer = api.generic(request.method, path, request.read(), kind, headers=headers)
        return httpx.Response(answer.status_code, content=answer.content)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", portal)
    monkeypatch.setattr(batches, "MAX_JOBS", 3)
    with Client("http://localhost", "token") as made:
        made.sent = []
        yield made


def post(lab, jobs, key="", user=None):
    return lab.api(user).post(
        "/api/v1/jobs/batch/", {"jobs": jobs}, headers={"Idempotency-Key": key}
    )


def stored(pk):
    job = Job.objects.get(pk=pk)
    facts = {field.name: getattr(job, field.attname) for field in Job._meta.fields}
    for own in ("id", "submitted_at", "request_digest"):
        del facts[own]
    events = list(job.events.values_list("state", "text"))
    return facts, events, list(job.dependencies.values_list("on", "when")), job.tasks.count()


def test_each_job_is_stored_and_answered_as_if_it_had_come_alone(lab):
    first = lab.submit()
    jobs = [
        PLAIN | {"name": "plain", "gpus": 2},
        PLAIN | {"name": "held", "held": True},
        PLAIN | {"name": "later", "after": [{"job": first.pk}]},
        PLAIN | {"name": "sweep", "grid": {"LR": [1, 2]}},
        {"name": "slurm", "script": "#!/bin/bash\n#SBATCH --gres=gpu:2\ntrue"},
    ]
    alone = [lab.api().post("/api/v1/jobs/", job).json() for job in jobs]
    together = post(lab, jobs).json()["results"]
    assert [stored(job["id"]) for job in together] == [stored(job["id"]) for job in alone]
    assert [job["id"] for job in together] == sorted(job["id"] for job in together)
    own = {"id": 0, "submitted_at": 0}
    assert [job | own for job in together] == [job | own for job in alone]


def test_they_start_in_the_order_given(lab):
    ids = [job["id"] for job in post(lab, [PLAIN] * 6).json()["results"]]
    lab.tick()
    states = [Job.objects.get(pk=pk).state for pk in ids]
    assert states == [State.STARTING] * 4 + [State.QUEUED] * 2


def test_one_refusal_stores_nothing_and_each_is_named_by_its_place(lab, settings):
    settings.MAX_SWEEP_TASKS = 3
    sweep = PLAIN | {"array": {"indices": [0, 1]}}
    jobs = [PLAIN, PLAIN | {"gpus": 99}, None, "true", PLAIN | {"interactive": True}, sweep, sweep]
    answer = post(lab, jobs)
    assert answer.status_code == 400
    assert list(answer.json()) == [f"jobs[{place}]" for place in (1, 2, 3, 4, 6)]
    assert answer.json()["jobs[1]"] == lab.api().post("/api/v1/jobs/", PLAIN | {"gpus": 99}).json()
    assert not Job.objects.exists()


@pytest.mark.parametrize(
    "body", [[PLAIN], {}, {"jobs": []}, {"jobs": PLAIN}, {"jobs": [PLAIN] * 1001}]
)
def test_a_body_that_is_no_list_of_the_right_length_is_refused(lab, body):
    answer = lab.api().post("/api/v1/jobs/batch/", body)
    assert answer.json() == {"jobs": ["Give a list of 1 to 1,000 submissions."]}


def test_a_failure_while_storing_leaves_nothing(lab, monkeypatch):
    monkeypatch.setattr(services, "store_parts", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        post(lab, [PLAIN] * 5)
    assert not Job.objects.exists()


def test_a_repeat_gets_the_same_jobs_even_once_the_queue_is_full(lab):
    def ids(answer):
        return [job["id"] for job in answer.json()["results"]]

    first = ids(post(lab, [PLAIN] * 12, "key"))
    assert ids(post(lab, [PLAIN] * 12, "key")) == first
    Team.objects.update(max_queued_jobs=12)
    assert ids(post(lab, [PLAIN] * 12, "key")) == first
    assert post(lab, [PLAIN] * 11, "key").status_code == 409
    assert not set(ids(post(lab, [PLAIN] * 12, "key", lab.outsider))) & set(first)


@pytest.mark.parametrize("whose", ["default", "user", "team"])
def test_every_job_counts_against_a_queues_limit(lab, settings, whose):
    if whose == "default":
        settings.MAX_QUEUED_JOBS = 5
    elif whose == "user":
        lab.owner.max_queued_jobs = 5
        lab.owner.save()
    else:
        Team.objects.update(max_queued_jobs=5)
    assert post(lab, [PLAIN] * 2).status_code == 201
    assert "only 3 of these 4 would fit" in post(lab, [PLAIN] * 4).text
    assert post(lab, [PLAIN] * 3).status_code == 201
    assert Job.objects.count() == 5


def test_each_teams_limit_counts_only_its_own_jobs(lab):
    Team.objects.update(max_queued_jobs=2)
    vision, speech = PLAIN | {"team": "vision"}, PLAIN | {"team": "speech"}
    assert "Team vision" in post(lab, [speech] + [vision] * 3, user=lab.admin).text
    assert post(lab, [speech, vision] * 2, user=lab.admin).status_code == 201


def test_more_jobs_take_no_more_queries(lab):
    def queries(count):
        with CaptureQueriesContext(connection) as seen:
            assert post(lab, [PLAIN] * count).status_code == 201
        return len(seen)

    queries(1)
    assert queries(20) == queries(5)


def test_the_client_splits_a_long_list_and_keeps_its_order(client, monkeypatch):
    jobs = client.submit_many(
        ["true", *({"command": f"echo {n}", "gpus": 1} for n in range(6))], gpus=2
    )
    asked = [(job.data["spec"]["command"], job.data["spec"]["gpus"]) for job in jobs]
    assert asked == [("true", 2), *((f"echo {n}", 1) for n in range(6))]
    assert client.submit_many([]) == []
    monkeypatch.setattr(batches, "MAX_BYTES", 25_000)
    client.sent.clear()
    assert len(client.submit_many(["#" * 10_000] * 3, origin={})) == 3
    assert max(len(request.content) for request in client.sent) < 25_000


def test_a_mistake_late_in_a_long_list_submits_nothing(client):
    with pytest.raises(ApiError, match=r"^jobs\[7\]: gpu: Unknown field"):
        client.submit_many(["true"] * 7 + [PLAIN | {"gpu": 1}])
    assert not Job.objects.exists()


def test_a_long_list_that_was_stopped_halfway_can_be_finished(client):
    Team.objects.update(max_queued_jobs=4)
    with pytest.raises(PartlySubmittedError, match="The first 3 jobs were submitted") as stop:
        client.submit_many(["true"] * 8)
    Team.objects.update(max_queued_jobs=None)
    jobs = client.submit_many(["true"] * 8, idempotency_key=stop.value.idempotency_key)
    assert [job.id for job in jobs[:3]] == [job.id for job in stop.value.jobs]
    assert len(jobs) == Job.objects.count() == 8


def test_a_folder_is_uploaded_once_for_all(client, tmp_path):
    (tmp_path / "train.py").write_text("print(1)")
    jobs = client.submit_many(["true", "false"], snapshot=tmp_path)
    assert all(job.data["snapshot"] for job in jobs)
    posts = [request.url.path for request in client.sent if request.method == "POST"]
    assert posts == ["/api/v1/snapshots/", "/api/v1/jobs/batch/"]
