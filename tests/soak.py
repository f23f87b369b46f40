"""Repeats one piece of work, and prints what the process holds once it is warm and at the end."""

import gc
import json
import sys

import multirank
import psutil
import torch

import polarmesh as pm


def holdings():
    gc.collect()
    process = psutil.Process()
    return {
        "bytes": process.memory_info().rss,
        "python_blocks": sys.getallocatedblocks(),
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
    }


def repeat(work, times):
    for number in range(times):
        if number == times // 5:
            warm = holdings()
        work(number)
    # One write, since mpiexec would mix the pieces of two lines.
    sys.stdout.write(json.dumps({"warm": warm, "end": holdings()}) + "\n")


def steps(times):
    model = torch.nn.Linear(16, 16)
    with pm.init(multirank.backend(), timeout=120.0, device="cpu") as comm:
        optimizer = pm.Muon(model.parameters(), comm=comm)
        sampler = pm.Sampler(comm, interval=0.02, path="run")

        def step(number):
            with sampler.region("step"):
                loss = model(torch.randn(4, 16)).square().mean()
                loss.backward()
                averager.finish()
                optimizer.step()
                optimizer.zero_grad()
            sampler.add_value("loss", loss.item(), number)
            if number % 100 == 99:  # or up to half a second of records would count as held
                sampler._recorder.flush()

        with pm.GradientAverager(model, comm) as averager, sampler:
            repeat(step, times)
    (region,) = sampler.summary().regions
    assert region.calls == times
    assert region.utilization_percent is not None, "nothing was sampled"


def cycles(times):
    def cycle(number):
        with pm.init(multirank.backend(), timeout=120.0, device="cpu") as comm:
            # Asynchronous, so that the communicator starts its background thread.
            total = comm.all_reduce(torch.tensor([number]), async_op=True).wait()
            assert total == number * comm.size

    repeat(cycle, times)


if __name__ == "__main__":
    {"steps": steps, "cycles": cycles}[sys.argv[1]](int(sys.argv[2]))
