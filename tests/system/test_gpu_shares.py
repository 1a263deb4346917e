"""Two jobs on one card, from the submission to the reason, through a stub of NVIDIA's library."""

import pytest

from tests.support.nvml import StubDriver
from tests.support.site import gate, text
from tests.support.waiting import wait_for


@pytest.mark.needs("compiler")
def test_a_jobs_step_and_shell_count_and_the_watchdog_needs_no_portal(new_site):
    site, driver = new_site.production(), StubDriver(new_site.folder / "driver")
    driver.card("GPU-A", utilization=70)
    site.join("n1", **driver.env)
    client, go = site.client(), site.folder / "go"
    step = f"{driver.use(1, 10_240, 5)}; {gate(go)}; {driver.use(1, 15_360, 5)}; sleep 600"
    greedy = client.submit(script=f"#!/bin/bash\n#SBATCH -n1\nsrun bash -c '{step}'", gpus=0.25)
    done = gate(site.folder / "done")
    neighbour = client.submit(
        f"echo $GPUYARD_GPU_MEMORY_MIB; {driver.use(1, 30_000, 60)}; {done}", gpus=0.5
    )
    wait_for(lambda: greedy.refresh().state == neighbour.refresh().state == "running")
    stays = f"setsid bash -c '{driver.use(1, 5120, 5)}; exec sleep 600' </dev/null &>/dev/null &"
    stays += f" until grep -q ' 5120 ' {driver.folder}/1/users; do sleep 0.05; done"
    assert site.cli("shell", greedy.id, "--", "bash", "-c", stays).returncode == 0

    site.kill("server")
    go.touch()
    wait_for(lambda: len(site.supervisors()) == 1)
    site.production()
    assert (greedy.wait().state, greedy.data["reason"]["code"]) == ("failed", "gpu_memory")
    assert "it used 20 GiB of GPU memory, and its share is 19.4 GiB" in greedy.reason
    assert "19.4 GiB of GPU memory, kept by the watchdog" in site.cli("status", greedy.id).stdout
    (site.folder / "done").touch()
    assert (neighbour.wait().state, text(neighbour)) == ("succeeded", "39731\n")
    assert site.rest("GET", "nodes/n1/").json()["enforced"][-1] == "shares_by_watchdog"
