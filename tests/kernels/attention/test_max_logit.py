import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from polarmesh.kernels.attention import torch_twin
from polarmesh.kernels.attention.masks import Mask


def masks(batch, heads, queries, keys, device):
    """Each with the pairs that it allows, written out."""
    query, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
    causal = query >= key
    width = queries * 3 // 4
    starts = torch.stack([key // (keys // 2 + b) * (queries // 2 - b) for b in range(batch)])
    stops = (starts + queries * 2 // 3).where(key != keys - 3, 0)
    ranges = (query >= starts[:, None, None]) & (query < stops[:, None, None])
    holes = torch.rand(1, heads, queries, keys, device=device) < 0.5
    padded = causal & (key >= torch.arange(batch, device=device)[:, None, None, None] * 5)
    additive = torch.randn(padded.shape, device=device).masked_fill(~padded, -math.inf)
    return {
        "none": (Mask(), causal | True),
        "causal": (Mask(0), causal),
        "cached": (Mask(queries - keys), query - key >= queries - keys),
        "window": (Mask(0, width), causal & (query - key <= width)),
        "two-sided": (Mask(-3, 3), (query - key).abs() <= 3),
        "ranges": (Mask(None, None, starts, stops), ranges),
        "padded": (Mask(dense=padded), padded),
        "additive": (Mask(dense=additive), padded),
        "holes": (Mask(0, dense=holes), causal & holes),
        "nothing": (Mask(queries + 1), causal & False),
    }


def exact(q, k, scale, allowed):
    logits = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    return logits.masked_fill(~allowed | logits.isnan(), -math.inf).amax((0, 2, 3)).float()


def by_kernel(q, k, scale, mask, real_tiles=False):
    from polarmesh.kernels.attention import calls  # needs Triton

    tiles = calls.Tiles(16, 32, 32, 4, 2, edge_queries=16, edge_keys=16)
    maxima = torch.full((q.shape[1],), -math.inf, device=q.device)
    calls.raise_max_logits(maxima, q, k, scale, mask, None if real_tiles else tiles)
    return maxima


def by_twin(q, k, scale, mask):
    maxima = torch.full((q.shape[1],), -math.inf, device=q.device)
    torch_twin.raise_max_logits(maxima, q, k, scale, mask)
    return maxima


def inputs(batch, heads, kv_heads, queries, keys, size, device, dtype=torch.float16):
    torch.manual_seed(0)
    q = torch.randn(batch, queries, heads, size, device=device).to(dtype).transpose(1, 2)
    return q, torch.randn(batch, kv_heads, keys, size, device=device).to(dtype)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(torch_twin, "QUERIES_IN_A_BLOCK", 32)
    monkeypatch.setattr(torch_twin, "LOGITS_IN_A_BLOCK", 1)


@pytest.mark.parametrize("kind", masks(1, 1, 8, 8, "cpu"))
def test_every_mask_gives_the_exact_maximum(kernel_device, kind):
    q, k = inputs(2, 2, 1, 85, 67, 24, kernel_device)
    mask, allowed = masks(2, 2, 85, 67, kernel_device)[kind]
    for compute in by_kernel, by_twin:
        torch.testing.assert_close(compute(q, k, 0.3, mask), exact(q, k, 0.3, allowed))


@pytest.mark.parametrize("kind", ["none", "window", "ranges", "holes"])
def test_the_tiles_cover_every_allowed_pair_and_no_other(kernel_device, kind):
    """A maximum hides most mistakes, so here each head has one large logit, at a tile's border."""
    queries, keys = 100, 70
    mask, allowed = masks(1, 1, queries, keys, kernel_device)[kind]
    allowed = allowed.expand(1, 1, queries, keys)[0, 0]
    pairs = [(0, 0), (30, 31), (31, 31), (32, 0), (63, 31), (64, 1), (65, 0), (66, 0), (75, 0)]
    pairs += [(76, 0), (95, 63), (96, 32), (99, 69)]
    q = torch.zeros(1, len(pairs), queries, 16, device=kernel_device, dtype=torch.float16)
    k = q.new_zeros(1, len(pairs), keys, 16)
    for head, (query, key) in enumerate(pairs):
        q[0, head, query, 0] = k[0, head, key, 0] = 1
    for compute in by_kernel, by_twin:
        assert compute(q, k, 1.0, mask).tolist() == [float(allowed[pair]) for pair in pairs]


@pytest.mark.parametrize("size", [5, 80])
def test_negative_logits_nan_and_odd_strides(kernel_device, size):
    q, k = inputs(1, 4, 2, 35, 33, size, kernel_device)
    q, k = q.abs(), -k.abs().mT.contiguous().mT
    q[0, 1, 7, 0] = math.nan
    expected = exact(q, k, 1.0, torch.tensor(True, device=kernel_device))
    assert (expected < 0).all()
    for compute in by_kernel, by_twin:
        torch.testing.assert_close(compute(q, k, 1.0, Mask()), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "dtype", "kinds"),
    [
        (64, torch.bfloat16, ["none", "causal", "window", "ranges", "padded", "holes"]),
        (128, torch.float16, ["causal"]),
        (192, torch.bfloat16, ["causal"]),
        (72, torch.float32, ["causal"]),
    ],
)
def test_the_real_tiles(size, dtype, kinds):
    q, k = inputs(2, 16, 4, 2336, 1104, size, "cuda", dtype)
    rtol = 3e-3 if dtype == torch.float32 else 1e-5  # TF32 cuts each operand to 10 bits
    for kind in kinds:
        mask, allowed = masks(2, 16, 2336, 1104, "cuda")[kind]
        found, expected = by_kernel(q, k, 0.1, mask, real_tiles=True), exact(q, k, 0.1, allowed)
        torch.testing.assert_close(found, expected, rtol=rtol, atol=0, msg=f"{kind}: {{}}".format)


def test_later_calls_read_their_own_tensors_however_those_lie(kernel_device):
    """The launch of a first call is kept, and its binary assumes aligned addresses and strides."""
    torch.manual_seed(0)
    for offset, width in [(0, 16), (0, 16), (1, 16), (0, 17), (1, 16), (0, 16)]:
        memory = torch.randn(2, offset + 2 * 40 * width, device=kernel_device).half()
        q, k = (row.clone()[offset:].view(1, 2, 40, width)[..., :16] for row in memory)
        holes = torch.rand(1, 1, 40, 40, device=kernel_device) < 0.1
        for keys, scale in (q, 1.0), (k, 1.0), (k, 0.5):
            found = by_kernel(q, keys, scale, Mask(dense=holes))
            torch.testing.assert_close(found, exact(q, keys, scale, holes))


def test_the_kernels_compile_onto_tensor_cores_without_spills():
    pytest.importorskip("triton")
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, here / "compile_attention.py"],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"TRITON_DISABLE_LINE_INFO": "1", "PYTHONPATH": path},
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    uses = {(kernel["capability"], kernel["name"]): kernel["uses"] for kernel in kernels}
    for capability in 80, 89, 120:
        assert uses[capability, "search"] == ["mma.sync", "cp.async"]
    assert uses[100, "search"] == ["tcgen05.mma", "cp.async"]
    assert uses[90, "search"] == ["wgmma", "cp.async"]
    assert not any(kernel["spilled"] for kernel in kernels)
    assert max(kernel["shared"] for kernel in kernels) <= 99 * 1024
