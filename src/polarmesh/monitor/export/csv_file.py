"""The samples as CSV: a row for each device and sample."""

import csv
import itertools
import os

from polarmesh.monitor.export.stream import Stream
from polarmesh.monitor.files import replacing
from polarmesh.monitor.notices import printable


def write_csv(stream: Stream, file: str | os.PathLike[str]) -> None:
    """Replace `file`. Its columns are `time`, `host`, `device` and then the metrics."""
    names = [metric.name for metric in stream.metrics()]
    with replacing(file) as text:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(["time", "host", "device", *map(_inert, names)])
        for device, samples in stream.samples():
            who = [itertools.repeat(_inert(name)) for name in (device.info.host, device.name)]
            columns = [samples.listed(name, _inert) for name in names]
            writer.writerows(zip(samples.times.round(6).tolist(), *who, *columns, strict=False))


def _inert(text: str) -> str:
    """Puts the text on one line, behind an apostrophe if a spreadsheet would compute it."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
