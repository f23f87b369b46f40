"""GPUs as the kernel lists them, and their PCIe links."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from polarmesh.monitor.sources.device import SELDOM, Facts, Sensor, UnsupportedError, gauge
from polarmesh.monitor.sources.machine import Machine, entries, read_number, read_text

# By gigatransfers a second.
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}


@dataclass(frozen=True)
class Card:
    """A folder such as /sys/class/drm/card0, and that of its PCI device."""

    folder: Path
    device: Path

    @property
    def address(self) -> str:
        """The card's place on the bus, such as `0000:03:00.0`."""
        return self.device.name


def cards(machine: Machine, vendor: int) -> list[Card]:
    """One vendor's cards in the order of the bus, less those that a container or cgroup denies."""
    found = []
    for folder in entries(machine.sys / "class/drm", r"card\d+"):
        device = (folder / "device").resolve()
        nodes = [machine.root / "dev/dri" / n.name for n in entries(device / "drm", r"renderD\d+")]
        allowed = all(os.access(node, os.R_OK | os.W_OK) for node in nodes)
        if read_text(device / "vendor") == f"{vendor:#06x}" and allowed:
            found.append(Card(folder, device))
    return sorted(found, key=lambda card: card.address)


def link_facts(device: Path) -> Facts:
    """The most that a PCI device's link can do."""
    return {
        "num_pcie_lanes_max": lambda: _lanes(read_number(device / "max_link_width")),
        "pcie_link_generation_max": lambda: _generation(read_text(device / "max_link_speed")),
    }


def link_sensors(machine: Machine, device: Path) -> Iterator[Sensor]:
    """Returns the sensors of the card's PCIe link."""
    width = machine.watch(device / "current_link_width")
    speed = machine.watch(device / "current_link_speed")
    yield gauge("num_pcie_lanes", lambda: _lanes(int(width())), SELDOM)
    yield gauge("pcie_link_generation", lambda: _generation(speed().decode()), SELDOM)


def _lanes(width: int) -> int:
    if not 0 < width <= 32:
        raise UnsupportedError("the link has no width")
    return width


def _generation(speed: str) -> int:
    try:
        return _GENERATIONS[float(speed.split()[0])]
    except (ValueError, LookupError):
        raise UnsupportedError(f"the link's speed is {speed.strip()!r}") from None
