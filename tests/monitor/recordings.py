"""Made-up recordings whose true figures are known."""

from polarmesh.monitor.recording import runs
from polarmesh.monitor.recording.model import DeviceInfo, RankInfo
from polarmesh.monitor.recording.rank_file import RankFile
from polarmesh.monitor.recording.recorder import Recorder
from polarmesh.monitor.summary import summarize

EPOCH = 1_800_000_000.0
POWER = "power_usage"
ENERGY = "power_total_energy_consumed"
BUSY = "compute_utilization"

# Each means something to YAML, HTML, rich, plotly, Jinja2 or a terminal.
AWKWARD_NAMES = [
    "</script><script>window.injected=1</script>",
    "<img src=x onerror='window.injected=1'>",
    '<a href="x">link</a><b>bold</b> &amp;',
    "<!--<script>",
    "%{y} {{ 7*7 }} $x^2$",
    "[bold red]x[/bold red] [/oops] :smile:",
    'a: b, "c" # [d] \\ *e &f',
    "no",
    "1e3",
    "null",
    "größe 測定",
]
CONTROL_NAME = "a\x1b[2J\n---\r\x00\x85\u202e\u2028b"


def begin(
    directory=None, *, rank=0, size=1, host="a", run="run", interval=0.1, offset=EPOCH, **more
):
    info = RankInfo(rank, size, host, "per_rank", interval, offset, run, **more)
    return Recorder(info, 0.0, directory)


def add_gpu(recorder, index=0, name="Test GPU"):
    host = recorder.info.host
    info = DeviceInfo(f"gpu_nvidia_device_0_{index}", host, f"GPU-{index}", {"name": name}, index)
    return recorder.add_device(info)


def add_cpu(recorder):
    return recorder.add_device(
        DeviceInfo("cpu_device", recorder.info.host, "cpu", {"num_cores": 4})
    )


def feed(recorder, device, values, start=0.0, end=10.0):
    """Samples `values(time)` at the recorder's interval, with both ends."""
    interval = recorder.info.interval
    for tick in range(round(start / interval), round(end / interval) + 1):
        time = round(tick * interval, 9)
        recorder.add_sample(device, time, values(time))


def steady(watts, busy=90):
    return lambda time: {POWER: watts, ENERGY: 5000 + watts * time, BUSY: busy}


def add_region(recorder, path, start, end):
    recorder.end_region(recorder.begin_region(path.split("/"), start), end)


def from_bytes(*ranks):
    return runs.join([RankFile(contents) for contents in ranks], [])


def job(*recorders, end=10.0):
    for recorder in recorders:
        recorder.close(end)
    return from_bytes(*(recorder.to_bytes() for recorder in recorders))


def summary_of(*recorders, end=10.0):
    return summarize(job(*recorders, end=end))


def one_gpu(values, end=10.0):
    recorder = begin()
    feed(recorder, add_gpu(recorder), values, end=end)
    return summary_of(recorder, end=end)


def record_everything(directory=None, rank=0, size=1):
    """Every kind of record. 8 s of a 200 W GPU with a counter, and of a 50 W CPU without one."""
    recorder = begin(directory, rank=rank, size=size, host=f"node{rank}", interval=0.5, title="All")
    cpu, gpu = add_cpu(recorder), add_gpu(recorder)

    def readings(time):
        hot = 2 < time <= 3
        return steady(200)(time) | {
            "memory_used": 2**30 + int(time) * 2**20,
            "temperature": None if time == 1 else 61.5,
            "throttle_reason": 0x20 if hot else 0x1,
            "throttle_reason_string": "SwThermalSlowdown" if hot else "GpuIdle",
        }

    for start, end in ((0, 4), (6, 10)):
        feed(recorder, gpu, readings, start, end)
        feed(recorder, cpu, lambda time: {POWER: 50, BUSY: 25}, start, end)
    recorder.add_event("warm", 1.0)
    add_region(recorder, "step", 1, 8)
    add_region(recorder, "step/optimizer", 2, 3)
    recorder.pause(4.0)
    recorder.resume(6.0)
    for step, loss in enumerate([5.5, 4.0, 3.25], 1):
        recorder.add_value("loss", float(step), loss, step)
    recorder.add_note("No fan was found.")
    recorder.align_clock(10.0, EPOCH)
    recorder.close(10.0)
    return recorder


def record_names(names, directory=None):
    """Uses each name for a GPU, an event, a region, a series and a note; the first also as host."""
    recorder = begin(directory, host=names[0], title=names[0])
    for number, name in enumerate(names):
        feed(recorder, add_gpu(recorder, number, name), steady(100), end=1)
        recorder.add_event(name, number / len(names))
        recorder.end_region(recorder.begin_region([name], number / len(names)), 1.0)
        recorder.add_value(name, 0.5, 1.0)
        recorder.add_note(name)
    recorder.close(1.0)
    return recorder
