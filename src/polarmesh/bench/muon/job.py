"""One rank's part of a training job: its weights, and new gradients for each step."""

import itertools
import math
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from polarmesh.comm import Communicator
from polarmesh.optim.tensors.dtensors import local
from polarmesh.optim.tensors.flat_shards import FlatRanges, FlatShard, even_ranges

LR, WEIGHT_DECAY = 1e-3, 0.1
LAYOUTS = ("fsdp", "replicas", "flat")

Shape = tuple[int, ...]


class Job:
    """All contenders step the same parameters, so that a large model fits with all of them.

    With a `layout`, this process is a rank of torch.distributed's default group. "fsdp" shards each
    parameter's first dimension, as `fully_shard` does. "flat" gives it a range of each layer's
    elements, as FSDP1 does. The weights start unset.
    """

    def __init__(
        self,
        shapes: Sequence[Shape],
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        layout: str | None = None,
        is_simulated: bool = False,
    ) -> None:
        self.device, self.layout, self.is_simulated = device, layout, is_simulated
        group: Any = torch.distributed.group.WORLD if layout else None
        self.group: Any = group
        self.rank: int = group.rank() if layout else 0
        self.size: int = group.size() if layout else 1
        self.mesh: Any = None
        if layout in ("fsdp", "flat"):
            from torch.distributed.device_mesh import DeviceMesh

            # DTensor's caches would hand out an earlier job's mesh, if this one equalled it.
            name = f"fsdp-{uuid.uuid4().hex}"
            self.mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(name,))
        # Replicas get equal gradients, as they would from averaging.
        self._generator = torch.Generator(device).manual_seed(self.rank if self.mesh else 0)
        self._steps = itertools.count(1)
        self.params: list[Tensor] = []
        self.flat_shards: list[FlatShard] = []
        """Under "flat", the parameters as polarmesh sees them. Others see only their ranges."""
        if layout == "flat":
            for shape, ranges in zip(shapes, _layer_ranges(shapes, self.size), strict=True):
                length = ranges.bounds[self.rank + 1] - ranges.bounds[self.rank]
                part = torch.empty(length, dtype=dtype, device=device)
                self.params.append(torch.nn.Parameter(part))
                self.flat_shards.append(FlatShard(part, shape, self.mesh, ranges))
                self.flat_shards[-1].requires_grad = True
            return
        for shape in shapes:
            part = torch.empty(self._local_shape(shape), dtype=dtype, device=device)
            self.params.append(torch.nn.Parameter(self._placed(part, torch.Size(shape))))

    def local_weights(self) -> list[Tensor]:
        with torch.no_grad():
            return [local(param).detach() for param in self.params]

    def communicator(self) -> Communicator | None:
        """What `Muon` takes as `comm`: a new one for replicas, else None."""
        if self.layout != "replicas":
            return None
        return Communicator.from_process_group(self.group, check=False, device=self.device)

    def reset_weights(self, spread: float = 0.02) -> None:
        for weights in self.local_weights():
            weights.normal_(generator=self._generator).mul_(spread)

    def prepare(self, optimizer: Optimizer) -> None:
        """A new learning rate, and new gradients, made while the old ones hold their addresses."""
        lr = LR / math.sqrt(next(self._steps))
        for group in optimizer.param_groups:
            group["lr"] = lr
        for param, weights in zip(self.params, self.local_weights(), strict=True):
            gradient = torch.empty_like(weights).normal_(generator=self._generator)
            param.grad = self._placed(gradient, param.shape)
        for shard, param in zip(self.flat_shards, self.params, strict=False):
            shard.grad = shard.like(local(param.grad))

    def _local_shape(self, shape: Shape) -> Shape:
        if self.mesh is None:
            return shape
        chunk = -(-shape[0] // self.size)
        return max(0, min(chunk, shape[0] - self.rank * chunk)), *shape[1:]

    def _placed(self, part: Tensor, shape: torch.Size) -> Tensor:
        if self.layout != "fsdp":
            return part
        from torch.distributed.tensor import DTensor, Shard

        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(part, self.mesh, [Shard(0)], shape=shape, stride=stride)


def _layer_ranges(shapes: Sequence[Shape], ranks: int) -> list[FlatRanges]:
    """The parameters are dealt into as many equal layers as they allow, each cut evenly.

    A layer ends with two norms, as a transformer's does, so ranges begin inside rows.
    """
    layers = math.gcd(*Counter(shapes).values())
    elements = sum(map(math.prod, shapes)) // layers + 2 * shapes[0][-1]
    ends, seen, found = [0] * layers, Counter[Shape](), []
    for shape in shapes:
        layer, size = seen[shape] % layers, math.prod(shape)
        found.append(even_ranges(size, ranks, -(-elements // ranks), ends[layer]))
        seen[shape] += 1
        ends[layer] += size
    return found
