"""Asking for a share of one GPU: by its size, by its memory, or in Slurm's words."""

import json

import pytest
from click.testing import CliRunner
from rest_framework.serializers import ValidationError

from agents.protocol.messages import FEATURES, GPU_SHARES
from gpuyard import units
from gpuyard.cli import main
from portal.cluster.models import ClusterOptions, Node
from portal.jobs import copies, edits, field_validation, submission
from portal.jobs.fields import Resources
from portal.jobs.models import Job
from portal.jobs.sbatch.models import Kind, SlurmName
from portal.web.templatetags.gpuyard import asks_for
from tests.support import command_line
from tests.support.pages import send

MEMORY = "shared_gpu_memory_gib"


def checked(lab, **fields):
    return submission.check(lab.owner, fields if "script" in fields else {"command": "x"} | fields)


def refusal(lab, **fields):
    with pytest.raises(ValidationError) as raised:
        checked(lab, **fields)
    return json.dumps(raised.value.detail)


def script(flags):
    return f"#!/bin/sh\n#SBATCH {flags}\ntrue\n"


def test_every_thousandth_is_exact_and_comes_back_as_given():
    for share in range(1, 1000):
        typed = f"0.{share:03}".rstrip("0")
        asked = Resources(**field_validation.validated({"gpus": units.parse_counts(typed)}))
        assert (asked.request("").share, json.dumps(asked.gpus)) == (share, typed)


@pytest.mark.parametrize(
    ("given", "stored"),
    [(1.0, "1"), (2.0, "2"), (0.0, "0"), ([2.0, 4], "[2, 4]"), (0.1 + 0.2, "0.3")],
)
def test_a_programs_floats_mean_what_they_look_like(given, stored):
    assert json.dumps(field_validation.validated({"gpus": given})["gpus"]) == stored


@pytest.mark.parametrize("typed", ["0,5", "0,25", "1/4", "nan", "-0.5", "0.5, 1", "25%", "."])
def test_what_might_be_a_share_is_not_taken_for_a_choice_of_counts(typed):
    with pytest.raises(ValueError, match=r"0\.25"):
        units.parse_counts(typed)


def test_a_share_that_cannot_be_is_refused_with_its_cause(lab):
    lab.agent()
    for fields, said in [
        ({"gpus": 1.5}, "Ask for 1 or 2"),
        ({"gpus": 0.0001}, "in thousandths"),
        ({"gpus": 0.3333}, "in thousandths"),
        *(
            ({"gpus": bad}, "such as 0.25")
            for bad in (float("nan"), float("inf"), -0.5, "0.5", True)
        ),
        ({"gpus": [0.5, 1]}, "Give a share alone"),
        ({"gpus": 0.5, "nodes": 2}, "one GPU on one node"),
        ({"gpus": 0.5, "exclusive": True}, "Nobody could use the rest"),
        ({"gpus": 0.5, MEMORY: 10}, "not for both"),
        *(({"gpus": count, MEMORY: 10}, "part of one GPU") for count in (0, 2, [1, 2])),
        ({MEMORY: 0}, "at least 1 MiB"),
        ({MEMORY: float("nan")}, "valid number"),
        ({MEMORY: 80}, "The largest is of the a100, with 77.6 GiB"),
        ({"gpus": 0.5, "gpu_types": ["a10"]}, "no GPU type 'a10'"),
    ]:
        assert said in refusal(lab, **fields), fields


def test_a_share_that_no_node_would_give_is_refused(lab):
    lab.agent("old", features=tuple(name for name in FEATURES if name != GPU_SHARES))
    assert "the agent is too old" in refusal(lab, gpus=0.5)
    lab.agent("new", kind="v100")
    assert checked(lab, gpus=0.5).warnings == []
    assert "too old" in refusal(lab, gpus=0.5, gpu_types=["a100"])
    Node.objects.update(sharing="never")
    assert "an admin has turned sharing off. Ask for a whole" in refusal(lab, **{MEMORY: 1})


@pytest.mark.parametrize(
    ("flag", "fields", "page", "table"),
    [
        ("--gpus=.29", {"gpus": 0.29, MEMORY: None}, "0.29 GPU", " 0.29 "),
        ("--shared-gpu-memory=10G", {"gpus": 1, MEMORY: 10}, "10 GiB of a GPU", " 10 GiB of one "),
    ],
)
def test_a_share_survives_every_way_in_and_reads_right(lab, monkeypatch, flag, fields, page, table):
    lab.agent()
    command_line.connect(lab, monkeypatch)
    first = int(CliRunner().invoke(main, ["submit", flag, "true"]).stdout)
    browser = lab.browser()
    send(browser, f"/jobs/{first}/copy/")
    send(browser, send(browser, f"/jobs/{first}/save/", name="saved").url)
    CliRunner().invoke(main, ["rerun", str(first)])
    made = [{name: job.spec(private=False)[name] for name in fields} for job in Job.objects.all()]
    assert made == [fields] * 4
    assert page in browser.get(f"/jobs/{first}/").text
    assert table in CliRunner().invoke(main, ["jobs"]).stdout


