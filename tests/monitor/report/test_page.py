"""The HTML page, in headless Chromium with the network off."""

import math
import re
import shutil
from itertools import groupby

import numpy as np
import pytest
from monitor.recordings import (
    AWKWARD_NAMES,
    BUSY,
    POWER,
    add_gpu,
    add_region,
    begin,
    feed,
    job,
    record_everything,
    record_names,
    steady,
)

from polarmesh.monitor.report.page import write_page
from polarmesh.monitor.report.thinning import slice_width, thin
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
    x, y, _ = thin(times, values, broken, slice_width(300_000, 500), 500)
    assert len(x) < 510
    assert set(zip(times[spikes], values[spikes], strict=True)) <= set(zip(x, y, strict=True))
    assert x[np.isnan(y)].tolist() == [99_999]


def test_a_short_line_loses_only_level_points():
    values = np.array([1.0, 1, 1, 2, 2, 2, 2])
    x, y, _ = thin(np.arange(7.0), values, np.arange(6) == 5, 1.0, 100)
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
    file, problems, pages = tmp_path / "report.html", [], []
    inline = (file.as_uri(), "data:", "blob:")

    def open_page(recording, width=1240, height=2400, **options):
        write_page(recording, file, summarize(recording))
        size = {"width": width, "height": height}
        pages.append(page := browser.new_page(viewport=size, offline=True, **options))
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: said.type == "error" and problems.append(said.text))
        page.on("request", lambda asked: asked.url.startswith(inline) or problems.append(asked.url))
        page.goto(file.as_uri())
        page.wait_for_selector(DRAWN)
        return page

    yield open_page
    for page in pages:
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
    assert [y for y, _ in groupby(power.evaluate("p => p.data[1].y"))] == [200, None, 200]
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
    assert power.evaluate("p => p.data.map(line => line.meta[0])") == [
        "cpu"
    ]  # the hot GPU is first


def test_names_stay_text(show):
    page = show(job(record_names(AWKWARD_NAMES), end=1))
    assert page.locator("h1").text_content() == AWKWARD_NAMES[0]
    assert page.locator("#regions td.name").all_text_contents() == AWKWARD_NAMES
    assert page.locator(".note").all_text_contents() == AWKWARD_NAMES
    assert page.locator("h3").all_text_contents()[1:-2] == AWKWARD_NAMES
    marks = chart(page, "Regions")
    ticks = marks.locator(".ytick text").all_text_contents()
    assert ticks[:-1] == [n if len(n) <= 24 else f"{n[:15]}…{n[-8:]}" for n in AWKWARD_NAMES]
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
    assert chart(page, "sm activity").evaluate("p => [...new Set(p.data[63].y)]") == [7]
    assert len(set(power.evaluate("p => p.data.map(line => line.line.color)"))) == 64


def drag(page, plot, start, end, y=60):
    box = plot.bounding_box()
    page.mouse.move(box["x"] + start, box["y"] + y)
    page.mouse.down()
    page.mouse.move(box["x"] + end, box["y"] + y, steps=3)
    page.mouse.up()


def sizes(page):
    page.wait_for_selector(DRAWN)
    boxes = "ps => ps.map(p => p.querySelector('svg').getBoundingClientRect())"
    return [(b["width"], b["height"]) for b in page.locator(".js-plotly-plot").evaluate_all(boxes)]


def test_every_cell_of_a_heat_map_agrees_with_the_samples_under_it(show):
    times, noise = np.arange(3601.0), np.random.default_rng(0)
    recorder, truth = begin(interval=1), []
    for index in range(13):
        values = np.where(times % 600 > 570, 0, noise.uniform(50, 60, len(times)))
        # Only its corners are stored of a line that seldom changes.
        truth.append(values if index else np.sign(values))
        feed(
            recorder,
            add_gpu(recorder, index),
            lambda t, v=truth[-1]: dict.fromkeys((BUSY, "tensor_activity"), v[int(t)]),
            end=3600,
        )
    page = show(job(recorder, end=3600))
    page.select_option("#more", label="tensor activity")
    for start, end in ((0, 3600), (401, 2222), (550, 620), (1168.3, 1175), (3590, 3600)):
        page.evaluate("range => zoom(range)", [start, end])
        page.wait_for_selector(DRAWN)
        for title, worst in (("Utilisation", np.min), ("tensor activity", np.min)):
            middle, width, rows = chart(page, title).evaluate(
                "({data: [t]}) => [t.x0 * 60, t.dx * 60, t.z]"
            )
            first = middle - width / 2
            assert first - 1e-6 <= start < end <= first + width * len(rows[0]) + 1e-6
            cells = (times - first) / width
            on_edge = np.abs(cells - cells.round()) < 1e-6
            for cell in range(len(rows[0])):
                # A sample on an edge may be in either cell, as the page's sums round.
                inside = (np.floor(cells) == cell) & ~on_edge
                touching = inside | (on_edge & np.isin(cells.round(), (cell, cell + 1)))
                for row, values in zip(rows, truth, strict=True) if inside.any() else ():
                    low, high = sorted(worst(values[under]) for under in (inside, touching))
                    assert low - 1e-4 <= row[cell] <= high + 1e-4
        heading = page.locator("h3:has-text('tensor activity')").text_content()
        assert ("past the stored detail" in heading) == (end - start < 500)


