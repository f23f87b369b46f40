"""One rank's part of a training job: its weights, and new gradients for each step."""

import itertools
import math
import uuid
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from polarmesh.comm import Communicator
from polarmesh.optim.tensors.dtensors import local

LR, WEIGHT_DECAY = 1e-3, 0.1
LAYOUTS = ("fsdp", "replicas")

Shape = tuple[int, ...]


class Job:
    """All contenders step the same parameters, so that a large model fits with all of them.

    With a `layout`, this process is a rank of torch.distributed's default group. "fsdp" shards each
    parameter's first dimension, as `fully_shard` does. The weights start unset.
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
        if layout == "fsdp":
            from torch.distributed.device_mesh import DeviceMesh

            # DTensor's caches would hand out an earlier job's mesh, if this one equalled it.
            name = f"fsdp-{uuid.uuid4().hex}"
            self.mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(name,))
        # Replicas get equal gradients, as they would from averaging.
        self._generator = torch.Generator(device).manual_seed(self.rank if self.mesh else 0)
        self._steps = itertools.count(1)
        self.params: list[Tensor] = []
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

    def _local_shape(self, shape: Shape) -> Shape:
        if self.mesh is None:
            return shape
        chunk = -(-shape[0] // self.size)
        return max(0, min(chunk, shape[0] - self.rank * chunk)), *shape[1:]

    def _placed(self, part: Tensor, shape: torch.Size) -> Tensor:
        if self.mesh is None:
            return part
        from torch.distributed.tensor import DTensor, Shard

        stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return DTensor.from_local(part, self.mesh, [Shard(0)], shape=shape, stride=stride)
