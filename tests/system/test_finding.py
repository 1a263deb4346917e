"""Finding a job from a terminal, and a job's page that grows its cards as the job gets going."""

import json

import pytest
from playwright.sync_api import expect

from tests.client.test_completion import completed
from tests.support.waiting import wait_for


@pytest.mark.needs("browser")
def test_a_page_opened_while_the_job_waits_gets_its_log_and_charts_when_it_starts(site, open_page):
    job = site.client().submit("echo under way; sleep 99", held=True)
    page = open_page(site)
    page.goto(job.url)
    expect(page.locator("#estimate")).to_be_visible()
    expect(page.locator("#log, [data-chart]")).to_have_count(0)
    job.release()
    expect(page.locator("#log")).to_have_text("under way")
    expect(page.locator("[data-chart=utilization] .scatterlayer .point").first).to_be_attached()
    job.cancel()
    expect(page.locator("#head .badge")).to_have_text("cancelled")
    expect(page.locator("#log")).to_have_text("under way")
    expect(page.locator("#estimate")).to_have_count(0)


@pytest.mark.needs("browser")
def test_a_terminal_finds_what_the_page_finds(site, open_page, tmp_path):
    job = site.client("finder").submit("true Ärger", gpus=0).wait()
    signed_in = {"GPUYARD_URL": site.url, "GPUYARD_TOKEN": site.token("finder")}
    zone = "Pacific/Kiritimati"  # 14 hours ahead
    page = open_page(site, "finder", timezone_id=zone)
    page.goto("/jobs/mine/")
    page.get_by_role("searchbox").fill("äRGER today")
    page.keyboard.press("Enter")
    page.wait_for_url("**/?search=*")
    expect(page.locator("#jobs tbody a")).to_have_text([f"#{job.id} {job.name}"])
    words = ("gpuyard", "jobs", "--json", "--search", "äRGER today")
    found = json.loads(site.run(*words, env=signed_in | {"TZ": zone}).stdout)
    assert [each["id"] for each in found] == [job.id]
    # Tab gives up on a portal that is slow to answer.
    wait_for(
        lambda: completed(tmp_path, ["gpuyard logs "], **signed_in) == [f"gpuyard logs {job.id}"]
    )
    assert "Total" in site.run("gpuyard", "usage", "--during", "last-week", env=signed_in).stdout
