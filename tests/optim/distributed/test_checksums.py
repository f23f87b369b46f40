import pytest
import torch

from polarmesh.optim.ranks import checksums


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("chunk", [8, 64, 2**16])
def test_only_equal_values_have_equal_checksums(dtype, chunk, monkeypatch):
    monkeypatch.setattr(checksums, "_CPU_CHUNK", chunk)
    x = (30 * torch.randn(16, 16, generator=torch.Generator().manual_seed(0))).to(dtype)
    offset = torch.cat([x[0, :1], x.flatten()])[1:].view(16, 16)
    same = [x, x.T.contiguous().T, offset]
    swapped = x.clone()
    swapped[0, :2] = x[0, :2].flip(0)
    others = [-x, x.T, x.roll(4, 0), x.flip(1), swapped, torch.zeros_like(x)]
    found = checksums.checksums([*same, *others, x[:0]], x.device).tolist()
    assert len(set(found[:3])) == 1
    assert len(set(found[2:-1])) == 1 + len(others)
    assert found[-2:] == [0, 0]