def test_resizing_and_printing_keep_whole_charts_and_the_zoom(show):
    page = show(job(record_everything()), width=1280, color_scheme="dark")
    power = chart(page, "Power")
    assert power.evaluate("p => p.layout.paper_bgcolor") == "#1a202b"
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(17, 22, 31)"
    page.click("#zoom-in")
    page.click("#devices tbody tr:nth-child(2)")
    heights = [height for _, height in sizes(page)]
    page.set_viewport_size({"width": 800, "height": 2400})
    page.wait_for_function("() => view.width < 800")
    assert sizes(page) == [(742, height) for height in heights]
    assert set(map(tuple, ranges(page))) == {(2.5, 7.5)}

    page.set_viewport_size({"width": 1280, "height": 2400})
    page.wait_for_function("() => view.width > 800")
    page.evaluate("""() => addEventListener("beforeprint", () => window.printed =
        [...document.querySelectorAll(".js-plotly-plot")].map(p =>
            [p.querySelector("svg").getAttribute("width"), p.layout.paper_bgcolor]))""")
    page.pdf(format="A4")
    assert page.evaluate("printed") == [["680", "#ffffff"]] * len(heights)
    assert {width for width, _ in sizes(page)} == {1182}


def test_keys_tooltips_and_controls(show):
    recorder = begin()
    feed(recorder, add_gpu(recorder), lambda time: steady(100)(time) | {"sm_activity": 7})
    page = show(job(recorder))
    power, row = chart(page, "Power"), page.locator("#devices tbody tr").first
    box = power.bounding_box()
    page.mouse.move(box["x"] + 600, box["y"] + 20)
    assert re.fullmatch(r"gpu0: 100 Wat 4\.\d\d s", power.locator(".hovertext").text_content())
    assert page.locator(".key").first.text_content() == "gpu0"

    page.click("#zoom-in")
    page.wait_for_selector(DRAWN)
    drag(page, power, 300, 1100, y=box["height"] - 14)  # the time axis
    page.wait_for_function("() => view.range[0] != 2.5")
    assert set(map(tuple, ranges(page))) == {(0, 5)}

    page.select_option("#more", label="sm activity")
    page.get_by_label("Remove sm activity").click()
    assert page.locator("h3:has-text('sm activity')").count() == 0
    assert page.locator("#more option").all_text_contents()[1:] == ["sm activity"]

    row.focus()
    page.keyboard.press("Enter")
    page.wait_for_selector(DRAWN)
    assert "is hidden" in page.locator("h3").first.text_content()
    page.keyboard.press("Enter")
    page.wait_for_selector(DRAWN)
    assert power.bounding_box()["height"] == box["height"]
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "more"


