"""A step over several buckets is the step over one."""

import math

import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm
from polarmesh.optim.planning import buckets

SHAPES = (8, 16), (8,), (32, 16), (8, 16)
OPTIONS = {
    "plain": {},
    "clipped": {"rule": "normuon", "max_grad_norm": 1.0},
    "exchanged": {"rule": "dion2", "max_grad_norm": 1.0},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_buckets_change_no_result_and_share_their_scratch_memory(path, options, monkeypatch):
    results, found = [], []
    for most in buckets.MAX_BUCKET_WEIGHTS, 200:
        monkeypatch.setattr(buckets, "MAX_BUCKET_WEIGHTS", most)
        params = parameters(*SHAPES, device=path.device)
        start = torch.cat([param.detach().flatten() for param in params])
        common = {"schedule": [(1.5, -0.5, 0.0)], "backend": path.backend, "track_stats": True}
        optimizer = pm.Muon(params, 0.1, **common, **OPTIONS[options])
        for step in range(3):
            give_gradients(params, step)
            if step == 0:  # The largest matrix joins later, and the scratch memory grows.
                params[2].grad, params[3].grad[0, 0] = None, math.inf
            optimizer.step()
        results.append(torch.cat([param.detach().flatten() for param in params]) - start)
        found.append((optimizer.stats(), float(optimizer.grad_norm)))
        assert optimizer.skipped_steps() == {"group0.param3": 1}
    assert error(*results) < 1e-5
    assert found[1][1] == pytest.approx(found[0][1])
    for name, stats in found[0][0].items():
        assert found[1][0][name] == pytest.approx(stats, rel=1e-4)

    (plan,) = optimizer._runtime.cache.plans.values()
    assert [each.plan.bucket.indices for each in plan.buckets] == [[0, 1], [2], [3]]
    if path.backend == "triton" and options != "exchanged":
        assert all(each.fused._local._workspace is plan.scratch.tensor for each in plan.buckets)


def test_huge_embeddings_are_offloaded_far_apart_and_clipped_as_ever(monkeypatch):
    monkeypatch.setattr(buckets, "OFFLOADED_BUCKET_WEIGHTS", 130)
    moved = []
    for offload in None, "state":
        params = parameters((8, 16), (2, 8, 8), (16, 8), (4, 32), (200,), (300,))
        optimizer = pm.Muon(params, 0.1, max_grad_norm=1.0, offload=offload)
        moved.append([*run(optimizer, params, 2), optimizer.grad_norm])
    torch.testing.assert_close(*moved, rtol=1e-4, atol=1e-6)
    (plan,) = optimizer._runtime.cache.plans.values()
    assert [each.plan.bucket.indices for each in plan.buckets] == [[4], [0], [1], [5], [2], [3]]


def test_each_phase_is_a_range_in_the_profiler():
    params = parameters((8, 16), (8,))
    optimizer = pm.Muon(params, rule="dion2", max_grad_norm=1.0)
    give_gradients(params, 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    names = [event.name for event in profile.events() if event.name.startswith("Muon.")]
    phases = "prepare", "measure", "clip", "measure", "decide", "exchange", "update", "finish"
    assert names == [f"Muon.{phase}" for phase in phases]
