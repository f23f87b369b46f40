"""The time and peak memory of `polarmesh report --csv` and `--trace`, on made-up recordings.

    python benchmarks/export_scaling.py     # 8 GPUs for 1 and for 10 hours; needs 3 GB of disk

Each figure is of the whole command, in a process of its own. Times are processor seconds. The exit
status is 1 if the longest run took a quarter more memory than the shortest.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from report_scaling import record_host


def export(directory, option):
    """Processor seconds, peak megabytes of memory, and megabytes written."""
    file = directory / "export"
    command = [sys.executable, "-m", "polarmesh", "report", directory, option, file]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        _, status, used = os.wait4(process.pid, 0)
        if status:
            sys.exit(process.stderr.read())
    size = file.stat().st_size
    file.unlink()
    megabytes = used.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return used.ru_utime + used.ru_stime, megabytes, size / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--hours", type=float, nargs="+", default=[1, 10])
    options = parser.parse_args()
    memory = {"--csv": [], "--trace": []}
    print("     samples   export      time    memory       file")
    for hours in sorted(options.hours):
        with tempfile.TemporaryDirectory() as scratch:
            record_host(scratch, 0, 1, options.devices, hours * 3600, 0.1, steps=True)
            for option, peaks in memory.items():
                seconds, megabytes, size = export(Path(scratch), option)
                peaks.append(megabytes)
                print(
                    f"{round(hours * 36_000) * options.devices:12,} {option:>8} {seconds:7.1f} s "
                    f"{megabytes:6.0f} MB {size:7,.0f} MB",
                    flush=True,
                )
    return int(any(peaks[-1] > 1.25 * peaks[0] for peaks in memory.values()))


if __name__ == "__main__":
    sys.exit(main())
