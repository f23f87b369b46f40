"""Serves a host's newest readings to Prometheus.

One rank of a host listens. The others may sample some of its devices, and cannot always talk to
that rank, so each leaves its readings in a file in the host's temporary directory.
"""

import contextlib
import hashlib
import importlib.util
import json
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from polarmesh.errors import BackendUnavailableError
from polarmesh.monitor import metrics
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.sampling.latest import LatestSample

SHARE_SECONDS = 1.0
# A file that has not been renewed for this long is of a rank that was killed.
_STALE_SECONDS = 15.0
# Prometheus wants base units, named at the end.
_UNITS = {
    "W": ("_watts", 1.0),
    "B": ("_bytes", 1.0),
    "B/s": ("_bytes_per_second", 1.0),
    "MHz": ("_hertz", 1e6),
    "°C": ("_celsius", 1.0),
    "percentage": ("_ratio", 0.01),
}


def as_address(address: object) -> tuple[str, int]:
    """The host and port of "[HOST:]PORT". Raises if prometheus-client is missing."""
    found = re.fullmatch(r"(?:([^\s:/\[\]]+):|\[([^\s\]]+)\]:)?([0-9]{1,5})", str(address))
    if found is None or not 0 < int(found[3]) < 2**16:
        raise ValueError(
            f"prometheus must be PORT or HOST:PORT, such as 9400, 0.0.0.0:9400 or [::]:9400, "
            f"with a port from 1 to 65535, not {address!r}"
        )
    if importlib.util.find_spec("prometheus_client") is None:
        raise BackendUnavailableError(
            'serving Prometheus needs prometheus-client; run: pip install "prometheus-client>=0.20"'
        )
    return found[1] or found[2] or "127.0.0.1", int(found[3])


class Exporter:
    """One rank's part in its host's endpoint. What fails gives a warning, and the job goes on."""

    def __init__(
        self, address: tuple[str, int], host: str, devices: list[LatestSample], notices: Notices
    ) -> None:
        self._address, self._devices, self._notices = address, devices, notices
        key = hashlib.sha256(ascii((host, address)).encode()).hexdigest()[:16]
        self._folder = Path(tempfile.gettempdir(), f"polarmesh-{os.getuid()}-{key}")
        self._cleanup = contextlib.ExitStack()

    def serve(self) -> None:
        """Listen, in a thread."""
        from prometheus_client import CollectorRegistry, start_http_server

        (registry := CollectorRegistry()).register(self)
        host, port = self._address
        try:
            server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            self._notices.warn(
                f"Prometheus is not served on {host}:{port}: {getattr(error, 'strerror', error)}. "
                "Choose another port or address. The job and its recording go on."
            )
            return
        self._cleanup.callback(server.server_close)
        self._cleanup.callback(server.shutdown)

    def share(self) -> None:
        """Keep this rank's readings where the rank that listens finds them."""
        closed = threading.Event()
        thread = threading.Thread(target=self._keep_sharing, args=[closed], daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(closed.set)

    def close(self) -> None:
        """Free the port, or remove the file."""
        self._cleanup.close()

    def collect(self) -> Iterator[Any]:
        """What prometheus-client calls for each scrape."""
        from prometheus_client.core import Metric

        families: dict[str, Metric] = {}
        # Where several ranks sample a device, always the same one's readings are given.
        devices = {each["uuid"]: each for each in reversed([*self._readings(), *self._shared()])}
        for device in devices.values():
            labels = {key: device[key] for key in ("host", "device")}
            for name, kind, more, value in _series(device):
                text = name.replace("_", " ").capitalize()
                family = families.setdefault(name, Metric(f"polarmesh_{name}", text, kind))
                suffix = "_total" if kind == "counter" else ""
                family.add_sample(family.name + suffix, labels | more, value)
        yield from families.values()

    def _readings(self) -> list[dict[str, Any]]:
        return [
            {
                "host": _encodable(each.info.host),
                "device": each.label,
                "uuid": each.info.uuid,
                "model": _encodable(str(each.info.fixed.get("name", ""))),
                # During a pause, or while a driver hangs, only the energy so far is still true.
                "values": {
                    name: value
                    for name, value in each.values.items()
                    if name == metrics.ENERGY or time.monotonic() < each.current_until
                },
            }
            for each in self._devices
        ]

    def _shared(self) -> Iterator[dict[str, Any]]:
        for file in sorted(self._folder.glob("*.json")):
            with contextlib.suppress(OSError, ValueError):  # its rank may just have stopped
                status = file.stat()
                if status.st_uid == os.getuid() and time.time() - status.st_mtime < _STALE_SECONDS:
                    yield from json.loads(file.read_bytes())

    def _keep_sharing(self, closed: threading.Event) -> None:
        file = self._folder / f"{time.time_ns()}-{os.getpid()}.json"
        try:
            while not closed.is_set():
                self._folder.mkdir(0o700, exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # a rank that stopped removed it
                    with tempfile.NamedTemporaryFile("w", dir=self._folder, delete=False) as new:
                        json.dump(self._readings(), new)
                    os.replace(new.name, file)
                closed.wait(SHARE_SECONDS)
        except OSError as error:
            self._notices.warn(
                f"Prometheus does not get this rank's devices: cannot write in {self._folder} "
                f"({error.strerror}). Set TMPDIR to a directory that the host's ranks share."
            )
        with contextlib.suppress(OSError):  # the last rank to stop removes the folder
            file.unlink()
            self._folder.rmdir()


def _series(device: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, str], float]]:
    """Each one's name, type, further labels and value."""
    yield "device_info", "gauge", {key: device[key] for key in ("uuid", "model")}, 1.0
    for name, value in device["values"].items():
        metric = metrics.metric(name)
        suffix, scale = _UNITS.get(metric.unit, ("", 1.0))
        stem = name.removesuffix("_percentage")
        if name == metrics.ENERGY:
            yield "energy_joules", "counter", {}, value
        elif metric.category == "idle_states" and suffix:
            state = stem.removeprefix("idle_state_")
            yield "idle_state_ratio", "gauge", {"state": state}, value * scale
        # A count since the sample before means nothing to a scraper with a period of its own.
        elif metric.category != "idle_states" and name != "interrupts":
            yield stem + suffix, "gauge", {}, value * scale


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
