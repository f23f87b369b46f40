"""Tells whether a YAML file from polarmesh has lost its end. Cut after a line, it still parses.

What polarmesh adds to a device ends with `whole: true`, and says how many `devices_after` it the
file holds. Files of release 0.1.0 lack both, so there only a missing part of a device shows.
"""

from typing import Any

from polarmesh.monitor.hws.dump import OUR_VERSIONS
from polarmesh.monitor.hws.values import YamlNode


class Truncation:
    """Is shown each document in turn. `found` says whether the file may not end there."""

    def __init__(self) -> None:
        self.found = False
        self._ranks: set[str] = set()

    def trim(self, document: dict[str, Any]) -> None:
        """Remove from `document` what a cut has left unfinished; that may be all of it."""
        samplers = sorted((k for k in document if k.startswith("sampler_")), key=_by_number)
        devices = [document[key] for key in samplers]
        if "device_identification" in document or "polarmesh" in document:
            devices.append(document)
        for device in devices:
            if isinstance(device, dict) and not self._is_usable(device):
                if device is not document:
                    del document[samplers[-1]]
                elif "rank" in document:
                    del document["polarmesh"]
                else:
                    document.clear()
                return

    def _is_usable(self, device: dict[str, Any]) -> bool:
        added = device.get("polarmesh")
        if not isinstance(added, dict) or "complete" not in added:
            ours = "polarmesh" in device or device.get("version") in OUR_VERSIONS
            self.found = ours or ("version" not in device and self.found)
            if self.found and not self._ranks and _lacks_only_ours(added):
                device.pop("polarmesh", None)  # what is left reads as a device from hws
            return not (self.found and self._ranks)
        rank = str([added.get(key) for key in ("run", "rank", "unix_time")])
        has_marks, self.found = rank not in self._ranks, False
        self._ranks.add(rank)
        for key, last in (("regions", "ends"), ("series", "steps")):
            entries = added.get(key)
            if isinstance(entries, list) and entries and last not in YamlNode(entries[-1], key):
                entries.pop()
            elif not has_marks or entries is not None:
                continue
            added[key], self.found = entries or [], True
        if "rank" in device and "names" not in YamlNode(added.get("events"), "events"):
            self.found = True  # a rank without devices has its events here
            return False
        if "devices_after" in added:
            self.found |= "whole" not in added or added["devices_after"] != "0"
        return True


def _lacks_only_ours(added: Any) -> bool:
    """Returns False for a later format, so that it is refused for its version."""
    return not isinstance(added, dict) or added.get("format_version") == "1"


def _by_number(key: str) -> tuple[int, str]:
    return len(key), key
