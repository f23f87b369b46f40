"""The CPU's energy counters: RAPL under powercap, else the amd_energy driver's.

The CPU's energy is that of its packages. `core` lies inside a package, `psys` around it, and
`intel-rapl-mmio` shows the same package again, so none of them is ever added.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from polarmesh.monitor.sources import hwmon
from polarmesh.monitor.sources.counters import energy_and_power, power_of, unwrapped
from polarmesh.monitor.sources.device import Sensor
from polarmesh.monitor.sources.machine import Machine, entries, read_number, read_text

_PARTS = {"core": "core_power", "dram": "dram_power"}
# More than any package draws.
_MOST_MICROWATTS = 1e9


@dataclass(frozen=True)
class Zone:
    """A folder of powercap, such as `intel-rapl:0`, and its name, such as `package-0`."""

    folder: Path
    name: str

    @property
    def counter(self) -> Path:
        """The file of microjoules."""
        return self.folder / "energy_uj"

    @property
    def modulus(self) -> int:
        """Where the counter wraps; 0 if that is not told."""
        text = read_text(self.folder / "max_energy_range_uj")
        return int(text) if text.isdecimal() else 0


def zones(machine: Machine) -> list[Zone]:
    """The zones at the top: packages, or their dies, the platform, and at times the memory."""
    folders = entries(machine.sys / "class/powercap", r"intel-rapl:\d+")
    return [Zone(folder, read_text(folder / "name")) for folder in folders]


def power_limit(machine: Machine) -> float | None:
    """The watts that the packages may draw together in the long run."""
    packages = _packages(zones(machine))
    limits = [read_number(zone.folder / "constraint_0_power_limit_uw") for zone in packages]
    return sum(limits) / 1e6 or None


def sensors(machine: Machine) -> Iterator[Sensor]:
    """The packages' energy and power, and the power of the cores, the memory and the platform."""
    top = zones(machine)
    try:
        packages = _packages(top)
        sockets = [] if packages else _amd_sockets(machine)
    except PermissionError as error:
        files = Path(error.filename).parent.parent / "*" / Path(error.filename).name
        machine.notices.warn(
            f"No CPU energy: only root may read {error.filename}. "
            f"To let everyone, run: sudo chmod a+r {files}"
        )
        return
    except (OSError, ValueError) as error:
        machine.notices.warn(f"No CPU energy: its counter cannot be read: {error}")
        return

    if packages:
        yield from energy_and_power(_joules(machine, packages))
    elif sockets:
        yield from energy_and_power(lambda: sum(read() for read in sockets))
    else:
        machine.notices.note("No CPU energy: this machine shows no RAPL counters.")
    inner = [
        Zone(folder, read_text(folder / "name"))
        for package in packages
        for folder in entries(package.folder, rf"{re.escape(package.folder.name)}:\d+")
    ]
    for name, metric in _PARTS.items():
        # Some kernels list a part beside its package. One that is in both places counts once.
        if parts := _named(inner, name) or _named(top, name):
            yield power_of(metric, _joules(machine, parts))
    # Some servers list the one platform once for each socket.
    if platform := [zone for zone in top if zone.name.startswith("psys")][:1]:
        yield power_of("system_power_usage", _joules(machine, platform))


def _named(among: Sequence[Zone], name: str) -> list[Zone]:
    return [zone for zone in among if zone.name == name]


def _packages(top: Sequence[Zone]) -> list[Zone]:
    """The package zones, less each die that only mirrors another die of its package."""
    kept: list[Zone] = []
    for zone in top:
        if zone.name.startswith("package"):
            read_number(zone.counter)
            package = zone.name.partition("-die-")[0]
            dies = (other for other in kept if other.name.partition("-die-")[0] == package)
            if not any(_mirrors(other, zone) for other in dies):
                kept.append(zone)
    return kept


def _mirrors(first: Zone, second: Zone) -> bool:
    # A counter moves between two reads. Its mirror shows a value that it passed on the way.
    before, mirrored, after = (read_number(zone.counter) for zone in (first, second, first))
    modulus = first.modulus or 2**64
    return (mirrored - before) % modulus <= (after - before) % modulus


def _joules(machine: Machine, parts: Sequence[Zone]) -> Callable[[], float]:
    totals = [
        unwrapped(machine.watch_number(z.counter), z.modulus, _MOST_MICROWATTS) for z in parts
    ]
    return lambda: sum(total() for total in totals) / 1e6


def _amd_sockets(machine: Machine) -> list[Callable[[], float]]:
    chips = hwmon.chips(machine.sys / "class/hwmon", ("amd_energy",))
    counters = [path for chip in chips for path in hwmon.channels(chip, "energy", "Esocket")]
    for counter in counters:
        read_number(counter)
    return [machine.watch_number(counter, 1e-6) for counter in counters]