def test_on_a_phone_a_swipe_scrolls_and_labels_tell_rows_apart(show):
    host = "ip-10-0-100-20{}.region-2.compute.internal".format
    recorders = [begin(rank=rank, size=2, host=host(rank)) for rank in range(2)]
    for rank, recorder in enumerate(recorders):
        reason = {"throttle_reason": 0x20 if rank else 0x4}
        feed(recorder, add_gpu(recorder, 3), lambda time, more=reason: steady(100)(time) | more)
    for step in range(300):
        recorders[0].add_value("loss", step / 30, 3.0 if step < 200 else math.nan, step)
        recorders[0].add_value("tokens", step / 30, 3e9 + 1e7 * step, step)
        recorders[0].add_value("never", step / 30, math.inf)
    page = show(job(*recorders), width=390, height=700, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert min(page.locator(".nsewdrag").evaluate_all("rs => rs.map(r => r.getBBox().width)")) > 270
    throttled = chart(page, "Throttled")
    assert throttled.locator(".ytick text").all_text_contents() == ["…200 gpu3", "…201 gpu3"]
    assert throttled.evaluate("p => p.data[0].text.map(row => row[9])") == [
        f"{host(0)} gpu3: power cap",
        f"{host(1)} gpu3: overheating",
    ]
    assert chart(page, "tokens").locator(".ytick text").all_text_contents()[0] == "3B"
    assert chart(page, "loss").locator(".annotation").text_content() == "NaN at step 200"
    assert "loss turns NaN at step 200" in page.locator("#summary").text_content()

    power = chart(page, "Power")
    power.scroll_into_view_if_needed()
    top, box = page.evaluate("scrollY"), power.bounding_box()
    touch = page.context.new_cdp_session(page)
    for kind, step in (
        ("touchStart", 0),
        *(("touchMove", n) for n in range(1, 9)),
        ("touchEnd", 0),
    ):
        point = {"x": 200 + 6 * step, "y": box["y"] + 40 + 20 * step}
        points = [] if kind == "touchEnd" else [point]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.wait_for_function("top => scrollY < top - 50", arg=top)
    assert set(map(tuple, ranges(page))) == {(0, 10)}


def test_a_heat_maps_cell_shows_the_extreme_that_is_the_fault():
    low = "tensor_activity sm_occupancy memory_clock_frequency memory_free num_pcie_lanes"
    high = "hotspot_temperature dram_power swap_memory_used"
    recorder = begin()
    feed(recorder, add_gpu(recorder), lambda time: dict.fromkeys(f"{low} {high}".split(), 1))
    worst = {each["name"]: each["worst"] for each in timelines(job(recorder))["charts"]}
    assert worst == dict.fromkeys(low.split(), "lowest") | dict.fromkeys(high.split(), "highest")


def tooltip(page, plot, x, y):
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    page.mouse.move(box["x"] + x, box["y"] + y)
    return plot.locator(".hovertext").first


def test_merged_passes_say_how_many_they_are(show):
    recorders = [begin(rank=rank, size=2, interval=10) for rank in range(2)]
    for rank, recorder in enumerate(recorders):
        feed(recorder, add_gpu(recorder, rank), steady(100), end=500)
        for step in range(5000):
            add_region(recorder, "step", step / 10, step / 10 + 0.09)
        add_region(recorder, "touching", 0.5, 250)
        add_region(recorder, "touching", 250, 499.5)
        add_region(recorder, "once", 1, 499)
    page = show(job(*recorders, end=500))
    marks = chart(page, "Regions")
    assert [words for (words,) in marks.evaluate("p => p.data.map(t => t.customdata)")] == [
        "5,000 passes<br>90 ms on average, within 500 s",
        "2 passes<br>250 s on average, within 499 s",
        "498 s",
    ]
    assert tooltip(page, marks, 600, 16).text_content().startswith("step: 5,000 passes90 ms")


def many_gpus(host):
    recorders = [begin(rank=rank, size=2, host=host(rank), interval=1) for rank in range(2)]
    for recorder in recorders:
        for index in range(10):
            more = {"throttle_reason": 0x20, "sm_activity": 7, "tensor_activity": 5}
            feed(recorder, add_gpu(recorder, index), lambda t, more=more: steady(100)(t) | more)
        add_region(recorder, "r" * 60, 1, 9)
    return job(*recorders)


def test_on_a_phone_rows_keep_their_names_and_tooltips_fit(show):
    host = "<b>trainer-{}.a-long-name-of-a-cluster.region-2.compute.internal.example.org".format
    page = show(many_gpus(host), width=390, height=700)
    for table in "devices", "regions":
        page.locator(f"#{table}").evaluate("table => table.parentElement.scrollLeft = 1e4")
        cells = page.locator(f"#{table} tbody tr:first-child td")
        name, last = cells.first.bounding_box(), cells.last.bounding_box()
        assert 0 <= name["x"] < name["x"] + name["width"] < last["x"] < 390
    for title, text in ("Power", host(0)), ("Throttled", host(0)), ("Regions", "r" * 60):
        label = tooltip(page, chart(page, title), 230, 14)
        box = label.bounding_box()
        assert label.text_content().startswith(text)
        charts = page.locator("#charts").bounding_box()
        assert charts["x"] <= box["x"] < box["x"] + box["width"] <= charts["x"] + charts["width"]


def test_the_keyboard_sees_its_row_and_chooses_before_it_adds(show):
    page = show(many_gpus("node{}".format), height=700)
    is_on_top = """() => {
        const row = document.activeElement, {x, top, bottom} = row.getBoundingClientRect();
        return [top + 2, bottom - 2].every(y => row.contains(document.elementFromPoint(x + 40, y)));
    }"""
    page.locator("#devices tbody tr").first.focus()
    for key in ["Tab"] * 19 + ["Shift+Tab"] * 19:
        page.keyboard.press(key)
        assert page.evaluate(is_on_top)

    charts = page.locator("h3").count()
    page.focus("#more")
    for key in "ArrowDown", "ArrowDown", "ArrowUp", "t":
        page.keyboard.press(key)
    assert page.locator("h3").count() == charts
    page.keyboard.press("Enter")
    page.keyboard.press("ArrowDown")
    page.click("#add")
    added = page.locator("h3").evaluate_all("hs => hs.map(h => h.firstChild.textContent)")[charts:]
    assert added == ["tensor activity", "sm activity"]
    assert page.evaluate("document.activeElement.ariaLabel") == "Remove sm activity"
