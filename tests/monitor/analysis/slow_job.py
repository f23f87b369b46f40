"""A job of three ranks, healthy and then with rank 1 slowed by 20%: `slow_job.py FOLDER`."""

import sys
import time
from pathlib import Path

import torch

import polarmesh as pm

with pm.init("gloo", timeout=120) as comm:
    for name, factor in (("healthy", 1.0), ("slowed", 1.2 if comm.rank == 1 else 1.0)):
        with pm.Sampler(comm, path=Path(sys.argv[1], name)) as sampler:
            for _ in range(30):
                with sampler.region("step"):
                    with sampler.region("compute"):
                        time.sleep(0.1 * factor)  # as a host does while its GPU works
                    with sampler.region("average"):
                        comm.all_reduce(torch.ones(8))
