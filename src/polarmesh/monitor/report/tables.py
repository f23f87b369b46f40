"""A summary in words and cells, for the terminal and the page alike."""

import io
from collections.abc import Callable
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from polarmesh.monitor import metrics
from polarmesh.monitor.analysis.figures import (
    DeviceSummary,
    Difference,
    Figures,
    JobFigures,
    SlowRank,
    Throttling,
)
from polarmesh.monitor.notices import listing, printable

UNKNOWN = "-"
_FIGURES = ["Energy", "From", "Mean", "Peak", "Util.", "Memory", "Throttled"]
_LONGEST_NAME = 60
_MOST_SLOW_RANKS = 6
# How to name a metric in which a slow rank's device differs, and how to show its value.
_DIFFERENCES = {
    metrics.THROTTLED: ("time throttled", "{:.0%}"),
    "clock_frequency": ("clock", "{:,.0f} MHz"),
    "memory_clock_frequency": ("memory clock", "{:,.0f} MHz"),
    "temperature": ("temperature", "{:.0f} °C"),
    metrics.POWER: ("power", "{:.0f} W"),
    metrics.UTILIZATION: ("utilisation", "{:.0f}%"),
    "num_pcie_lanes": ("PCIe lanes", "{:.0f}"),
    "pcie_link_generation": ("PCIe generation", "{:.2g}"),
}


@dataclass(frozen=True)
class Table:
    """Cells of plain text. The first `names` columns hold names, and the others figures."""

    header: list[str]
    rows: list[list[str]]
    names: int
    footnote: str = ""


def duration(seconds: float) -> str:
    """Formats a duration, such as "12 ms", "4.20 s" or "3 h 05 min"."""
    if 0 < seconds < 0.9995:
        return f"{_three_digits(seconds * 1000)} ms"
    if seconds < 120:
        return f"{_three_digits(seconds)} s"
    if round(seconds) < 3600:
        return "{} min {:02} s".format(*divmod(round(seconds), 60))
    return "{} h {:02} min".format(*divmod(round(seconds / 60), 60))


def joules(value: float) -> str:
    """Formats an energy with a metric prefix."""
    return _scaled(value * 1e6, 1000, ["µJ", "mJ", "J", "kJ", "MJ", "GJ"]) if value else "0 J"


def watts(value: float) -> str:
    """Formats a power with a metric prefix."""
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
    """A name, printable and short enough for a cell. Its end often tells it from others."""
    return printable(text if len(text) <= _LONGEST_NAME else f"{text[:40]}...{text[-17:]}")


def faulty_first(summary: JobFigures) -> list[int]:
    """The devices' numbers: those throttled by a fault, of slow ranks, idle, and then the rest."""
    slow = {difference.device for rank in summary.slow_ranks for difference in rank.differences}
    keys = [(not _has_fault(d), d.label not in slow, not d.idle) for d in summary.devices]
    return sorted(range(len(keys)), key=keys.__getitem__)


def _has_fault(device: DeviceSummary) -> bool:
    """A GPU at full load is meant to run into its power cap."""
    return any(each.cause != metrics.POWER_CAP for each in device.throttling)


def device_table(summary: JobFigures) -> Table:
    """A row for each device, in the order of `faulty_first`, and a last one for the job."""
    devices = [summary.devices[number] for number in faulty_first(summary)]
    rows = [[shortened(d.label), shortened(d.name or ""), *cells(d)] for d in devices]
    return Table(["Device", "Model", *_FIGURES], [*rows, ["job", "", *cells(summary.job)]], 2)


def region_table(summary: JobFigures, most: int) -> Table:
    """A row for each of the `most` longest regions, indented by depth."""
    longest = sorted(summary.regions, key=lambda region: -region.seconds)[:most]
    shown = {tuple(region.path) for region in longest}
    spread = ["Median", "p99", "Max"] if any(region.calls > 1 for region in longest) else []
    rows = [
        [
            "  " * (len(region.path) - 1) + shortened(region.path[-1]),
            f"{region.calls:,}",
            duration(region.seconds),
            *(duration(getattr(region, f"{name.lower()}_seconds")) for name in spread),
            *cells(region),
        ]
        for region in summary.regions
        if tuple(region.path) in shown
    ]
    hidden = len(summary.regions) - len(rows)
    footnote = f"{hidden:,} shorter regions are left out; --json lists all." if hidden else ""
    return Table(["Region", "Calls", "Time", *spread, *_FIGURES], rows, 1, footnote)


