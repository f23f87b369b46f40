"""Ways to look at what a sampler has recorded."""

import time

import numpy as np

import polarmesh as pm

QUICK = 0.01


def devices(sampler):
    return sampler.recording().ranks[0].devices


def device(sampler, prefix="gpu"):
    return next(each for each in devices(sampler) if each.info.identification.startswith(prefix))


def figures(sampler, prefix="gpu"):
    return next(
        each for each in sampler.summary().devices if each.identification.startswith(prefix)
    )


def values(each, name):
    """The values of a metric, gaps left out."""
    column = each.samples().columns[name]
    numbers = column.values[~np.isnan(column.values)].tolist()
    return numbers if column.texts is None else [column.texts[int(n)] for n in numbers]


def latest(each):
    return {name: values(each, name)[-1] for name in each.samples().columns}


def until(condition, timeout=30.0):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)


def await_samples(sampler, count=2):
    """Return once every device has `count` more samples. The second began after this call."""

    def counts():
        return np.array([len(each.samples().times) for each in devices(sampler)])

    before = counts()
    until(lambda: (counts() >= before + count).all())


def sampled(count=2, **options):
    with pm.Sampler(interval=QUICK, **options) as sampler:
        await_samples(sampler, count)
    return sampler


def gpu_uuids():
    with pm.Sampler(categories="temperature") as sampler:
        return [each.info.uuid for each in devices(sampler) if not each.info.is_cpu]
