"""Rules at a size that has the chain, several rounds on their streams, and CUDA graphs."""

import pytest
import torch
from matrices import error
from optim.rules_for_tests import WarmingUp, Whitening
from optim_helpers import parameters

import polarmesh as pm
from polarmesh.bench.muon.optimizers import Subclass

OPTIONS = {
    "hyperball": {"hyperball": True},
    "muown": {"rule": "muown"},
    "dion3": {"rule": "dion3"},
    "subclass": {"rule": Subclass()},
    "whitening": {"rule": Whitening()},
    "warming up": {"rule": WarmingUp()},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPTIONS)
def test_the_kernels_follow_torch_and_the_host_does_not_wait(name):
    start = parameters((12, 2048, 2048), (1024, 2048), device="cuda")
    moved = []
    for backend in "triton", "torch":
        params = [torch.nn.Parameter(param.detach().clone()) for param in start]
        optimizer = pm.Muon(params, 0.02, 0.0, backend=backend, **OPTIONS[name])
        torch.manual_seed(0)
        for step in range(4):
            for param in params:
                param.grad = torch.randn_like(param) / 64
                param.grad[..., ::4, :] *= 2  # so that rounding cannot change Dion3's selection
            torch.cuda.set_sync_debug_mode("error" if step > 1 and backend == "triton" else 0)
            try:
                optimizer.step()
            finally:
                torch.cuda.set_sync_debug_mode(0)
        moved.append([param.detach() - first for param, first in zip(params, start, strict=True)])
    assert max(map(error, *moved)) < 0.03
