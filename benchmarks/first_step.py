"""How long the first step takes on a GPU, with an empty Triton cache and then with a full one.

    python benchmarks/first_step.py --set gpt2 --ranks 1 6

The ranks are new processes that share one cache and one GPU, and each steps a whole model. They
start the step together, and the slowest one's time is printed. torch has set CUDA up by then.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor


def first_step(model, cache, barrier):
    os.environ["TRITON_CACHE_DIR"] = cache
    import torch
    import triton

    import polarmesh as pm
    from polarmesh.bench.muon.shapes import parameter_shapes

    hits = []
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    params = [torch.randn(shape, device="cuda") for shape in parameter_shapes(model)]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = pm.Muon(params, backend="triton")
    torch.cuda.synchronize()
    barrier.wait(120)
    started = time.perf_counter()
    optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - started, hits.count(False), len(hits)


def measure(model, ranks, cache):
    """The slowest rank's seconds, all ranks' compilations, and the kernels that each needs."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(ranks, context) as pool:
        barrier = manager.Barrier(ranks)
        jobs = [pool.submit(first_step, model, cache, barrier) for _ in range(ranks)]
        seconds, compiled, kernels = zip(*(job.result() for job in jobs), strict=True)
    return max(seconds), sum(compiled), max(kernels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--set", default="gpt2", help="a set of `polarmesh bench step`")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 6])
    arguments = parser.parse_args()
    for ranks in arguments.ranks:
        with tempfile.TemporaryDirectory() as cache:
            for state in "empty", "full":
                seconds, compiled, kernels = measure(arguments.set, ranks, cache)
                print(
                    f"{arguments.set}, ranks: {ranks}, {state} cache: {seconds:.1f} s, "
                    f"{compiled} compilations for {kernels} kernels"
                )


if __name__ == "__main__":
    main()
