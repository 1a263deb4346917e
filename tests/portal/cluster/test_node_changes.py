"""An admin's action on a node changes what it names, and nothing else."""

import pytest

from portal.cluster import services as inventory
from portal.cluster.models import Gpu, Node
from portal.web.cluster.nodes import OptionsForm

XID = "The driver reported XID 79."


@pytest.mark.parametrize("is_rest", [True, False])
@pytest.mark.parametrize("table", [Gpu, Node])
def test_resume_lifts_the_drain_and_leaves_the_fault(lab, table, is_rest):
    lab.agent(gpus=1)
    device, client = table.objects.get(), (lab.api if is_rest else lab.browser)(lab.admin)
    path = "/api/v1" * is_rest + "/nodes/n1/" + (f"gpus/{device.uuid}/" if table is Gpu else "")
    inventory.drain(device, {"reason": "new fans"})
    inventory.mark_faulty(device, XID)
    for _ in range(2):
        client.post(f"{path}resume/")
    job, device = lab.submit(), table.objects.get()
    assert (device.drain_reason, device.fault, job.state) == ("", XID, "queued")
    client.post(f"{path}clear-fault/")
    lab.tick(job)
    assert (job.state, table.objects.get().out_since) == ("starting", None)


def test_lifting_a_quarantine_leaves_the_fault(lab):
    lab.agent(gpus=1)
    Gpu.objects.update(quarantined_for="worker", fault=XID)
    inventory.clear_fault(Gpu.objects.get())
    assert Gpu.objects.values_list("quarantined_for", "fault").get() == ("", XID)


def test_a_stale_options_form_does_not_trust_a_node_again_and_shows_a_conflict(lab):
    agent, browser = lab.agent(), lab.browser(lab.admin)
    form = {"shown": OptionsForm(None, agent.node)["shown"].value(), "trusted": "on"}
    form["sharing"] = "team"
    lab.api(lab.admin).patch("/api/v1/nodes/n1/", {"trusted": False})
    browser.post("/nodes/n1/options/", form | {"rack": "r1"})
    assert (agent.node.rack, agent.node.trusted) == ("r1", False)
    page = browser.post("/nodes/n1/options/", form | {"rack": "r2"})
    assert (page.status_code, 'value="r2"' in page.text, agent.node.rack) == (400, True, "r1")
