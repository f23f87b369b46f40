"""The "cusolvermp" back end: NVIDIA's cusolverMpNewtonSchulz."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh.comm import Communicator, Probe
from polarmesh.ortho.schedule import ScheduleLike
from polarmesh.ortho.sharded.compute import normalised_shards
from polarmesh.ortho.sharded.cusolvermp.context import NAME, context_of
from polarmesh.ortho.sharded.cusolvermp.layout import BlockLayout
from polarmesh.ortho.sharded.cusolvermp.steps import triples_for

_EXPONENT_BITS = 0x7F800000
_TINY = torch.finfo(torch.float32).tiny


@torch.no_grad()
def orthogonalize_shards(
    batch: Tensor, comm: Communicator, dim: int, sizes: Sequence[int], schedule: ScheduleLike
) -> Tensor:
    """This rank's part of the result, for a (count, rows, cols) part split along `dim`.

    The ranks have agreed on the arguments, so a refusal of them is the same on all.
    """
    triples = triples_for(schedule, batch.dtype)
    _check(batch, comm)
    if not len(batch):
        return batch.new_empty(batch.shape)
    context = context_of(comm)
    # Refusing a shard on another GPU would be an error on one rank, and a wait on the rest.
    home, batch = batch.device, batch.to(comm.device)
    layout = BlockLayout(batch.shape, comm, dim, sizes)
    # Not by the library, which promises nothing for a matrix of zeros or one at an extreme scale.
    if comm.size == 1:
        wide = layout.as_wide(batch)
        blocks = layout.new_blocks(wide, wide.shape[2])
        _normalise_whole(wide, out=blocks[:, :, : wide.shape[2]])
    else:
        blocks = layout.to_blocks(normalised_shards(batch, comm).to(batch.dtype))
    context.iterate(blocks, triples)
    return layout.from_blocks(blocks).to(home)


def _check(batch: Tensor, comm: Communicator) -> None:
    if comm.backend != "nccl":
        reason = f"it needs NCCL, and this communicator runs on {comm.backend}"
        Probe(False, reason, "use polarmesh.init('nccl'), or pass backend='gram'").require(NAME)
    if batch.device.type != comm.device.type:
        raise ValueError(
            f"backend 'cusolvermp' takes tensors on a GPU, not on {batch.device.type}; "
            "move the shard with .to(comm.device)"
        )
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(
            "backend 'cusolvermp' cannot be captured in a CUDA graph, since a later call may move "
            "its workspace; call it outside the capture"
        )


def _normalise_whole(batch: Tensor, out: Tensor) -> None:
    """`normalised_shards` for whole matrices: the same guarantees, without a copy in fp32."""

    def norms(matrices: Tensor, order: float) -> Tensor:
        found: Tensor = torch.linalg.vector_norm(matrices, order, (1, 2), True, dtype=torch.float32)
        return found

    # Dividing by the largest entry's power of two is exact, and keeps the squares in range.
    power = norms(batch, torch.inf).view(torch.int32).bitwise_and_(_EXPONENT_BITS)
    torch.div(batch, power.view(torch.float32).clamp_(min=_TINY), out=out)
    out.div_(norms(out, 2).clamp_(min=_TINY))
