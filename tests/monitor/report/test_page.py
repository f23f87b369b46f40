"""The HTML page, in headless Chromium with the network off."""

import shutil

import numpy as np
import pytest
from monitor.recordings import (
    AWKWARD_NAMES,
    BUSY,
    POWER,
    add_gpu,
    begin,
    feed,
    job,
    record_everything,
    record_names,
)

from polarmesh.monitor.report.page import write_page
from polarmesh.monitor.report.thinning import thin
from polarmesh.monitor.report.timelines import timelines
from polarmesh.monitor.summary import summarize

DRAWN = "body[data-drawn=yes]"


def test_thinning_keeps_every_peak_dip_and_wide_gap():
    random = np.random.default_rng(0)
    times = np.delete(np.arange(300_000.0), np.s_[100_000:120_000])
    values = random.normal(size=len(times))
    spikes = np.arange(1234, len(times), 5000)
    values[spikes] = random.choice([-1, 1], len(spikes)) * random.uniform(10, 99, len(spikes))
    broken = (np.diff(times) > 1) | (random.random(len(times) - 1) < 0.1)
    x, y = thin(times, values, broken, 500)
    assert len(x) < 510
    assert set(zip(times[spikes], values[spikes], strict=True)) <= set(zip(x, y, strict=True))
    assert x[np.isnan(y)].tolist() == [99_999]


def test_a_short_line_loses_only_level_points():
    values = np.array([1.0, 1, 1, 2, 2, 2, 2])
    x, y = thin(np.arange(7.0), values, np.arange(6) == 5, 100)
    np.testing.assert_equal([x, y], [[0, 2, 3, 5, 5, 6], [1, 1, 2, 2, np.nan, 2]])


def test_a_rare_event_outlasts_a_flood_and_ranks_share_theirs():
    recorders = [begin(rank=rank, size=2) for rank in range(2)]
    for recorder in recorders:
        recorder.add_event("diverged", 5.0001)
    for step in range(5000):
        recorders[0].add_event("step", step / 500)
    data = timelines(job(*recorders))
    assert [name for _, name in data["events"]].count("diverged") == 1
    assert data["omitted"] == ["2,000 of 5,001 events are drawn."]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("needs Chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a recording's page. It must log no error and ask for no other file."""
    page = browser.new_page(viewport={"width": 1240, "height": 2400}, offline=True)
    page.set_default_timeout(120_000)
    file, problems = tmp_path / "report.html", []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    inline = (file.as_uri(), "data:", "blob:")
    page.on("request", lambda asked: asked.url.startswith(inline) or problems.append(asked.url))

    def open_page(recording):
        write_page(recording, file, summarize(recording))
        page.goto(file.as_uri())
        page.wait_for_selector(DRAWN)
        return page

    yield open_page
    page.close()
    assert problems == []


def chart(page, title):
    return page.locator(f"#charts > div:has(h3:text('{title}')) .js-plotly-plot")


def ranges(page):
    page.wait_for_selector(DRAWN)
    return page.locator(".js-plotly-plot").evaluate_all("ps => ps.map(p => p.layout.xaxis.range)")


def test_the_summary_is_on_top_and_the_timelines_zoom_together(show):
    page = show(job(record_everything()))
    assert page.locator(".card strong").all_inner_texts()[:3] == ["8.00 s", "2.00 kJ", "250 W"]
    assert "gpu0" in page.locator(".finding.throttled").inner_text()
    power = chart(page, "Power")
    box = power.bounding_box()
    assert page.locator("#regions").bounding_box()["y"] < box["y"]
    assert chart(page, "loss").evaluate("p => p.data[0].y") == [5.5, 4, 3.25]
    assert power.evaluate("p => p.data[1].y") == [200, 200, None, 200, 200]
    marks = power.evaluate("p => p.layout.shapes.map(s => [s.x0, s.x1])")
    assert marks == [[2, 3], [4, 6], [1, 1]]  # a region, the pause and the event
    assert {"step/optimizer", "warm"} <= set(
        chart(page, "Regions").locator("text").all_text_contents()
    )

    page.mouse.move(box["x"] + 400, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 700, box["y"] + 60, steps=3)
    page.mouse.up()
    page.wait_for_function("() => view.range[0] > 0")
    ((start, end),) = set(map(tuple, ranges(page)))
    assert 2 < start < end < 7
    page.click("#reset")
    assert set(map(tuple, ranges(page))) == {(0, 10)}
    page.click("#devices tbody tr")
    page.wait_for_selector(DRAWN)
    assert power.evaluate("p => p.data.map(line => line.meta[0])") == ["gpu0"]


def test_names_stay_text(show):
    page = show(job(record_names(AWKWARD_NAMES), end=1))
    assert page.locator("h1").text_content() == AWKWARD_NAMES[0]
    assert page.locator("#regions td.name").all_text_contents() == AWKWARD_NAMES
    assert page.locator(".note").all_text_contents() == AWKWARD_NAMES
    assert page.locator("h3").all_text_contents()[1:-2] == AWKWARD_NAMES
    marks = chart(page, "Regions")
    ticks = [tick.removesuffix("…") for tick in marks.locator(".ytick text").all_text_contents()]
    assert ticks[:-1] == [name[:23] for name in AWKWARD_NAMES]
    for number, name in enumerate(AWKWARD_NAMES):
        for curve, point in ((number, 0), (len(AWKWARD_NAMES), number)):
            hover = "(p, at) => { Plotly.Fx.unhover(p); Plotly.Fx.hover(p, [at]); }"
            marks.evaluate(hover, {"curveNumber": curve, "pointNumber": point})
            assert marks.locator(".hovertext text").text_content().startswith(name)
    assert page.evaluate("window.injected") is None
    assert page.locator("a, img, b").count() == 0


def test_64_devices_over_a_day_keep_one_devices_one_spike(show):
    recorders = [begin(rank=n, size=8, host=f"<b>{n}", interval=40) for n in range(8)]
    for rank, recorder in enumerate(recorders):
        for index in range(8):
            spike = 50_000 if (rank, index) == (6, 3) else None

            def readings(time, spike=spike):
                return {
                    POWER: 999 if time == spike else 400 + time % 97,
                    BUSY: 90,
                    "sm_activity": 7,
                }

            feed(recorder, add_gpu(recorder, index), readings, end=86_400)
    page = show(job(*recorders, end=86_400))
    power = chart(page, "Power")
    peaks = [496] * 51 + [999] + [496] * 12
    assert power.evaluate("p => p.data[0].z.map(row => Math.max(...row))") == peaks
    assert power.locator(".ytick text").first.text_content() == "<b>0 gpu0"
    page.click("#view")
    page.select_option("#more", label="sm activity")
    page.wait_for_selector(DRAWN)
    assert power.evaluate("p => p.data.map(line => Math.max(...line.y))") == peaks
    assert power.evaluate("p => p.data.every(line => line.y.length < 520)")
    assert chart(page, "sm activity").evaluate("p => p.data[63].y") == [7, 7]
