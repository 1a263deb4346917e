"""What the map, REST and /metrics say of shared GPUs."""

import re

import pytest

from portal.backends.slurm.models import Bridge
from portal.cluster.models import Gpu, Node
from tests.portal.api.test_metrics import scrape
from tests.portal.reports.test_counts import look


@pytest.fixture
def sharers(lab):
    """On the first of two GPUs. A whole job has the second."""
    lab.agent(gpus=2)
    found = [lab.submit(gpus=0.5, name="<b>"), lab.submit(lab.teammate, gpus=0.2)]
    lab.submit(lab.outsider)
    return found


def gpus(lab):
    return lab.api().get("/api/v1/nodes/n1/").json()["gpus"]


def shared_gpu(lab):
    (gpu,) = (gpu for gpu in gpus(lab) if gpu["shares"])
    return gpu


def words(html):
    return " ".join(re.sub("<[^>]*>", " ", html).split()).replace(" ,", ",")


def test_a_shared_gpu_lists_its_jobs_and_counts_as_one_held(lab, sharers):
    first, second = (job.pk for job in sharers)
    gpu = shared_gpu(lab)
    assert (gpu["state"], gpu["jobs"], gpu["free_share"]) == ("held", [first, second], 0.3)
    assert gpu["shares"][0] == {"job": first, "gpu_share": 0.5, "memory_mib": 39731}
    (kind,) = look(lab)["gpu_types"]
    counts = [kind[name] for name in ("total", "free", "held", "shared", "free_in_shared")]
    assert counts == [2, 0, 2, 1, 0.3]
    metrics = scrape(lab)
    assert (metrics["shared_gpus", "a100"], metrics["free_in_shared_gpus", "a100"]) == (1, 0.3)
    page = lab.browser().get("/").text
    assert re.findall(r'class="(\w*)"[^>]* data-sizes="flex:(\d+)"', page) == [
        ("mine", "500"),
        ("", "200"),
        ("left", "300"),
    ]
    assert f"owner (you) 0.5 #{first}, teammate 0.2 #{second}, 0.3 free" in words(page)
    assert f"#{first} <b>" not in page
    assert "0.5 (38.8 GiB) owner in vision" in words(lab.browser().get("/nodes/n1/").text)


@pytest.mark.parametrize(
    ("table", "change"),
    [(Node, {"sharing": "never"}), (Node, {"connected_at": None}), (Gpu, {"drain_reason": "Fan"})],
)
def test_a_part_that_no_new_job_could_get_is_not_free(lab, sharers, table, change):
    table.objects.update(**change)
    assert (shared_gpu(lab)["free_share"], look(lab)["gpu_types"][0]["free_in_shared"]) == (0, 0)
    assert "0.3 closed to new jobs" in lab.browser().get("/").text


@pytest.mark.parametrize(
    ("who", "share", "cause"), [("owner", 0.4, "too_small"), ("outsider", 0.1, "other_team")]
)
def test_a_sliver_is_counted_apart_from_whole_gpus(lab, sharers, who, share, cause):
    lab.submit(getattr(lab, who), gpus=share)
    seen = look(lab)
    assert {k: n for k, n in seen["stranded_in_slivers"].items() if n} == {cause: 0.3}
    assert (sum(seen["stranded_gpus"].values()), scrape(lab)["sliver_gpus", cause]) == (0, 0.3)
    page = words(lab.browser().get("/fragmentation/").text)
    assert "Of that, 0.3 lies in 1 sliver that no waiting job can use" in page
    assert f"n1 : 0.3 of GPU {shared_gpu(lab)['index']}" in page


def test_shares_that_slurm_gave_to_its_own_jobs_are_drawn_beside_ours(lab):
    lab.agent(gpus=2)
    ours = lab.submit(gpus=0.5)
    index = shared_gpu(lab)["index"]
    holders = [
        {"id": "7", "account": "ann", "gpus": [index], "share": 250},
        {"id": "8", "account": "bob", "gpus": [1 - index], "share": 250},
        {"id": "9", "account": "cy", "gpus": [1 - index], "share": 500},
    ]
    pool = Bridge.objects.create(name="login").pool
    Node.objects.update(pool=pool, backend="slurm", pool_state={"holders": holders})
    (kind,) = look(lab)["gpu_types"]
    assert (kind["held"], kind["shared"], kind["free_in_shared"]) == (2, 2, 0.5)
    page = words(lab.browser().get("/").text)
    assert f"owner (you) 0.5 #{ours.pk}, ann in Slurm 0.25, 0.25 free" in page
    assert "bob in Slurm 0.25, cy in Slurm 0.5, 0.25 free" in page
    node = lab.api().get("/api/v1/nodes/n1/").json()
    assert node["sharing"] == "anyone", "Slurm knows no teams"
    theirs = {gpu["index"]: [job["id"] for job in gpu["slurm_jobs"]] for gpu in node["gpus"]}
    assert theirs == {index: ["7"], 1 - index: ["8", "9"]}
    page = lab.browser(lab.admin).get("/nodes/n1/").text
    assert ('value="anyone" selected' in page, "within a team" in page.lower()) == (True, False)
