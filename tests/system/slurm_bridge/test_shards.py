import pytest

from tests.support.site import gate
from tests.support.slurm import Node
from tests.support.waiting import wait_for
from tests.system.slurm_bridge.conftest import placement, started

pytestmark = pytest.mark.needs("slurm")
NODES = (Node("gpu1", "a100", gpus=1, shards=8), Node("gpu2", "v100", gpus=1))


def test_shares_run_as_shards_beside_slurms_own_jobs(tmp_path):
    with started(tmp_path, "--slurm", "--start-at-once", nodes=NODES) as yard:
        yard.slurm.sbatch(gate("go"), "--gres=shard:2")
        (direct,) = wait_for(lambda: yard.nodes()["gpu1"]["slurm"]["jobs"])
        assert (direct["gpus"], direct["gpu_share"]) == ([0], 0.25)
        assert "Slurm has no shards" in yard.post("true", gpus=0.5, gpu_types=["v100"]).text

        tell = "srun printenv SLURM_SHARDS_ON_NODE >>shards"
        first = yard.submit(f"{tell}; {gate('go')}", gpus=0.3, gpu_types=["a100"])
        second = yard.submit(script=f"#!/bin/bash\n#SBATCH --gres=shard:3\n{tell}; {gate('go')}")
        for number in (first, second):
            assert placement(yard.until(number, "running")) == {"gpu1": ["slurm-gpu1-0"]}
        assert yard.nodes()["gpu1"]["gpus"][0]["jobs"] == [first, second]

        third = yard.submit(tell, gpus=0.1)
        yard.until(third, "starting", says="Pending in Slurm")
        wait_for(lambda: len(yard.lines("shards")) == 2)
        (yard.work / "go").touch()
        for number in (first, second, third):
            yard.until(number, "succeeded")
        assert yard.lines("shards") == ["3", "3", "1"]
