"""Several real processes on one simulated GPU."""

from tests.support.site import gate, text
from tests.support.waiting import wait_for


def test_four_quarters_share_a_gpu_and_a_whole_job_waits_for_the_last(site, tmp_path):
    client, there = site.client(), {"gpu_types": ["v100"]}
    rest = client.submit(gate(tmp_path / "end"), gpus=3, **there)
    wait_for(lambda: rest.refresh().state == "running")
    command = "echo $CUDA_VISIBLE_DEVICES; "
    quarters = [client.submit(command + gate(tmp_path / n), gpus=0.25, **there) for n in "abcd"]
    wait_for(lambda: all(map(text, quarters)))
    whole = client.submit(command, **there)
    (card,) = (gpu for node in client.nodes() for gpu in node["gpus"] if gpu["shares"])
    assert sorted(card["jobs"]) == [job.id for job in quarters]

    for name, job in zip("abc", quarters, strict=False):
        (tmp_path / name).touch()
        assert job.wait().state == "succeeded"
    assert whole.refresh().state == "queued"
    (tmp_path / "d").touch()
    assert whole.wait().state == "succeeded"
    (last,), (after,) = quarters[-1].refresh().data["attempts"], whole.data["attempts"]
    assert [each["placement"][0]["gpu_share"] for each in (last, after)] == [0.25, 1]
    assert len({text(job) for job in (*quarters, whole)}) == 1
