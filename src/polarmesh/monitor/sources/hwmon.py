"""Finds sensors in the kernel's hwmon interface."""

from collections.abc import Collection, Iterable
from pathlib import Path

from polarmesh.monitor.sources.machine import entries, read_text


def chips(folder: Path, drivers: Collection[str]) -> list[Path]:
    """The chips under `folder` that one of `drivers` runs."""
    return [chip for chip in entries(folder, r"hwmon\d+") if read_text(chip / "name") in drivers]


def channels(chip: Path, kind: str, label: str) -> list[Path]:
    """The inputs of a `kind`, such as "temp", whose label starts with `label`."""
    inputs = entries(chip, rf"{kind}\d+_input")
    return [path for path in inputs if read_text(sibling(path, "label")).startswith(label)]


def channel(chip: Path, kind: str, *labels: str) -> Path | None:
    """The first input with the first of `labels` that any has."""
    return next((path for label in labels for path in channels(chip, kind, label)), None)


def sibling(path: Path, item: str) -> Path:
    """Another file of the same channel, such as `temp1_crit` for `temp1_input`."""
    return path.with_name(f"{path.name.partition('_')[0]}_{item}")


def critical_temperatures(inputs: Iterable[Path | None]) -> list[float]:
    """The limits in °C of those of `inputs` that have one."""
    texts = (read_text(sibling(path, "crit")) for path in inputs if path is not None)
    return [int(text) / 1e3 for text in texts if text.isdecimal()]
