import pytest
import torch

import polarmesh as pm

pytest.importorskip("triton")

from polarmesh.kernels.gemm.tiling import Gpu, gpu_of
from polarmesh.kernels.runtime import link, partitions
from polarmesh.kernels.runtime.graphs import own_stream
from polarmesh.ortho.backends import triton_path


@pytest.mark.gpu
@pytest.mark.parametrize("on_default_stream", [False, True])
def test_a_cluster_of_blocks_starts_beside_a_confined_chain(monkeypatch, on_default_stream):
    device = torch.device("cuda", torch.cuda.current_device())
    if (gpu := gpu_of(device)).capability != 90:
        pytest.skip("needs Hopper")
    fewer = Gpu(90, gpu.multiprocessors - partitions.GROUP)
    x = torch.randn(8192, 16384, device=device)
    expected = pm.orthogonalize(x)
    transfer = link.transfer_call(link.transfer_table([], 0.0).to(device), 8, link.CLUSTER)
    # A kernel's first launch loads it, which waits for the whole GPU.
    transfer()
    torch.cuda._sleep(1)
    monkeypatch.setattr(triton_path, "gpu_of", lambda device: fewer)
    triton_path._recipe.cache_clear()
    triton_path._kept_graph.cache_clear()
    began, multiplied, transferred = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    torch.cuda.synchronize()
    with torch.cuda.stream(own_stream(device, "products", urgent=True)):
        for _ in range(4):  # The later calls replay a graph.
            torch.cuda.synchronize()
            began.record()
            result = pm.orthogonalize(x)
        multiplied.record()
    with torch.cuda.stream(None if on_default_stream else own_stream(device, "link")):
        began.wait()
        torch.cuda._sleep(5 * 10**6)  # This lasts until the chain has started.
        transfer()
        transferred.record()
    torch.cuda.synchronize()
    triton_path._recipe.cache_clear()
    triton_path._kept_graph.cache_clear()
    assert transferred.elapsed_time(multiplied) > 0
    assert torch.equal(result, expected)


def test_a_driver_without_green_contexts_is_no_error(monkeypatch):
    monkeypatch.setattr(partitions, "driver", object)
    assert partitions._context.__wrapped__(0, partitions.GROUP) is None
