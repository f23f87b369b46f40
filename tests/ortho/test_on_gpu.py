import pytest
import torch
from matrices import error

import polarmesh as pm
from polarmesh.ortho import resolve_backend

pytestmark = pytest.mark.gpu


def test_auto_is_triton():
    x = torch.randn(3, 200, 300, device="cuda")
    assert resolve_backend("auto", x.device) == "triton"
    assert torch.equal(pm.orthogonalize(x), pm.orthogonalize(x, backend="triton"))


@pytest.mark.parametrize(
    "shape", [(5, 768, 768), (2, 2048, 2048), (3, 3072, 768), (2, 1111, 4099), (1, 2501, 2311)]
)
def test_large_matrices_are_as_accurate_as_on_cublas_and_repeat_exactly(shape):
    x = torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    exact, y = pm.orthogonalize(x.double()), pm.orthogonalize(x, backend="triton")
    assert error(y, exact) < 1.5 * error(pm.orthogonalize(x, backend="torch"), exact)
    assert all(torch.equal(y, pm.orthogonalize(x, backend="triton")) for _ in range(3))


def test_a_kept_graph_follows_new_tensors_and_streams():
    inputs = torch.randn(6, 100, 200, device="cuda")
    results = [pm.orthogonalize(x) for x in inputs[:3]]
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        results += [pm.orthogonalize(x) for x in inputs[3:]]
    side.synchronize()
    assert error(torch.stack(results), pm.orthogonalize(inputs.double())) < 1e-2


def test_kept_graphs_hold_no_memory_and_survive_its_reuse():
    x = torch.randn(40, 768, 768, device="cuda")
    expected = pm.orthogonalize(x)
    before = torch.cuda.memory_allocated()
    for _ in range(4):
        assert torch.equal(pm.orthogonalize(x), expected)
        torch.full((2**27,), torch.nan, device="cuda")
    torch.cuda.empty_cache()
    assert torch.equal(pm.orthogonalize(x), expected)
    assert torch.cuda.memory_allocated() <= before + 2**12


def test_inside_a_users_cuda_graph():
    x = torch.randn(4, 100, 200, device="cuda")
    pm.orthogonalize(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = pm.orthogonalize(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, pm.orthogonalize(x))


@pytest.mark.parametrize("shape", [(8200, 128, 2048), (1, 128, 2**24 + 1024)])
def test_more_than_two_to_the_31_elements(shape):
    x = torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_()
    assert x.numel() > 2**31
    y = pm.orthogonalize(x, backend="triton")
    for index in {0, len(x) - 1}:
        # A Gaussian matrix this long is nearly a multiple of its polar factor, row by row.
        rows = x[index, -4:].float(), y[index, -4:].float()
        assert torch.cosine_similarity(*rows).min() > 0.97
        assert (rows[1].norm(dim=1) - 1).abs().max() < 0.15


def test_the_torch_path_keeps_its_precision_when_torch_may_add_in_fp16(monkeypatch):
    x = torch.randn(3, 200, 900, device="cuda")
    expected = pm.orthogonalize(x.double())
    usual = error(pm.orthogonalize(x, backend="torch"), expected)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert error(pm.orthogonalize(x, backend="torch"), expected) < 1.2 * usual
