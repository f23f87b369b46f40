"""How the report's time grows with the samples, on made-up recordings.

    python benchmarks/report_scaling.py                  # 8 GPUs for 0.1, 1 and 10 hours
    python benchmarks/report_scaling.py --devices 64 --hours 24 --interval 1 --keep build/day

Times are the processor seconds of loading, summing up and writing the page, without imports; each
is the median of the rounds, which take the sizes in turn. The exit status is 1 if a time grew more
than the samples did.
"""

import argparse
import itertools
import math
import random
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from polarmesh.monitor import loading, summary
from polarmesh.monitor.recording.model import DeviceInfo, RankInfo
from polarmesh.monitor.recording.recorder import FLUSH_SECONDS, Recorder
from polarmesh.monitor.report import page

GPUS_A_HOST = 8
IDLE_GPU, HOT_GPU = 5, 2


def record_host(directory, host, hosts, gpus, seconds, interval, steps=False):
    """Training with a checkpoint now and then. On the last host one GPU idles and one overheats.

    With `steps`, every other interval is a region too.
    """
    noise = random.Random(host).random
    info = RankInfo(
        host, hosts, f"node{host}", "whole_node", interval, 1.8e9, "made-up", "Made-up job"
    )
    recorder = Recorder(info, 0.0, directory)
    for gpu in range(gpus):
        fixed = {"name": "Made-up GPU"}
        recorder.add_device(
            DeviceInfo(f"gpu_nvidia_device_0_{gpu}", info.host, f"GPU-{gpu}", fixed, gpu)
        )
    joules, region, phase = [0.0] * gpus, None, None
    for tick in range(round(seconds / interval) + 1):
        now = tick * interval
        saving = now / seconds * 6 % 1 > 0.96
        if phase != saving:
            if region is not None:
                recorder.end_region(region, now)
            region, phase = (
                recorder.begin_region(["checkpoint" if saving else "training"], now),
                saving,
            )
        for gpu in range(gpus):
            idle = saving or (host, gpu) == (hosts - 1, IDLE_GPU)
            hot = (host, gpu) == (hosts - 1, HOT_GPU) and now > seconds / 2 and not saving
            watts = 80 + 5 * noise() if idle else (470 if hot else 580 + 4 * gpu) + 60 * noise()
            values = {
                "power_usage": watts,
                "power_total_energy_consumed": joules[gpu],
                "compute_utilization": 0 if idle else 92 + 8 * noise(),
                "memory_used": (60 + gpu) * 2**30,
                "clock_frequency": 1300 + 100 * noise() if hot else 1980,
                "throttle_reason": 0x20 if hot else 0,
                "temperature": (88 if hot else 40 if idle else 64 + host) + 2 * noise(),
                "tensor_activity": 0 if idle else 50 + 10 * noise(),
            }
            recorder.add_sample(gpu, now, values)
            joules[gpu] += watts * interval  # it draws this until the next sample
        if steps and tick % 2 == 0:
            path = ["checkpoint" if saving else "training", "step"]
            recorder.end_region(recorder.begin_region(path, now), now + 0.9 * interval)
        if host == 0 and tick % 10 == 0:
            recorder.add_value(
                "loss", now, 2 + 3 * math.exp(-8 * now / seconds) + noise() / 8, tick
            )
        if tick % max(1, round(FLUSH_SECONDS / interval)) == 0:
            recorder.flush()  # as often as in real time, so that the file has as many frames
    recorder.close(seconds)


def report(directory):
    began = time.process_time()
    recording = loading.load(directory)
    figures = summary.summarize(recording)
    str(figures)
    terminal = time.process_time() - began
    page.write_page(recording, directory / "report.html", figures)
    return terminal, time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=8)
    parser.add_argument("--hours", type=float, nargs="+", default=[0.1, 1, 10])
    parser.add_argument("--interval", type=float, default=0.1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="keep the recordings and pages here")
    options = parser.parse_args()
    hosts = math.ceil(options.devices / GPUS_A_HOST)
    with tempfile.TemporaryDirectory() as scratch:
        directories = {
            h: (options.keep or Path(scratch)) / f"{h:g}h" for h in sorted(options.hours)
        }
        for (hours, directory), host in itertools.product(directories.items(), range(hosts)):
            gpus = min(GPUS_A_HOST, options.devices - host * GPUS_A_HOST)
            record_host(directory, host, hosts, gpus, hours * 3600, options.interval)
        import jinja2, plotly.offline  # noqa: E401, F401, I001

        rounds = [{h: report(d) for h, d in directories.items()} for _ in range(options.rounds)]
        print("     samples  recording  terminal  with page      page")
        medians = {}
        for hours, directory in directories.items():
            medians[hours] = [statistics.median(r[hours][part] for r in rounds) for part in (0, 1)]
            size = sum(file.stat().st_size for file in directory.glob("*.pmrec")) / 1e6
            print(
                f"{round(hours * 3600 / options.interval) * options.devices:12,} {size:7.1f} MB "
                f"{medians[hours][0]:7.3f} s {medians[hours][1]:8.3f} s "
                f"{(directory / 'report.html').stat().st_size / 1e6:6.1f} MB"
            )
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:,.0f} MB")
    linear = True
    for small, large in itertools.pairwise(medians):
        terminal, whole = (b / a for a, b in zip(medians[small], medians[large], strict=True))
        print(f"{large / small:g}x the samples: terminal {terminal:.1f}x, with page {whole:.1f}x")
        linear &= max(terminal, whole) <= large / small
    return 0 if linear else 1


if __name__ == "__main__":
    sys.exit(main())
