import pytest
import torch
from torch import nn

import polarmesh as pm
from polarmesh.bench.muon.links import HostLink
from polarmesh.bench.muon.network import Network

RANKS = 8


def llama_1b(tied, dtype):
    """The shapes of Llama 3.2 1B. Its weights are never touched, so they take no memory."""

    def weights(*shape):
        return nn.Parameter(torch.empty((), dtype=dtype).expand(shape))

    layer = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048)]
    layer += [(8192, 2048), (8192, 2048), (2048, 8192), (2048,), (2048,)]
    hidden = [weights(*shape) for shape in [*layer * 16, (2048,)]]
    embeddings = [weights(128256, 2048) for _ in range(1 if tied else 2)]
    return [{"params": embeddings, "use_muon": False}, {"params": hidden}]


@pytest.mark.parametrize(
    ("tied", "dtype", "bits"),
    [(True, torch.float32, 32), (True, torch.bfloat16, 8), (False, torch.bfloat16, 32)],
)
def test_the_fullest_of_8_ranks_holds_little_more_than_an_eighth_of_llama_1b(tied, dtype, bits):
    groups, cpu = llama_1b(tied, dtype), torch.device("cpu")
    assert sum(p.numel() for p in groups[1]["params"]) + 128256 * 2048 == 1_235_814_400
    whole = pm.Muon(groups, state_bits=bits).plan().state_bytes[0]
    with Network(cpu, HostLink(None)).as_rank(0, RANKS):
        comm = pm.Communicator.from_process_group(check=False, device=cpu)
        shares = pm.Muon(groups, comm=comm, shard_state=True, state_bits=bits).plan().state_bytes
    assert len(shares) == RANKS
    assert sum(shares.values()) == pytest.approx(whole, rel=1e-4)
    assert max(shares.values()) <= 1.15 / RANKS * whole
