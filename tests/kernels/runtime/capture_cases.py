"""Captures beside other threads, and captures that fail. A fault here can abort the process."""

import itertools
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from optim_helpers import parameters, run

import polarmesh as pm
from polarmesh.kernels.runtime.graphs import Replay

DEVICE = torch.device("cuda", 0)


def first_steps():
    params = parameters((64, 64), (64, 256), (256, 64), (64,), device=DEVICE)
    run(pm.Muon(params, backend="triton"), params, 3)
    return params


def prefetch(done):
    # Every stream of torch's pool, so that a capture on any of them would meet this thread.
    streams = [torch.cuda.Stream(priority=-(k % 2)) for k in range(64)]
    for count, stream in enumerate(itertools.cycle(streams)):
        batch = torch.full((4096,), float(count)).pin_memory()
        with torch.cuda.stream(stream):
            arrived = batch.to(DEVICE, non_blocking=True)
            arrived += 0 * torch.rand_like(arrived)  # as augmentation draws random numbers
            assert torch.equal(arrived.cpu(), batch)
        if done.is_set():
            return count
    return None


def beside_a_prefetcher():
    warnings.filterwarnings("error", "capturing a CUDA graph failed")
    expected, done = first_steps(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        prefetcher = pool.submit(prefetch, done)
        try:
            for _ in range(40):
                assert all(map(torch.equal, first_steps(), expected))
        finally:
            done.set()
    assert prefetcher.result() > 40


def a_failed_capture_falls_back():
    total, seen = torch.zeros((), device=DEVICE), []
    replay = Replay([[[lambda: total.add_(1), lambda: seen.append(total.item())]]], DEVICE)
    replay()
    with pytest.warns(RuntimeWarning, match="launched one by one"):
        replay()
    replay()
    assert seen == [1, 2, 3]
    torch.cuda.empty_cache()
    assert torch.randn(4, device=DEVICE).any()
    assert all(map(torch.equal, first_steps(), first_steps()))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
