"""An offloaded step on the kernels reuses the last one's places, but keeps none of its memory."""

import weakref

import pytest
import torch
from optim_helpers import parameters

import polarmesh as pm
from polarmesh.optim.offload.staging import Staging

OPTIONS = {"schedule": [(1.5, -0.5, 0.0)], "backend": "triton", "max_grad_norm": 1.0}


def train(device, offload):
    """Steps 1 and 2 could be steady. In step 3, a gradient is missing."""
    params = parameters((24, 32), (32, 24), (40,), device=device, dtype=torch.bfloat16)
    optimizer = pm.Muon(params, 0.05, offload=offload, **OPTIONS)
    for step in range(4):
        used = params[1:] if step == 3 else params
        sum((param.float() * (step + 1)).sin().sum() for param in used).backward()
        gradient = weakref.ref(params[1].grad)
        optimizer.step()
        optimizer.zero_grad()
        assert gradient() is None
    return [*params, optimizer.grad_norm]


@pytest.mark.parametrize("offload", ["state", "all"])
@pytest.mark.parametrize("ring_moves", [False, True])
def test_it_gives_the_same_weights_wherever_the_ring_lands(
    kernel_device, offload, ring_moves, monkeypatch
):
    release, stagings = Staging.release, set()

    def release_and_decide(staging):
        """The allocator may or may not give the same address again, so this decides."""
        stagings.add(staging)
        if ring_moves:
            staging._address = -1
        else:
            staging._memory, staging.reclaim = torch.empty(1), lambda: True  # Its views keep it.
        release(staging)
        assert staging._memory.untyped_storage().nbytes() == 0

    monkeypatch.setattr(Staging, "release", release_and_decide)
    found = train(kernel_device, offload)

    assert len(stagings) == (4 if ring_moves else 2)
    torch.testing.assert_close(found, train(kernel_device, None), rtol=1e-2, atol=1e-5)
