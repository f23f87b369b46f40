"""A summary in words and cells, for the terminal and the page alike."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from polarmesh.monitor.analysis.figures import Figures, JobFigures
from polarmesh.monitor.notices import listing

UNKNOWN = "-"
_FIGURES = ["Energy", "From", "Mean", "Peak", "Util.", "Memory", "Throttled"]
_LONGEST_NAME = 60
# Characters that move the cursor, reorder the text around them or cannot be encoded.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `names` columns hold names, and the others figures."""

    header: list[str]
    rows: list[list[str]]
    names: int
    footnote: str = ""


def printable(text: str) -> str:
    """`text` with control characters shown as escapes, so that a name stays one line of text."""
    return _UNSAFE.sub(lambda char: ascii(char[0])[1:-1], text)


def duration(seconds: float) -> str:
    """Such as "12 ms", "4.20 s" or "3 h 05 min"."""
    if 0 < seconds < 0.9995:
        return f"{_three_digits(seconds * 1000)} ms"
    if seconds < 120:
        return f"{_three_digits(seconds)} s"
    if round(seconds) < 3600:
        return "{} min {:02} s".format(*divmod(round(seconds), 60))
    return "{} h {:02} min".format(*divmod(round(seconds / 60), 60))


def joules(value: float) -> str:
    """With a metric prefix."""
    return _scaled(value * 1e6, 1000, ["µJ", "mJ", "J", "kJ", "MJ", "GJ"]) if value else "0 J"


def watts(value: float) -> str:
    """With a metric prefix."""
    return _scaled(value, 1000, ["W", "kW", "MW"])


def size(value: float) -> str:
    """Bytes, with a binary prefix."""
    return _scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def _scaled(value: float, base: int, units: list[str]) -> str:
    power = 0
    while abs(value) >= base - 0.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    return f"{_three_digits(value)} {units[power]}"


def _three_digits(value: float) -> str:
    if value == 0:
        return "0"
    return f"{value:.{0 if abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2}f}"


def _cell(value: float | None, show: Callable[[float], str]) -> str:
    return UNKNOWN if value is None else show(value)


def cells(figures: Figures) -> list[str]:
    """Energy, its source, mean and peak power, utilisation, peak memory and time throttled."""
    return [
        _cell(figures.energy_joules, joules),
        figures.energy_source or UNKNOWN,
        _cell(figures.mean_power_watts, watts),
        _cell(figures.peak_power_watts, watts),
        _cell(figures.utilization_percent, "{:.0f}%".format),
        _cell(figures.peak_memory_bytes, size),
        _cell(figures.throttled_seconds, duration),
    ]


def shortened(text: str) -> str:
    """A name, printable and short enough for a cell."""
    return printable(text if len(text) <= _LONGEST_NAME else text[: _LONGEST_NAME - 3] + "...")


def device_table(summary: JobFigures) -> Table:
    """A row for each device, and a last one for the job."""
    rows = [[shortened(d.label), shortened(d.name or ""), *cells(d)] for d in summary.devices]
    return Table(["Device", "Model", *_FIGURES], [*rows, ["job", "", *cells(summary.job)]], 2)


def region_table(summary: JobFigures, most: int) -> Table:
    """A row for each of the `most` longest regions, indented by depth."""
    longest = sorted(summary.regions, key=lambda region: -region.seconds)[:most]
    shown = {tuple(region.path) for region in longest}
    rows = [
        [
            "  " * (len(region.path) - 1) + shortened(region.path[-1]),
            f"{region.calls:,}",
            duration(region.seconds),
            *cells(region),
        ]
        for region in summary.regions
        if tuple(region.path) in shown
    ]
    hidden = len(summary.regions) - len(rows)
    footnote = f"{hidden:,} shorter regions are left out; --json lists all." if hidden else ""
    return Table(["Region", "Calls", "Time", *_FIGURES], rows, 1, footnote)


def overview(summary: JobFigures) -> str:
    """When, for how long and on what."""
    counts = {"rank": summary.ranks, "host": summary.hosts, "device": len(summary.devices)}
    paused = f" (and {duration(summary.paused_seconds)} paused)" if summary.paused_seconds else ""
    things = ", ".join(f"{n:,} {thing}{'' if n == 1 else 's'}" for thing, n in counts.items())
    return f"{duration(summary.job.seconds)}{paused} from {summary.started}; {things}"


def findings(summary: JobFigures) -> dict[str, str]:
    """The idle and the throttled devices, under those headings, if there are any."""
    devices = {device.label: device for device in summary.devices}
    idle = [
        f"{shortened(d.label)} ({d.utilization_percent:.0f}% busy)"
        for d in devices.values()
        if d.idle
    ]
    throttled = []
    for label in summary.throttled_devices:
        seconds = devices[label].throttled_seconds or 0.0
        share = seconds / devices[label].seconds
        percent = "under 1%" if share < 0.01 else f"{share:.0%}"
        throttled.append(f"{shortened(label)} ({duration(seconds)}, {percent})")
    found = {"Idle": idle, "Throttled": throttled}
    return {heading: listing(names, most=16) for heading, names in found.items() if names}


def as_text(summary: JobFigures) -> str:
    """The whole report. It is as wide as it needs to be: a cut figure would mislead."""
    lines = [printable(summary.title)] if summary.title else []
    lines += [overview(summary), "", *_drawn(device_table(summary))]
    if summary.regions:
        lines += ["", *_drawn(region_table(summary, most=50))]
    remarks = [f"{heading}: {names}" for heading, names in findings(summary).items()]
    remarks += [f"Note: {printable(note)}" for note in summary.notes]
    return "\n".join([*lines, "", *remarks]).rstrip()


_RULED = box.Box("    \n    \n -  \n    \n    \n    \n    \n    \n", ascii=True)


def _drawn(table: Table) -> list[str]:
    drawn = RichTable(box=_RULED, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for number, heading in enumerate(table.header):
        drawn.add_column(heading, justify="left" if number < table.names else "right", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=2000, color_system=None, force_jupyter=False).print(drawn)
    lines = [line.rstrip() for line in text.getvalue().splitlines()]
    return [*lines, table.footnote] if table.footnote else lines