def test_a_choice_of_counts_does_not_read_as_a_fraction():
    assert asks_for(Resources(gpus=[1, 2])) == "1 or 2 GPUs"


def test_an_edit_replaces_one_kind_of_share_by_another_and_keeps_its_place_if_smaller(lab):
    lab.agent()
    job = lab.submit(held=True, **{MEMORY: 20})  # 0.258 of this card
    for changes, shown, keeps_place in [
        ({"gpus": 0.25}, "0.25 GPU", True),
        ({"gpus": 0.26}, "0.26 GPU", False),
        ({MEMORY: 10}, "10 GiB of a GPU", True),
        ({"gpus": 1}, "1 GPU", False),
        ({"gpus": 0}, "CPU only", True),
    ]:
        edit = edits.check_changes(job, changes)
        assert (asks_for(edit.new.resources), edit.keeps_place) == (shown, keeps_place)
    assert edits.check_changes(lab.submit(held=True, gpus=2), {MEMORY: 10}).keeps_place


def test_a_run_of_a_template_that_asks_for_a_whole_gpu_does_not_share(lab):
    lab.agent()
    api = lab.api()
    saved = api.post("/api/v1/templates/", {"name": "t", "spec": {"command": "x", MEMORY: 10}})
    run = api.post(f"/api/v1/templates/{saved.json()['id']}/submit/", {"changes": {"gpus": 1}})
    assert run.json()["spec"][MEMORY] is None


def test_the_limit_on_interactive_gpus_counts_a_share_as_its_size(lab):
    lab.agent()
    limits = {"max_interactive_gpus": 1, "max_interactive_jobs": None}
    ClusterOptions.objects.update_or_create(pk=1, defaults=limits)
    lab.submit(interactive=True, gpus=0.7)
    lab.submit(web_tool="tensorboard", **{MEMORY: 20})
    assert checked(lab, interactive=True, gpus=0.042).job.resources.share == 42
    assert "may have 1 GPU in all" in refusal(lab, interactive=True, gpus=0.043)


def test_shards_are_eighths_and_mps_is_percent(lab, settings):
    lab.agent()
    for gres, shown in {
        "shard": "0.125 GPU",
        "shard:2": "0.25 GPU",
        "shard:A100:4": "0.5 \N{MULTIPLICATION SIGN} a100",
        "shard:8": "1 GPU",
        "shard:0": "CPU only",
        "mps:29": "0.29 GPU",
    }.items():
        found = checked(lab, script=script(f"--gres={gres}"))
        assert asks_for(found.job.resources) == shown
        assert f"so this is {found.job.resources.gpus} GPU" in found.warnings[0]
    settings.SHARDS_PER_GPU = 3
    job = lab.submit(command=None, script=script("--gres=shard:1"))
    assert (job.resources.gpus, job.payload.batch.variables["SHARDS_ON_NODE"]) == (0.333, "1")
    assert "gpus" not in copies.as_given(job)


def test_shards_that_slurm_would_refuse_or_never_run_are_refused(lab):
    lab.agent()
    lab.agent("n2")
    for flags, said in {
        "--gres=shard:9": "one GPU, which has shard:8",
        "--gres=mps:101": "one GPU, which has mps:100",
        "--gres=shard:1,gpu:1": "no other GPUs",
        "--gres=shard:1,mps:1": "no other GPUs",
        "--gres=shard:1 --gpus=1": "no other GPUs",
        "--gres=shard:1.5": "Write a count",
        "--gres=shard:1 --nodes=2": "one GPU on one node",
        "--gres=shard:1 --exclusive": "Nobody could use the rest",
    }.items():
        found = refusal(lab, script=script(flags))
        assert (said in found, "Line 2" in found) == (True, True), found


def test_a_field_overrides_a_scripts_gpus_and_an_admin_may_have_shards_ignored(lab):
    lab.agent()
    for flags, fields, shown in [
        ("--gres=gpu:4", {"gpus": 0.5}, "0.5 GPU"),
        ("--gres=gpu:4", {MEMORY: 10}, "10 GiB of a GPU"),
        ("--time=5", {MEMORY: 10}, "10 GiB of a GPU"),
        ("--gres=shard:1", {"gpus": 2}, "2 GPUs"),
    ]:
        assert asks_for(checked(lab, script=script(flags), **fields).job.resources) == shown
    SlurmName.objects.create(kind=Kind.RESOURCE, name="mps")
    assert checked(lab, script=script("--gres=gpu:1,mps:50")).job.resources.gpus == 1
