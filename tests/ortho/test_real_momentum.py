"""Accuracy where it matters: Gaussian matrices hide both error and instability."""

import pytest
from matrices import EVERY_DEFAULT_FORM, PEER, default_plan, error, through_svd

import polarmesh as pm
from polarmesh.ortho.backends import torch_path
from polarmesh.train.model import GPT, summed_loss
from polarmesh.train.text import Windows, read_text


@pytest.fixture(scope="module")
def momenta():
    """Each matrix of a short training run, with its polar factor and the peer's error."""
    model, windows = GPT(layers=2, heads=4, width=128, context=64), Windows(read_text(None), 64)
    optimizer, matrices = pm.Muon.for_model(model, lr=3e-3), []
    for step in range(30):
        model.zero_grad()
        summed_loss(model, windows.batch(0, step, 8)).backward()
        optimizer.step()
        if step in (2, 29):
            buffers = (state.get("momentum_buffer") for state in optimizer.state.values())
            matrices += [buffer.clone() for buffer in buffers if buffer is not None]
    polars = [through_svd(x, lambda s: s * 0 + 1) for x in matrices]
    return [(x, p, error(through_svd(x, PEER), p)) for x, p in zip(matrices, polars, strict=True)]


def check(momenta, orthogonalize):
    excess = [error(orthogonalize(x), polar) - peer for x, polar, peer in momenta]
    assert len(excess) == 16
    assert max(excess) <= 0.01
    assert sum(excess) < 0


def test_default_is_nearer_the_polar_factor_than_the_peer(momenta, path):
    check(momenta, lambda x: pm.orthogonalize(x.to(path.device), backend=path.backend))


@pytest.mark.parametrize(("shape", "dtype"), EVERY_DEFAULT_FORM)
def test_so_is_each_method_in_its_lowest_precision(momenta, shape, dtype):
    found = default_plan(shape, dtype)
    check(
        momenta, lambda x: torch_path.run(found.program, torch_path.normalise(x[None]).to(dtype))[0]
    )
