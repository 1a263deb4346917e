import re

import pytest
from playwright.sync_api import expect

from tests.support.paths import ROOT
from tests.support.site import gate
from tests.support.waiting import wait_for

pytestmark = pytest.mark.needs("browser")


@pytest.mark.needs("torch")
def test_a_pytorch_script_submitted_through_the_form_streams_its_progress_and_succeeds(
    site, open_page, tmp_path
):
    page = open_page(site)
    page.get_by_role("link", name="Submit a job").click()
    page.get_by_label("Command or script").fill(
        f"python train.py --steps 1500\n{gate(tmp_path / 'go')}"
    )
    page.get_by_label("Working folder").fill(str(ROOT / "examples"))
    page.get_by_role("button", name="Submit").click()
    expect(page.locator("#log")).to_contain_text("rank 0 of 1")
    expect(page.locator("#head .badge")).to_have_text("running")
    expect(page.locator("#log div", has_text="it/s")).to_have_text(
        [re.compile(r"^100%\|█+\| 1500/1500 ")]
    )
    expect(page.locator("[data-chart=utilization] .scatterlayer .point").first).to_be_attached()
    (tmp_path / "go").touch()
    expect(page.locator("#head .badge")).to_have_text("succeeded")
    expect(page.locator(".timeline .badge")).to_have_text(
        ["queued", "starting", "running", "succeeded"]
    )


def test_the_form_says_what_submitting_would_lead_to_while_it_is_filled_in(site, open_page):
    page = open_page(site)
    page.goto("/jobs/new/")
    page.get_by_label("GPUs", exact=True).fill("99")
    expect(page.locator("#preview")).to_contain_text("It would be refused.")
    page.get_by_label("GPUs", exact=True).fill("0")
    expect(page.locator("#preview")).to_contain_text("It would start now.")


def test_the_log_survives_bad_bytes_split_characters_and_markup(site, open_page, tmp_path):
    first = (
        r"printf '10%%\r20%%\n\x80 \0 <img src=x onerror=boom()>\n"
        r"\033[31mred\033[0m\nbar 1\n\033[Abar 2\ncaf\xc3'"
    )
    job = site.client().submit(rf"{first}; {gate(tmp_path / 'go')}; printf '\xa9'")
    page = open_page(site)
    page.goto(job.url)
    expect(page.locator("#log div").last).to_have_text("caf")
    (tmp_path / "go").touch()
    expect(page.locator("#log div")).to_have_text(
        ["20%", "\ufffd ␀ <img src=x onerror=boom()>", "red", "bar 2", "café"]
    )


def test_a_long_log_opens_at_its_tail(site, open_page):
    page = open_page(site)
    page.goto(site.client().submit("seq 300000").wait().url)
    expect(page.locator("#log").get_by_text("300000", exact=True)).to_be_in_viewport()
    assert page.locator("#log div").all_text_contents() == [*map(str, range(295_001, 300_001)), ""]
    expect(page.get_by_text("These are the last 5,000 lines.")).to_be_visible()


def test_the_dashboard_is_live_and_keeps_focus_scroll_and_selection(site, open_page):
    page = open_page(site, viewport={"width": 1000, "height": 500})
    first = site.client().submit("sleep 99", name="stays", gpu_types=["a100"])
    held = page.locator("#map a.held")
    expect(held).to_have_text([re.compile(r"user[1-9]\d%")])
    held.focus()
    state = "[document.activeElement.dataset.key, getSelection().toString(), scrollY > 0]"
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#map .node a'))")
    before = page.evaluate(state)
    second = site.client().submit("sleep 99", gpus=4)
    waiting = site.client().submit("true", gpus=4)
    expect(held).to_have_count(5)
    expect(page.locator("#map .node .stranded")).to_have_text(["free"] * 3)
    assert page.evaluate(state) == before == [before[0], "a100", True]
    page.get_by_role("link", name="Stranded GPUs").click()
    expect(page.locator("#scattered b")).to_have_text("3")
    page.goto(waiting.url)
    page.get_by_role("button", name="Cancel job").click()
    expect(page.locator("#reason")).to_contain_text("Cancelled by user.")
    for job in (first, second):
        job.cancel().wait()
    page.get_by_role("button", name="Run again").click()
    expect(page.locator("#head .badge")).to_have_text("succeeded")


def test_a_page_says_when_it_is_stale_and_reconnects_by_itself(new_site, open_page):
    site = new_site.up()
    job = site.client().submit(f"echo one; {gate(site.folder / 'go')}; echo two")
    page = open_page(site)
    page.goto(job.url)
    expect(page.locator("#log")).to_have_text("one")
    site.kill("server")
    expect(page.locator("#freshness")).to_contain_text("old, reconnecting")
    (site.folder / "go").touch()
    site.up()
    expect(page.locator("#head .badge")).to_have_text("succeeded")
    expect(page.locator("#log div")).to_have_text(["one", "two", ""])


def test_times_are_in_the_readers_zone_on_both_sides_of_a_clock_change(site, open_page):
    page = open_page(site, timezone_id="Europe/Berlin")
    shown = page.evaluate(
        """async (moments) => {
            const box = document.createElement("div");
            box.innerHTML = moments.map((at) => `<time datetime="${at}"></time>`).join("");
            (await import("/static/js/times.js")).localizeTimes(box);
            return [...box.children].map((time) => time.textContent.slice(-8));
        }""",
        ["2027-03-28T00:30:00+00:00", "2027-03-28T01:30:00+00:00"],
    )
    assert shown == ["01:30:00", "03:30:00"]


def test_every_page_fits_a_phone_and_loads_plotly_only_for_a_chart(site, open_page):
    job = site.client().submit("echo " + "x" * 300, name="n" * 200).wait()
    page = open_page(site, "admin", viewport={"width": 360, "height": 740})
    charted = ["/", "/nodes/a100/", job.url]
    for path in [
        *charted,
        "/jobs/",
        "/jobs/new/",
        "/queue/",
        "/fragmentation/",
        "/nodes/",
        "/people/",
        "/account/",
    ]:
        page.goto(path)
        if path in charted:
            wait_for(lambda: page.evaluate("'Plotly' in window"))
        assert page.evaluate("[document.documentElement.scrollWidth, 'Plotly' in window]") == [
            360,
            path in charted,
        ], path
    for link in page.get_by_role("navigation", name="Main").get_by_role("link").all():
        expect(link).to_be_in_viewport(ratio=0.9)


def test_a_chart_of_one_sample_spans_a_minute(site, open_page):
    page = open_page(site)
    line = {"chart": "utilization", "label": "GPU 0", "times": [1_800_000_000], "values": [50]}
    page.route("**/charts/nodes/**", lambda route: route.fulfill(json={"lines": [line]}))
    page.goto("/nodes/a100/")
    chart = page.locator("[data-chart=utilization]")
    expect(chart.locator(".point")).to_have_count(1)
    start, end = chart.evaluate("chart => chart.layout.xaxis.range.map(Date.parse)")
    assert end - start == 60_000


def test_the_api_has_a_browsable_page(site, open_page):
    page = open_page(site)
    page.goto("/api/v1/docs/")
    page.get_by_placeholder("Filter by tag").fill("jobs")
    expect(page.get_by_text("/api/v1/jobs/{id}/cancel/")).to_be_visible()
