"""What the benchmarks print."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from polarmesh.bench.muon.timing import Timing


@dataclass(frozen=True)
class Row:
    """One contender's figures for one case."""

    case: str
    name: str
    milliseconds: float | None = None
    """The time of a step that starts on an idle device."""
    ratio: float | None = None
    """This row's time over polarmesh's."""
    tflops: float | None = None
    peak_bytes: int | None = None
    """Beyond the inputs, and for a step beyond the optimizer's state too."""
    first_call_seconds: float | None = None
    rounding_error: float | None = None
    """Against its own polynomials in float64."""
    polar_error: float | None = None
    """Against the exact polar factor in float64."""
    failure: str | None = None
    host_milliseconds: float | None = None
    queued_milliseconds: float | None = None
    """It is None without a GPU."""
    queued_ratio: float | None = None
    runs_ahead: bool | None = None
    dion_ratio: float | None = None
    """In polarmesh's rows, the time of the fastest dion with that rule over this row's time.

    These are queued times on a GPU.
    """
    rank: int | None = None
    """The rank that was simulated."""
    transfer_bytes: int | None = None
    """A step's: for each collective, the larger of what the rank sends and receives."""
    transfer_milliseconds: float | None = None
    """The time that those bytes take on the simulated link."""
    warning: str | None = None

    def timed(self, timing: Timing | str) -> "Row":
        if isinstance(timing, str):
            return Row(self.case, self.name, failure=timing)
        return replace(
            self,
            milliseconds=1e3 * timing.idle,
            host_milliseconds=1e3 * timing.host,
            queued_milliseconds=timing.queued and 1e3 * timing.queued,
            runs_ahead=timing.runs_ahead,
        )


@dataclass(frozen=True)
class Report:
    """The result of `polarmesh bench muon`."""

    device: str
    backend: str
    torch: str
    rounds: int
    rows: list[Row]
    ranks: int = 1
    layout: str | None = None
    network: str | None = None
    """Either "simulated", or the back end of real ranks."""
    link_gb_s: float | None = None
    link_measured_gb_s: float | None = None
    """What a GPU's simulated link reached by itself."""


def with_ratios(rows: Sequence[Row], rules: Mapping[str, str]) -> list[Row]:
    """One case's rows. `rules` has each contender's update rule, where that is not Muon."""
    ours = next((row for row in rows if row.name == "polarmesh"), Row("", ""))

    def over(time: float | None, other: float | None) -> float | None:
        return time / other if time and other else None

    def dion_ratio(row: Row) -> float | None:
        times = [
            time
            for peer in rows
            if peer.name.startswith("dion")
            and rules.get(peer.name, "muon") == rules.get(row.name, "muon")
            and (time := peer.queued_milliseconds or peer.milliseconds)
        ]
        return over(min(times, default=None), row.queued_milliseconds or row.milliseconds)

    return [
        replace(
            row,
            ratio=over(row.milliseconds, ours.milliseconds),
            queued_ratio=over(row.queued_milliseconds, ours.queued_milliseconds),
            dion_ratio=dion_ratio(row) if row.name.startswith("polarmesh") else None,
        )
        for row in rows
    ]


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()}, {torch.get_num_threads()} threads)"
