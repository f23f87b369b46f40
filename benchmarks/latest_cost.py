"""What `Sampler.latest()` costs with 8 made-up GPUs, at the start of a run and late in one.

    python benchmarks/latest_cost.py

Each GPU has 30 metrics, more than an H100. The exit status is 1 if a median is 100 µs or more.
"""

import argparse
import random
import statistics
import sys
import time

import polarmesh as pm
from polarmesh.monitor import metrics, sources
from polarmesh.monitor.sources.device import LiveDevice, Sensor

NUMBERS = [name for name, each in metrics.METRICS.items() if each.unit not in ("string", "J")][:29]


class MadeUpGpu(LiveDevice):
    def __init__(self, index):
        self.index, self.identification, self.uuid = index, f"gpu_device_{index}", f"GPU-{index}"

    def facts(self):
        return {}

    def sensors(self, categories):
        yield Sensor((metrics.ENERGY,), lambda: {metrics.ENERGY: 300 * time.monotonic()})
        yield Sensor(tuple(NUMBERS), lambda: {name: random.random() for name in NUMBERS})


def median_microseconds(call):
    times = []
    for _ in range(2000):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1e6 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--regions", type=int, default=100_000)
    regions = parser.parse_args().regions
    sources.SOURCES.clear()
    sources.SOURCES["made-up"] = lambda machine: [MadeUpGpu(index) for index in range(8)]
    with pm.Sampler(interval=0.01) as sampler:
        early = median_microseconds(sampler.latest)
        for _ in range(regions):
            with sampler.region("step"):
                pass
        late = median_microseconds(sampler.latest)
        print(f"{len(sampler.latest())} readings of 8 devices")
    print(f"latest(): {early:.1f} µs at the start, {late:.1f} µs after {regions:,} regions")
    return int(max(early, late) >= 100)


if __name__ == "__main__":
    sys.exit(main())
