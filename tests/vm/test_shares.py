"""Two users' jobs on one card, under a root agent with systemd and cgroup v2."""

import pytest

from tests.support.site import text
from tests.support.waiting import wait_for
from tests.vm.guest import PATIENCE_S
from tests.vm.node import MINORS, STUB, TRY_GPUS, UUIDS, ending, opened_gpus

INTRODUCE = f"echo $GPUYARD_GPU_UUIDS $GPUYARD_GPU_MEMORY_MIB $GPUYARD_WORKER_KEY $$; {TRY_GPUS}"


@pytest.fixture
def node(node):
    """Its stub of the driver takes limits, and its GPUs are shared across teams."""
    node.guest.run(f"cd {STUB}; touch 1/limits 2/limits 3/limits 4/limits")
    node.restart_agent()
    wait_for(lambda: "shares_by_driver" in node.facts()["enforced"], PATIENCE_S)
    node.site.rest("PATCH", f"nodes/{node.name}/", json={"sharing": "anyone"}).raise_for_status()
    yield node
    node.guest.run(f"rm -f {STUB}/*/limits {STUB}/*/users")
    node.site.rest("PATCH", f"nodes/{node.name}/", json={"sharing": "team"})


def test_of_two_users_on_one_card_only_the_one_over_its_share_is_stopped(node):
    node.hold(gpus=len(UUIDS) - 1, memory_mib=64)
    alices = node.hold(INTRODUCE, gpus=0.25, memory_mib=64)
    bobs = node.hold(INTRODUCE, "echo unharmed", owner="bob", gpus=0.5, memory_mib=64)
    pids = {}
    for job in (alices, bobs):
        uuid, memory_mib, key, pids[job.id] = text(job).split()[:4]
        assert uuid == text(alices).split()[0]
        card, size = f"{STUB}/{UUIDS.index(uuid) + 1}", int(memory_mib) << 20
        cgroup = f"/sys/fs/cgroup/gpuyard.slice/gpuyard-{key}.scope/job"
        assert f"{cgroup} {size} {size}" in node.guest.output(f"cat {card}/limits")
        assert opened_gpus(text(job)) == {MINORS[UUIDS.index(uuid)]}
        assert job.efficiency()["share"]["kept_by"] == "driver"

    node.restart_agent()
    node.guest.run(f"printf '%s 30720 40\\n' {pids[bobs.id]} {pids[alices.id]} >{card}/users")
    assert ending(alices) == ("failed", "gpu_memory")
    assert "it used 30 GiB of GPU memory, and its share is 19.4 GiB" in alices.reason
    assert node.release(bobs) == "unharmed\n"
