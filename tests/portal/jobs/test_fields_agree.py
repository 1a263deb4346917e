"""The command line, Python, REST, the form, templates and the reference have the same fields."""

import json
import shlex
from pathlib import Path
from types import NoneType
from typing import get_args, get_type_hints
from unittest.mock import ANY

import pytest
from click.testing import CliRunner
from django.urls import reverse

from gpuyard import Client, Fields
from gpuyard.cli import main
from gpuyard.fields import FLAGS
from portal.jobs.declaration import SeenBy
from portal.jobs.fields import FIELDS
from portal.jobs.models import Job
from tests.support import command_line
from tests.support.pages import filled_in, send
from tools import reference
from tools.reference import job_fields

# For each field: its flag, and the value that this gives. Some exclude each other.
SWEEP = {
    "name": ("--name tuning", "tuning"),
    "team": ("--team speech", "speech"),
    "share_with_team": ("--share-with-team", True),
    "grid": ("--grid LR=0.1,0.2,0.3", {"LR": ["0.1", "0.2", "0.3"]}),
    "array": ("--array 0,2 --max-parallel 1", {"indices": [0, 2], "max_parallel": 1}),
    "env": ("--env 'NOTE=a b'", {"NOTE": "a b"}),
    "secrets": ("--secret HF_TOKEN", ["HF_TOKEN"]),
    "workdir": ("--workdir /work", "/work"),
    "setup": ("--setup 'source env.sh'", "source env.sh"),
    "workload": ("--workload resnet", "resnet"),
    "sbatch": ("--sbatch=--ntasks=2", ["--ntasks=2"]),
    "notify": ("--notify failed", ["failed"]),
    "gpus": ("--gpus 2,4", [2, 4]),
    "nodes": ("--nodes 1", 1),
    "distributed": ("--distributed", True),
    "gpu_types": ("--gpu-type a100", ["a100"]),
    "min_gpu_memory_gib": ("--gpu-memory 1536M", 1.5),
    "cpus": ("--cpus 3", 3),
    "memory_mib": ("--memory 2G", 2048),
    "time_limit_s": ("--time 90m", 5400),
    "retries": ("--retries 2", 2),
    "priority": ("--priority -3", -3),
    "resumable": ("--resumable", True),
    "continuations": ("--continuations 3", 3),
    "interruptible": ("--interruptible", True),
    "signal": ("--signal USR1", "USR1"),
    "signal_lead_s": ("--signal-lead 2m", 120),
    "signal_target": ("--signal-target main", "main"),
    "only_nodes": ("--only-node n1", ["n1"]),
    "excluded_nodes": ("--exclude-node n2", ["n2"]),
    "exclusive": ("--exclusive", True),
    "after": (
        "--after EARLIER:failed --after EARLIER",
        [{"job": ANY, "when": "failed"}, {"job": ANY, "when": "succeeded"}],
    ),
    "after_mode": ("--after-mode any", "any"),
    "begin": ("--begin 2040-01-31T18:00+01:00", "2040-01-31T17:00:00+00:00"),
    "lease_s": ("--lease 5m", 300),
    "script": ("train.sh", "train $1\n"),
    "args": ("'a b'", ["a b"]),
}
SESSION = {
    "name": ("--name board", "board"),
    "shared_gpu_memory_gib": ("--shared-gpu-memory 1536M", 1.5),
    "image": ("--image ubuntu:24.04", "ubuntu:24.04"),
    "snapshot": ("--snapshot", ANY),
    "outputs": ("--output 'a.pt, b c.pt'", ["a.pt", "b c.pt"]),
    "interactive": ("--interactive", True),
    "web_tool": ("--web-tool board", "board"),
    "singleton": ("--singleton", True),
    "command": ("serve", "serve"),
}
HELD = {"held": ("--hold", True), "command": ("train", "train")}  # an ended job is not held


@pytest.fixture
def submit(lab, monkeypatch, tmp_path):
    """Runs `gpuyard submit` with an example's flags. The client talks to the lab's portal."""
    lab.owner.teams.add(lab.user("linguist", "speech").teams.get())
    lab.agent("n1", 8, "a100")
    lab.agent("n2", 8, "a100")
    api, earlier = lab.api(), lab.submit()
    api.post("/api/v1/secrets/", {"name": "HF_TOKEN", "value": "hf_0123456789"})

    command_line.connect(lab, monkeypatch)
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    Path("train.sh").write_text("train $1\n")

    def run(example):
        line = " ".join(flag for flag, _ in example.values()).replace("EARLIER", str(earlier.pk))
        result = CliRunner().invoke(main, ["submit", "--json", *shlex.split(line)])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    return run


