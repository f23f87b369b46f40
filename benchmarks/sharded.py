"""Times the "gram" back end beside cuSolverMp, on one rank of one GPU, in bf16.

One rank has nothing to add up, so "gram" is `orthogonalize` there. The row "as on several ranks"
forces all that it does with peers, the packed triangles and their all-reduce included.
"""

from functools import partial
from unittest import mock

import torch

import polarmesh as pm
from polarmesh.bench.muon import measure
from polarmesh.ortho.planning.planner import kernel_plan
from polarmesh.ortho.sharded import api
from polarmesh.ortho.sharded.cusolvermp.steps import triples_for
from polarmesh.ortho.sharded.distribution import Distribution


def with_peers(x, comm, schedule):
    with mock.patch.object(Distribution, "sharing", (0,)):
        return api.share(x[None], comm, 2, (x.shape[1],), schedule, "gram")[0]


def main():
    with pm.init("nccl") as comm:
        for shape in (4096, 14336), (4096, 4096):
            x = torch.randn(shape, device=comm.device).bfloat16()
            polar = measure.polar_factor(x.double())
            call = partial(pm.orthogonalize_sharded, x, comm, 1)
            rows = {
                "cusolvermp": (partial(call, backend="cusolvermp"), triples_for("default", x.dtype))
            }
            for name in "default", "polar_express":
                schedule = pm.Schedule.named(name)
                steps = sum(kernel_plan(schedule, shape).passes, ())
                rows[f"gram, {name}"] = partial(call, name, "gram"), steps
                if name == "default":
                    rows["gram, as on several ranks"] = (
                        partial(with_peers, x, comm, schedule),
                        steps,
                    )
            calls = [function for function, _ in rows.values()]
            for function in calls * 3:
                function()
            times = measure.median_seconds(calls, comm.device, rounds=7)
            for (name, (function, steps)), time in zip(rows.items(), times, strict=True):
                result, exact = function(), pm.orthogonalize(x.double(), steps)
                print(
                    f"{shape} {name:26} {1e3 * time:6.2f} ms {times[0] / time:5.2f}x  rounding "
                    f"{measure.relative_error(result, exact):.4f}  to polar "
                    f"{measure.relative_error(result, polar):.3f}"
                )


if __name__ == "__main__":
    main()