def overview(summary: JobFigures) -> str:
    """When, for how long and on what."""
    counts = {"rank": summary.ranks, "host": summary.hosts, "device": len(summary.devices)}
    paused = f" (and {duration(summary.paused_seconds)} paused)" if summary.paused_seconds else ""
    things = ", ".join(f"{n:,} {thing}{'' if n == 1 else 's'}" for thing, n in counts.items())
    return f"{duration(summary.job.seconds)}{paused} from {summary.started}; {things}"


def findings(summary: JobFigures) -> list[tuple[str, str]]:
    """Slow ranks, and throttled and idle devices, each after a heading."""
    found = [("Slow", _slow(rank)) for rank in summary.slow_ranks[:_MOST_SLOW_RANKS]]
    if more := summary.slow_ranks[_MOST_SLOW_RANKS:]:
        found.append(("Slow", f"{len(more):,} more, which --json lists."))
    devices = {device.label: device for device in summary.devices}
    throttled = [devices[label] for label in summary.throttled_devices if devices[label].throttling]
    idle = [devices[label] for label in summary.idle_devices]
    named = {
        "Throttled": [_throttled(device) for device in throttled if _has_fault(device)],
        "Idle": [f"{shortened(d.label)} ({d.utilization_percent:.0f}% busy)" for d in idle],
        "Power-capped": [_throttled(device) for device in throttled if not _has_fault(device)],
    }
    return found + [(heading, listing(names)) for heading, names in named.items() if names]


def _throttled(device: DeviceSummary) -> str:
    causes = (_cause(each, each.seconds / device.seconds) for each in device.throttling)
    return f"{shortened(device.label)} ({'; '.join(causes)})"


def _cause(each: Throttling, share: float) -> str:
    def moment(seconds: float) -> str:
        return duration(max(seconds, 0.0))

    percent = "under 1%" if share < 0.01 else f"{share:.0%}"
    total = f"{duration(each.seconds)}, {percent}"
    if each.spells == 1:
        return f"{each.cause} from {moment(each.from_seconds)} on, for {total}"
    spells, listed = f"{each.cause} in {each.spells:,} spells", each.longest_spells
    if each.spells > len(listed):
        spells += f" between {moment(each.from_seconds)} and {moment(each.to_seconds)}, the longest"
        listed = [max(listed, key=lambda spell: spell.seconds)]
    else:
        spells += ":"
    times = [f"from {moment(spell.from_seconds)} for {duration(spell.seconds)}" for spell in listed]
    return f"{spells} {', '.join(times)}, in all {total}"


def _slow(rank: SlowRank) -> str:
    mine, theirs = duration(rank.median_seconds), duration(rank.others_median_seconds)
    devices = listing(list(map(shortened, rank.devices)))
    if rank.differences:
        differing = dict.fromkeys(each.device for each in rank.differences)
        why = " ".join(_differences(label, rank.differences) for label in list(differing)[:4])
    elif rank.compared_devices:
        why = f"Its device ({devices}) behaves as theirs do, so look at the rank's own work."
    else:
        why = "There are no separate devices to compare, so look at the rank's own work."
    return (
        f"rank {rank.rank} on {shortened(rank.host)} takes {mine} for {shortened(rank.region)}, "
        f"where the others take {theirs}. {why}"
    )


def _differences(label: str, differences: list[Difference]) -> str:
    parts = []
    for each in differences:
        if each.device == label:
            name, form = _DIFFERENCES[each.metric]
            parts.append(f"{name} {form.format(each.value)} against {form.format(each.others)}")
    return f"On {shortened(label)}: {', '.join(parts)}."


def as_text(summary: JobFigures) -> str:
    """The whole report. It is as wide as it needs to be: a cut figure would mislead."""
    lines = [printable(summary.title)] if summary.title else []
    lines += [overview(summary), "", *_drawn(device_table(summary))]
    if summary.regions:
        lines += ["", *_drawn(region_table(summary, most=50))]
    remarks = [f"{heading}: {names}" for heading, names in findings(summary)]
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
