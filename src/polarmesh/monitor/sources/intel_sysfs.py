"""Intel GPUs through the files of the i915 and xe drivers, which need no library."""

from collections.abc import Iterator

from polarmesh.monitor.metrics import THROTTLED
from polarmesh.monitor.sources import drm, hwmon
from polarmesh.monitor.sources.counters import energy_and_power
from polarmesh.monitor.sources.device import Facts, LiveDevice, Sensor, gauge
from polarmesh.monitor.sources.machine import Machine, entries, read_number, read_text

_VENDOR = 0x8086


def gpus(machine: Machine) -> list["IntelSysfsGpu"]:
    """Lists the GPUs as Level Zero does: cards in bus order, then the integrated GPU."""
    cards = sorted(drm.cards(machine, _VENDOR), key=_is_integrated)
    return [IntelSysfsGpu(card, index, machine) for index, card in enumerate(cards)]


def _is_integrated(card: drm.Card) -> bool:
    return card.address == "0000:00:02.0"


class IntelSysfsGpu(LiveDevice):
    """Level Zero's `index`-th card."""

    def __init__(self, card: drm.Card, index: int, machine: Machine) -> None:
        self._device, self._machine = card.device, machine
        # An integrated GPU has no such chip: its energy is part of the CPU's.
        chips = hwmon.chips(card.device / "hwmon", ("i915", "xe"))
        self._chip = chips[0] if chips else card.device / "hwmon"
        self.index = index
        self.identification = f"gpu_intel_device_{index}"
        self.uuid = f"PCI-{card.address}"
        if (xe := card.device / "tile0/gt0/freq0").is_dir():
            self.tiles = len(entries(card.device, r"tile\d+"))
            clocks = [xe / f"{name}_freq" for name in ("act", "rpn", "rp0")]
            self._throttle = xe / "throttle/status"
        else:
            self.tiles = 1 if _is_integrated(card) else len(entries(card.folder / "gt", r"gt\d+"))
            clocks = [card.folder / f"gt_{name}_freq_mhz" for name in ("act", "RPn", "RP0")]
            self._throttle = card.folder / "gt/gt0/throttle_reason_status"
        self._clock, self._lowest_clock, self._highest_clock = clocks

    def facts(self) -> Facts:
        """What the driver's files tell once."""
        chip = self._chip

        def limit(item: str) -> float | None:
            return read_number(entries(chip, rf"power\d+_{item}")[0]) / 1e6 or None

        return {
            "name": lambda: f"Intel GPU {read_text(self._device / 'device')}",
            "vendor_id": lambda: "Intel",
            "byte_order": lambda: "Little Endian",
            "clock_frequency_min": lambda: read_number(self._lowest_clock),
            "clock_frequency_max": lambda: read_number(self._highest_clock),
            "power_management_limit": lambda: limit("rated_max"),
            "power_enforced_limit": lambda: limit("max"),
            "power_measurement_type": lambda: (
                "average" if hwmon.channel(chip, "energy", "") else None
            ),
            **drm.link_facts(self._device),
            "num_fans": lambda: len(entries(chip, r"fan\d+_input")) or None,
        }

    def sensors(self, categories: frozenset[str]) -> Iterator[Sensor]:
        """Where xe counts both the card's energy and its package's, the card's holds the other."""
        chip, number = self._chip, self._machine.watch_number
        if counter := hwmon.channel(chip, "energy", "card", ""):
            yield from energy_and_power(number(counter, 1e-6))
        yield gauge("clock_frequency", number(self._clock))
        yield gauge(THROTTLED, number(self._throttle))
        yield from drm.link_sensors(self._machine, self._device)
        if path := hwmon.channel(chip, "temp", "pkg", ""):
            yield gauge("temperature", number(path, 1e-3))
        if path := hwmon.channel(chip, "temp", "vram"):
            yield gauge("memory_temperature", number(path, 1e-3))
