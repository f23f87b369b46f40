"""The figures of a device, a region and a job."""

from dataclasses import dataclass, field

MIXED = "mixed"


@dataclass(frozen=True)
class Figures:
    """The figures of a device, a region or the job, without pauses. None means "not measured".

    Attributes:
        energy_source: "counter", "integrated" (from power) or "mixed".
        integrated_joules: The part of the energy that came from integrating power.
        peak_power_watts: Over several devices, the peak of their sum.
        utilization_percent: Over several devices, the mean of the GPUs, or without any the CPUs.
        peak_memory_bytes: Over several devices, that of the fullest GPU, or without any the CPU.
        throttled_seconds: Over several devices, that of the one throttled longest.
    """

    seconds: float
    energy_joules: float | None
    energy_source: str | None
    integrated_joules: float | None
    mean_power_watts: float | None
    peak_power_watts: float | None
    utilization_percent: float | None
    peak_memory_bytes: int | None
    throttled_seconds: float | None


@dataclass(frozen=True)
class Spell:
    """An unbroken time of throttling: its first and last readings in the job, and its length."""

    from_seconds: float
    to_seconds: float
    seconds: float


@dataclass(frozen=True)
class Throttling:
    """One cause that held a device's clocks down.

    Attributes:
        from_seconds: When in the job it first did; `to_seconds` is when it last did.
        seconds: For how long in all.
        spells: In how many separate spells.
        longest_spells: Up to three of them, in the order of time.
    """

    cause: str
    from_seconds: float
    seconds: float
    to_seconds: float
    spells: int
    longest_spells: list[Spell]


@dataclass(frozen=True)
class DeviceSummary(Figures):
    """One device's figures, with what identifies the device.

    Attributes:
        energy_coverage: The share of its seconds for which energy was measured.
        throttling: The worst cause first.
    """

    label: str
    name: str | None
    host: str
    uuid: str
    identification: str
    ranks: list[int]
    energy_coverage: float
    idle: bool
    throttling: list[Throttling] = field(default_factory=list)


@dataclass(frozen=True)
class RegionSummary(Figures):
    """A region, with those inside it. A device counts while any rank on its host is in it.

    Attributes:
        name: The names in `path`, outermost first, joined by "/".
        calls: The passes through it of the rank that made most.
        energy_by_device: Joules by label.
        median_seconds: Of one pass, over every rank's passes; so are the 99th percentile and
            the longest.
    """

    name: str
    path: list[str]
    calls: int
    energy_by_device: dict[str, float]
    median_seconds: float = 0.0
    p99_seconds: float = 0.0
    max_seconds: float = 0.0


@dataclass(frozen=True)
class Difference:
    """A metric's mean on a slow rank's device, and its median over the other ranks' devices."""

    device: str
    metric: str
    value: float
    others: float


@dataclass(frozen=True)
class SlowRank:
    """A rank that is steadily slower than the others in a region.

    Attributes:
        lost_seconds: By how much its passes took longer in all.
        devices: The label of its device; several if it is not known which one it used.
        compared_devices: How many devices of other ranks those were compared with.
    """

    rank: int
    host: str
    region: str
    median_seconds: float
    others_median_seconds: float
    lost_seconds: float
    devices: list[str]
    compared_devices: int
    differences: list[Difference]


@dataclass(frozen=True)
class JobFigures:
    """All that a report says.

    Attributes:
        complete: False if a rank was still running, or ended without being stopped.
        idle_devices: Labels of the GPUs with a mean utilisation under 5%.
        throttled_devices: Labels, the longest throttled first.
        slow_ranks: The one that lost most time first.
    """

    title: str
    started: str
    complete: bool
    ranks: int
    hosts: int
    paused_seconds: float
    job: Figures
    devices: list[DeviceSummary]
    regions: list[RegionSummary]
    idle_devices: list[str]
    throttled_devices: list[str]
    notes: list[str]
    slow_ranks: list[SlowRank] = field(default_factory=list)
