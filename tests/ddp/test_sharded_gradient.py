"""What can be checked of a divided gradient without other ranks."""

from types import SimpleNamespace

import pytest
import torch

import polarmesh as pm
from polarmesh.ddp.sharded_gradient import ShardedGradient


def test_assigning_to_its_data_reaches_its_values():
    gradient = ShardedGradient(torch.ones(4, 2), (0, 2, 4), SimpleNamespace(rank=0, size=2))
    gradient.data *= 3
    assert gradient.is_sharded
    assert torch.equal(gradient.local_part(), torch.full((2, 2), 3.0))
    gradient.data = torch.zeros(4, 2)
    assert torch.equal(gradient.clone(), torch.zeros(4, 2))
    with pytest.raises(pm.PolarmeshError, match="keeps its shape"):
        gradient.data = torch.zeros(4, 2).double()