def made_by(page):
    assert page.status_code == 302, page.context["form"].errors
    job = Job.objects.get(pk=page.url.split("/")[2])
    Client().job(job.pk).cancel()  # a user may have only so many interactive jobs
    return job.spec(private=True)


def test_every_field_has_a_type_in_python_a_flag_and_an_example_here():
    assert {*get_type_hints(Fields), "command"} == {*FIELDS}
    assert {*FLAGS, "command", "script", "args", "origin"} == {*FIELDS}
    assert {*SWEEP, *SESSION, *HELD, "origin"} == {*FIELDS}


def test_the_client_allows_null_and_offers_choices_where_the_portal_does():
    for name, annotation in get_type_hints(Fields).items():
        rest = FIELDS[name].rest_field()
        assert (NoneType in get_args(annotation)) == rest.allow_null, name
        if name in FLAGS:
            choices = getattr(getattr(rest, "child", rest), "choices", ())
            assert [*FLAGS[name].choices] == [*choices], name


def test_the_reference_lists_the_fields_as_they_are_declared():
    (page,) = (path for path in reference.PAGES if path.name == "job-fields.md")
    assert job_fields.generate() in page.read_text(), "Run `make docs`."


@pytest.mark.parametrize("example", [SWEEP, SESSION], ids=["sweep", "session"])
def test_every_way_in_makes_the_same_job(lab, submit, example):
    job, browser = submit(example), lab.browser()
    spec = job["spec"]
    for name, (_, value) in example.items():
        assert spec[name] == value, name
        assert spec[name] != FIELDS[name].default, name
    Client().job(job["id"]).cancel()

    assert Client().submit(**spec).cancel().data["spec"] == spec

    typed = filled_in(browser.get(f"/jobs/{job['id']}/copy/"))
    assert made_by(browser.post("/jobs/new/", typed)) == spec

    template = send(browser, f"/jobs/{job['id']}/save/", name="saved").url
    left_out = [n for n, field in FIELDS.items() if field.is_for_one_run] + ["share_with_team"]
    assert made_by(send(browser, template)) == spec | {n: FIELDS[n].default for n in left_out}


def test_every_way_in_can_hold_a_job(lab, submit):
    page = send(lab.browser(), "/jobs/new/", command="train", held="on")
    by_form = Client().job(int(page.url.split("/")[2])).data
    for job in (submit(HELD), Client().submit("train", held=True).data, by_form):
        assert (job["spec"]["held"], job["reason"]["code"]) == (True, "held")


def test_a_copy_keeps_conditions_that_the_form_cannot_spell(lab, submit):
    job = submit({"singleton": SESSION["singleton"]} | SWEEP)
    assert made_by(send(lab.browser(), f"/jobs/{job['id']}/copy/")) == job["spec"]


def test_a_template_keeps_a_signal_however_it_was_spelled(lab, submit):
    saved = {"name": "saved", "spec": {"command": "train", "signal": "sigusr1"}}
    template = lab.api().post("/api/v1/templates/", saved).json()
    assert (
        made_by(send(lab.browser(), reverse("template", args=[template["id"]])))["signal"] == "USR1"
    )


def test_each_field_is_seen_by_those_whom_its_declaration_names(lab, submit):
    job = submit(SWEEP)

    def declared(*readers):
        return {name for name, field in FIELDS.items() if field.seen_by in readers}

    def seen_by(user):
        spec = lab.api(user).get(f"/api/v1/jobs/{job['id']}/").json()["spec"]
        return {name for name, value in spec.items() if value == job["spec"][name]}

    assert seen_by(lab.teammate) == declared(SeenBy.MEMBERS)  # not in the job's team
    assert seen_by(lab.admin) == declared(SeenBy.MEMBERS, SeenBy.INSIDERS)
    assert seen_by(lab.owner) == {*FIELDS} - declared(SeenBy.NOBODY)
