"""The CPU's bf16 path, forced on whatever processor runs the tests."""

import pytest
import torch
from matrices import default_plan, error
from optim_helpers import give_gradients, parameters

import polarmesh as pm
from polarmesh.ortho.backends import bf16_products, torch_path
from polarmesh.ortho.planning import precision


@pytest.fixture(autouse=True)
def vector_units(monkeypatch):
    monkeypatch.setattr(precision, "cpu_has_fast_bf16", lambda: True)
    monkeypatch.setattr(precision, "_SMALLEST_BF16_SIDE", 1)
    monkeypatch.setattr(bf16_products, "cpu_has_amx", lambda: False)
    monkeypatch.setattr(bf16_products, "_SMALLEST_BLOCK", 8)
    torch.manual_seed(0)


@pytest.mark.parametrize("planned_for", [(768, 768), (768, 3072)])
@pytest.mark.parametrize(
    "shape", [(3, 16, 16), (2, 24, 100), (2, 90, 35), (1, 64, 70), (2, 17, 20)]
)
def test_blocks_are_as_accurate_as_whole_products(monkeypatch, shape, planned_for):
    program = default_plan(planned_for, torch.bfloat16).program
    x = torch_path.normalise(torch.randn(shape)).bfloat16()
    by_blocks, exact = torch_path.run(program, x), torch_path.run(program, x.double())
    monkeypatch.setattr(bf16_products, "cpu_has_amx", lambda: True)
    assert error(by_blocks, exact) < 1.2 * error(torch_path.run(program, x), exact)


def test_under_vmap_it_works_in_fp32():
    x = torch.randn(2, 16, 24)
    assert error(torch.vmap(pm.orthogonalize)(x), pm.orthogonalize(x.double())) < 2e-4


def test_a_step_in_shared_memory_gives_each_matrix_its_own_update():
    """Batches grow and shrink, and one has a matrix that skips and one that takes the long way."""
    params = parameters(*[(16, 24)] * 4, (3, 128, 32), (128, 600), (24, 16))
    starts, optimizer = [p.detach().clone() for p in params], pm.Muon(params, 1.0, 0.0)
    give_gradients(params, 0)
    params[0].grad[0, 0] = torch.nan
    params[2].grad *= 1e30
    optimizer.step()
    assert torch.equal(params[0], starts[0])
    assert not optimizer.state[params[0]]["momentum_buffer"].any()
    for param, start in zip(params[1:], starts[1:], strict=True):
        rows, cols = param.shape[-2:]
        expected = max(1, rows / cols) ** 0.5 * pm.orthogonalize(param.grad)
        assert error(start - param, expected) < 8 * 2**-8
        assert error(optimizer.state[param]["momentum_buffer"], 0.05 * param.grad) < 1e-6


@pytest.mark.parametrize(
    ("limit", "expected"),
    [("", True), ("avx512_core_amx", True), ("AVX512_CORE_BF16", False), ("AVX2", False)],
)
def test_amx_counts_only_where_onednn_may_use_it(monkeypatch, limit, expected):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    monkeypatch.delenv("DNNL_MAX_CPU_ISA", raising=False)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert precision.cpu_has_amx.__wrapped__() == expected
