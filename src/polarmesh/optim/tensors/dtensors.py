"""Reads DTensors: which box of the whole tensor each rank holds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh._compat import local_part, with_local_part
from polarmesh.optim.tensors.flat_shards import FlatRanges, FlatShard

Box = tuple[range, ...]
"""The indices along each dimension."""


class Sharding(NamedTuple):
    """How a tensor is cut over a mesh. Along every other axis, the ranks hold copies."""

    mesh: tuple[int, ...]
    cuts: tuple[tuple[int, int], ...] = ()
    """(axis of the mesh, dimension of the tensor), in the order in which they cut."""
    ranges: FlatRanges | None = None
    """Those of a flat shard, whose boxes are of the flattened tensor."""

    @property
    def copies(self) -> tuple[int, ...]:
        cutting = [axis for axis, _ in self.cuts]
        return tuple(a for a, ranks in enumerate(self.mesh) if ranks > 1 and a not in cutting)

    def box(self, shape: Sequence[int], rank: Sequence[int]) -> Box:
        """A rank's box. As with `torch.chunk`, the last ranks may hold less, or nothing."""
        if self.ranges:
            return (range(*self.ranges.bounds[rank[0] : rank[0] + 2]),)
        box = [range(side) for side in shape]
        for axis, dim in self.cuts:
            chunk = -(-len(box[dim]) // self.mesh[axis])
            box[dim] = box[dim][rank[axis] * chunk : (rank[axis] + 1) * chunk]
        return tuple(box)


def is_dtensor(tensor: object) -> bool:
    """This goes by the attributes, since importing DTensor takes a second."""
    return type(tensor) not in _PLAIN and hasattr(tensor, "device_mesh")


_PLAIN = (Tensor, torch.nn.Parameter)


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or the tensor itself. Call it without gradients enabled."""
    if not is_dtensor(tensor):
        return tensor  # type: ignore[no-any-return]
    part: Any = local_part(tensor)
    return part.wait() if hasattr(part, "trigger_wait") else part  # type: ignore[no-any-return]


def wrapped(part: Tensor, like: Any, shape: Sequence[int] | None = None) -> Tensor:
    """This rank's part as a tensor that lies on the mesh as `like` does, or has this `shape`."""
    if not is_dtensor(like) or isinstance(like, FlatShard):
        return part
    from torch.distributed.tensor import DTensor

    whole = like if shape is None else torch.empty(shape, device="meta")
    # from_local would move an offloaded part to the mesh's device.
    empty = DTensor.from_local(
        part.to("meta"), like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
    )
    return with_local_part(empty, part)


def is_kept_on_host(parameter: Any) -> bool:
    """Whether it is a GPU's DTensor with its weights on the host, as under `CPUOffloadPolicy`."""
    on_gpus = is_dtensor(parameter) and parameter.device_mesh.device_type == "cuda"
    return on_gpus and local(parameter).is_cpu


def sharding_of(name: str, tensor: Any) -> Sharding:
    """Raises for a layout that is not a grid of boxes."""
    try:
        sharding = _sharding(tuple(tensor.device_mesh.shape), tuple(tensor.placements), tensor.ndim)
    except ValueError as error:
        raise ValueError(
            f"{name} {tuple(tensor.shape)} has placements {tuple(tensor.placements)}, and Muon "
            f"cannot take {error}; redistribute it to Shard or Replicate"
        ) from None
    if tensor.device_mesh.get_coordinate() is None:
        raise ValueError(
            f"{name} {tuple(tensor.shape)} lies on a mesh that this rank is not in; give each "
            "rank's optimizer only the parameters of its own meshes"
        )
    return sharding


def box_of(name: str, tensor: Any) -> Box:
    """What this process holds of a tensor, or for a loaded DTensor, what its saver held."""
    if not is_dtensor(tensor):
        return tuple(map(range, tensor.shape))
    box = sharding_of(name, tensor).box(tensor.shape, tensor.device_mesh.get_coordinate())
    expected, found = tuple(map(len, box)), tuple(local(tensor).shape)
    if expected != found and not (0 in expected and 0 in found):
        raise ValueError(
            f"{name} {tuple(tensor.shape)} with placements {tuple(tensor.placements)} should have "
            f"{expected} on this rank, and has {found}; shard it as torch.chunk would"
        )
    return box


@functools.lru_cache(maxsize=256)
def _sharding(mesh: tuple[int, ...], placements: tuple[Any, ...], ndim: int) -> Sharding:
    if isinstance(placements[0], FlatRanges):
        return Sharding(mesh, ((0, 0),), placements[0])
    cuts: list[tuple[int, int]] = []
    for axis, placement in reversed(list(enumerate(placements))):
        kind = type(placement).__name__
        if kind == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise ValueError(repr(placement))
        # FSDP2 marks its cut as strided when it divides the parts that tensor parallelism made.
        dim, parts = placement.dim % ndim, getattr(placement, "split_factor", 1)
        position = 0
        while parts > 1 and position < len(cuts):
            other_axis, other_dim = cuts[position]
            parts /= mesh[other_axis] if other_dim == dim else 1
            position += 1
        if parts != 1:
            raise ValueError(f"{placement!r}, which interleaves the ranks' parts")
        cuts.insert(position, (axis, dim))
    return Sharding(mesh, tuple(cuts))
