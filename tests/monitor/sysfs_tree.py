"""A tree laid out as the kernel's, for POLARMESH_SYSROOT."""

import os
from pathlib import Path

RAPL_RANGE = 262_143_328_850


def write(path, value):
    """Change a file as the kernel would: in place, and never empty for a moment."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(descriptor, f"{value}\n".ljust(20).encode())
    os.close(descriptor)


class Tree:
    def __init__(self, root):
        self.root, self.sys = Path(root), Path(root, "sys")
        self.sys.mkdir(parents=True)
        self._cards = 0

    def fill(self, folder, files):
        for name, value in files.items():
            write(self.sys / folder / name, value)
        return self.sys / folder

    def rapl(self, zone, name, microjoules=0):
        """Add a zone such as "intel-rapl:0:1", and return its counter's file."""
        parent = zone.rpartition(":")[0] if zone.count(":") == 2 else ""
        files = {"name": name, "energy_uj": microjoules, "max_energy_range_uj": RAPL_RANGE}
        files["constraint_0_power_limit_uw"] = 150_000_000
        folder = self.fill(Path("class/powercap", parent, zone), files)
        if parent:
            (self.sys / "class/powercap" / zone).symlink_to(folder)
        return folder / "energy_uj"

    def card(self, address, vendor, files, card_files=(), allowed=True):
        """Add a GPU, and return the folder of its PCI device."""
        node = f"renderD{128 + self._cards}"
        link = {"current_link_width": 8, "current_link_speed": "16.0 GT/s PCIe"}
        link |= {"max_link_width": 16, "max_link_speed": "32.0 GT/s PCIe"}
        common = {"vendor": vendor, "device": "0x1234", f"drm/{node}/dev": "226:128", **link}
        device = self.fill(f"bus/pci/devices/{address}", common | files)
        folder = self.fill(f"class/drm/card{self._cards}", {"dev": "226:0", **dict(card_files)})
        (folder / "device").symlink_to(device)
        (self.sys / f"class/drm/card{self._cards}-DP-1").mkdir()
        if allowed:
            write(self.root / "dev/dri" / node, "")
        self._cards += 1
        return device
