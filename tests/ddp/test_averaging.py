"""Runs `cases.py` on real ranks, one job for each back end and size."""

from pathlib import Path

import multirank
import pytest
import rank_cases

CASES = Path(__file__).with_name("cases.py")


@pytest.mark.parametrize(
    ("backend", "ranks", "device", "check"),
    [
        ("gloo", 1, "cpu", "check"),
        ("gloo", 2, "cpu", "check"),
        ("gloo", 3, "cpu", "trust"),
        ("mpi", 2, "cpu", "check"),
        pytest.param("nccl", 2, "cuda", "trust", marks=pytest.mark.gpu),
        pytest.param("gloo", 2, "cuda", "check", marks=pytest.mark.gpu),
    ],
)
def test_every_case(backend, ranks, device, check):
    rank_cases.check(multirank.run([CASES, device, check], ranks, backend=backend), ranks)


def test_a_rank_that_stalls_in_backward_ends_the_others():
    script = """
import time, torch, polarmesh as pm
with pm.init("gloo", device="cpu") as world:
    world._transport.timeout = 5.0  # short for the averager's split, but not for starting
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    with pm.GradientAverager(model, world, bucket_mib=1e-4) as averager:
        hidden = model[0](torch.ones(8))
        hidden.register_hook(lambda _: time.sleep(600 * world.rank))
        model[1:](hidden).sum().backward()
        averager.finish()
"""
    with multirank.Job(["-c", script], 2, backend="gloo", fresh=False) as job:
        result = job.wait(only=[0])
    assert not result.timed_out, result
    assert "CommunicationTimeoutError: all_reduce" in result.stderrs[0]


@pytest.mark.parametrize("number", [1, 2])
def test_the_manuals_example_runs(number):
    manual = (Path(__file__).parents[2] / "docs/data-parallel.md").read_text()
    example = manual.split("```python\n")[number].split("```")[0]
    ending = "print(sum(p.double().sum().item() for p in model.parameters()))"
    first, second = multirank.run(["-c", example + ending], 2).check().stdouts
    assert float(first) == float(second)
