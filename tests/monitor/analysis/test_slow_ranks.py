"""Which rank holds the job back, and how long a region's passes take."""

import random
from pathlib import Path

import multirank
import pytest
from monitor.recordings import add_cpu, add_gpu, add_region, begin, feed, steady, summary_of
from pytest import approx  # noqa: PT013

from polarmesh.monitor import loading
from polarmesh.monitor.summary import summarize


def train(recorders, compute, steps=40):
    """Steps in which each rank computes for `compute(rank, step)`, then waits for the last."""
    now = 0.0
    for step in range(steps):
        done = [now + compute(rank, step) for rank in range(len(recorders))]
        for recorder, own in zip(recorders, done, strict=True):
            add_region(recorder, "step", now, max(done) + 0.005)
            add_region(recorder, "step/compute", now, own)
            add_region(recorder, "step/average", own, max(done) + 0.005)
        now = max(done) + 0.005
    return summary_of(*recorders, end=now)


def ranks(size):
    return [begin(rank=rank, size=size) for rank in range(size)]


def named(summary):
    return [(slow.rank, slow.region) for slow in summary.slow_ranks]


def test_a_real_job_names_its_slowed_rank_and_unslowed_none(tmp_path):
    script = Path(__file__).with_name("slow_job.py")
    multirank.run([script, tmp_path], 3, launcher="torchrun", timeout=180).check()
    healthy, slowed = (summarize(loading.load(tmp_path / name)) for name in ("healthy", "slowed"))
    assert (named(healthy), named(slowed)) == ([], [(1, "step/compute")])
    assert "Slow: rank 1 on " in str(slowed)


@pytest.mark.parametrize(("size", "slow"), [(2, [0]), (3, [1]), (4, [0, 3]), (16, [7])])
def test_the_slow_are_named_and_not_those_that_wait_for_them(size, slow):
    noise = random.Random(size).uniform
    summary = train(ranks(size), lambda rank, _: noise(0.097, 0.103) * (1.2 if rank in slow else 1))
    assert sorted(named(summary)) == [(rank, "step/compute") for rank in slow]
    first = summary.slow_ranks[0]
    assert (first.median_seconds, first.others_median_seconds) == approx((0.12, 0.1), rel=0.02)
    assert first.lost_seconds == approx(0.8, rel=0.1)


@pytest.mark.parametrize(("size", "steps"), [(2, 4), (2, 40), (3, 10), (8, 20), (32, 12)])
def test_noise_names_no_rank(size, steps):
    noise = random.Random(0).lognormvariate
    for _ in range(10):
        assert named(train(ranks(size), lambda *_: 0.1 * noise(0, 0.3), steps)) == []


def test_a_stall_now_and_then_a_few_percent_and_a_trifle_name_no_rank():
    assert named(train(ranks(3), lambda rank, step: 9 if rank and step % 9 == rank else 0.1)) == []
    assert named(train(ranks(3), lambda rank, _: 0.1 + 0.004 * rank)) == []
    recorders = ranks(3)
    for rank, recorder in enumerate(recorders):
        for step in range(100):
            add_region(recorder, "log", step / 10, step / 10 + (1e-5 if rank else 1e-4))
    assert named(summary_of(*recorders)) == []


@pytest.mark.parametrize("told", [True, False], ids=["the ranks name their GPUs", "in local order"])
def test_the_slow_ranks_device_is_compared_with_the_others(told):
    recorders, hot = ranks(3), 0 if told else 2
    for index in range(3):
        clock, reason = (1400, 0x20) if index == hot else (1980, 0)
        values = {"clock_frequency": clock, "throttle_reason": reason, "temperature": 60 + index}
        feed(recorders[0], add_gpu(recorders[0], index), lambda t, v=values: steady(500)(t) | v)
        if told:
            recorders[index].set_gpu(f"GPU-{2 - index}")
    summary = train(recorders, lambda rank, _: 0.13 if rank == 2 else 0.1)
    assert (
        "Slow: rank 2 on a takes 130 ms for step/compute, where the others take 100 ms. "
        f"On gpu{hot}: time throttled 100% against 0%, clock 1,400 MHz against 1,980 MHz."
    ) in str(summary).splitlines()


@pytest.mark.parametrize(
    ("hosts", "words"), [("aaa", "no separate devices"), ("abc", "(b cpu) behaves as theirs do")]
)
def test_a_slow_rank_with_an_ordinary_device_is_told_so(hosts, words):
    recorders = [begin(rank=rank, size=3, host=host) for rank, host in enumerate(hosts)]
    for recorder in recorders:
        feed(recorder, add_cpu(recorder), steady(50))
    assert words in str(train(recorders, lambda rank, _: 0.13 if rank == 1 else 0.1))


def test_median_p99_and_longest_pass_are_over_all_ranks_and_leave_out_pauses():
    first, second = ranks(2)
    for number in range(101):
        add_region(second if number % 2 else first, "step", number, number + number / 200)
    add_region(first, "save", 101, 110)
    first.pause(102)
    first.resume(109)
    step, save = summary_of(first, second, end=110).regions
    assert (step.median_seconds, step.p99_seconds, step.max_seconds) == approx((0.25, 0.495, 0.5))
    assert (save.median_seconds, save.p99_seconds, save.max_seconds) == approx((2, 2, 2))
