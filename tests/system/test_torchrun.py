import re

import pytest

from tests.support.paths import BIN, ROOT
from tests.support.site import text


@pytest.mark.needs("torch")
def test_torchrun_with_no_flags_trains_one_model_over_two_agents(new_site):
    site = new_site.production()
    for name in ("n1", "n2"):
        site.join(name, "--simulate", "a100:2:80", "--memory-gib", 8)
    fields = {
        "command": f"{BIN}/torchrun {ROOT}/examples/train.py --steps 200",
        "gpus": 3,
        "nodes": 2,
    }
    job = site.client().job(site.rest("POST", "jobs/", "user", json=fields).json()["id"]).wait()
    output = text(job, worker=0) + text(job, worker=1)
    assert job.state == "succeeded", output
    assert {slot["node"] for slot in job.data["attempts"][0]["placement"]} == {"n1", "n2"}
    results = re.findall(r"rank (\d) of 3: loss (\S+), weights (\S+)", output)
    assert sorted(rank for rank, _, _ in results) == ["0", "1", "2"]
    assert len({weights for _, _, weights in results}) == 1, "the replicas hold the same model"
    assert all(float(loss) < 0.05 for _, loss, _ in results)
    assert "200/200" in output
