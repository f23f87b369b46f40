"""Gives the strings of a parsed YAML document their types, and finds a device's metrics in it."""

import math
from typing import Any

import numpy as np

from polarmesh.monitor import metrics
from polarmesh.monitor.hws.parser import Quoted
from polarmesh.monitor.metrics import Metric
from polarmesh.monitor.recording.model import Column, Fixed, Floats

_WORDS = {
    "true": 1.0,
    "false": 0.0,
    ".nan": math.nan,
    ".inf": math.inf,
    "+.inf": math.inf,
    "-.inf": -math.inf,
}
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_NOT_CATEGORIES = ("events", "sampling_interval", "time_points", "polarmesh")
# Reports compute with these, so each must be a list of numbers in its usual unit.
_COMPUTED = (metrics.POWER, metrics.ENERGY, metrics.UTILIZATION, metrics.MEMORY)


class YamlNode:
    """A part of a document. Asking it for the wrong type raises a ValueError that says where."""

    def __init__(self, value: Any, where: str) -> None:
        self.value, self.where = value, where

    def __contains__(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def __getitem__(self, key: str) -> "YamlNode":
        where = f"{self.where}.{key}".lstrip(".")
        if key not in self:
            raise ValueError(f"{where!r} is missing")
        return YamlNode(self.value[key], where)

    def names(self) -> list[str]:
        """A mapping's keys; anything else has none."""
        return list(self.value) if isinstance(self.value, dict) else []

    def items(self) -> list["YamlNode"]:
        """Reads this node as a list."""
        return [YamlNode(item, f"{self.where}[{n}]") for n, item in enumerate(self._list())]

    def text(self) -> str:
        """Reads this node as a scalar, just as it was written."""
        if isinstance(self.value, list | dict):
            raise ValueError(f"{self.where!r} is not a single value")
        return str(self.value or "")

    def texts(self) -> list[str]:
        """Reads this node as a list of scalars."""
        return [item.text() for item in self.items()]

    def number(self) -> float:
        """A scalar's number; NaN for null."""
        text = self.text().lower()
        try:
            return _WORDS[text] if text in _WORDS else float(text or "nan")
        except ValueError:
            raise ValueError(f"{self.where!r} is {self.text()[:40]!r}, not a number") from None

    def whole(self) -> int:
        """Reads this node as a count."""
        number = self.number()
        if not (0 <= number < 2**53 and number.is_integer()):
            raise ValueError(f"{self.where!r} is {self.text()[:40]!r}, not a whole number")
        return int(number)

    def numbers(self) -> Floats:
        """Reads this node as a list of numbers."""
        try:
            return np.array(list(map(float, self._list())))
        except (ValueError, TypeError):
            return np.array([item.number() for item in self.items()])

    def times(self) -> Floats:
        """A list of numbers of which none is missing or absurd."""
        times = self.numbers()
        if not (np.abs(times) < 1e15).all():
            raise ValueError(f"{self.where!r} holds something that is not a time")
        return times

    def seconds(self, scalar: bool = False) -> Floats:
        """The times of a `{unit, values}`."""
        unit, values = self["unit"].text() if "unit" in self else "s", self["values"]
        if unit not in _SECONDS:
            raise ValueError(f"{self.where!r} is in {unit[:40]!r}, not in s or ms")
        return (YamlNode([values.value], values.where) if scalar else values).times() * _SECONDS[
            unit
        ]

    def _list(self) -> list[Any]:
        if not isinstance(self.value, list):
            raise ValueError(f"{self.where!r} is not a list")
        return self.value


def read_metrics(
    device: YamlNode, count: int, *, from_hws: bool
) -> tuple[dict[str, Fixed], dict[str, Metric], dict[str, Column]]:
    """A device's fixed values, their metrics, and its columns of `count` samples."""
    fixed, fixed_metrics, columns = {}, {}, {}
    categories = [device[key] for key in device.names() if key not in _NOT_CATEGORIES]
    for category in categories:
        for name in category.names():
            entry = category[name]
            if name not in _COMPUTED and "values" not in entry:
                continue
            unit = entry["unit"].text() if "unit" in entry else ""
            metric, values = Metric(name, category.where.rpartition(".")[2], unit), entry["values"]
            if name in _COMPUTED:
                _check_computed(metric, values, count)
            if _is_sampled(name, values, count):
                if (column := _column(metric, values, count)) is not None:
                    columns[name] = column
            elif (value := _fixed(values, unit)) is not None:
                fixed[name], fixed_metrics[name] = value, metric
    if from_hws:
        _mend(columns)
        # hws has no counter for a CPU: it integrates turbostat's power.
        if device["device_identification"].text().startswith("cpu") and metrics.ENERGY in columns:
            fixed[metrics.ENERGY_SOURCE] = metrics.INTEGRATED
            fixed_metrics[metrics.ENERGY_SOURCE] = metrics.metric(metrics.ENERGY_SOURCE)
    return fixed, fixed_metrics, columns


def _check_computed(metric: Metric, values: YamlNode, count: int) -> None:
    expected = metrics.metric(metric.name).unit
    if metric.unit not in (expected, "") and (metric.unit, expected) != ("%", "percentage"):
        raise ValueError(f"{values.where!r} is in {metric.unit[:40]!r}, not in {expected}")
    if abs((found := len(values.numbers())) - count) > 1 and found:
        raise ValueError(f"{values.where!r} has {found} values for {count} time points")


def _is_sampled(name: str, values: YamlNode, count: int) -> bool:
    # A few fixed values are lists too, and may be as long as the samples by chance.
    if not isinstance(values.value, list) or name == "flags" or name.startswith("available_"):
        return False
    return abs(len(values.value) - count) <= 1


def _column(metric: Metric, values: YamlNode, count: int) -> Column | None:
    texts = None
    try:
        if metric.unit == "string" and any(isinstance(item, Quoted) for item in values.value):
            raise ValueError
        numbers = values.numbers()
    except ValueError:
        codes: dict[str, int] = {}
        numbers = np.array(
            [
                math.nan if item.value is None else codes.setdefault(item.text(), len(codes))
                for item in values.items()
            ],
            dtype=float,
        )
        texts = tuple(codes)
    numbers = np.append(numbers, np.nan)[:count]
    numbers[np.isinf(numbers)] = np.nan
    return None if np.isnan(numbers).all() else Column(metric, numbers, texts)


def _fixed(values: YamlNode, unit: str) -> Any:
    """Returns None for a table, such as the clocks for each memory clock. No report uses it."""
    if values.value is None or values.value == [] or isinstance(values.value, dict):
        return None
    if isinstance(values.value, list):
        return [_fixed(item, unit) for item in values.items() if isinstance(item.value, str)]
    if unit == "string" or isinstance(values.value, Quoted):
        return values.text()
    try:
        number = values.number()
    except ValueError:
        return values.text()
    return number == 1 if unit == "bool" else int(number) if number.is_integer() else number


def _mend(columns: dict[str, Column]) -> None:
    """Undo hws's habits: a failed read stored as 0, and Intel's memory given by module."""
    for name in (metrics.POWER, "temperature"):
        if name in columns and columns[name].texts is None:
            values = columns[name].values
            values[values == 0] = np.nan
    if metrics.ENERGY in columns:
        values = columns[metrics.ENERGY].values
        # The first reading is subtracted from that 0, in signed or in unsigned numbers.
        values[(values < 0) | (values > 1e13)] = np.nan
        values[(values == 0) & (np.fmax.accumulate(values) > 0)] = np.nan
    modules = [
        column.values
        for name, column in columns.items()
        if name.endswith("_memory_used") and not name.startswith("swap") and column.texts is None
    ]
    if modules and metrics.MEMORY not in columns:
        columns[metrics.MEMORY] = Column(metrics.metric(metrics.MEMORY), np.sum(modules, axis=0))
