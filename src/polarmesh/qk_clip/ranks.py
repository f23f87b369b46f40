"""Takes the maximum over every rank that holds a part or a copy of the weights."""

import warnings
import zlib
from collections.abc import Iterable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.errors import CommunicationError
from polarmesh.optim.tensors.dtensors import is_dtensor

ReplicasArgument = Communicator | Literal["auto", False] | None


def check_same(comm: Communicator, description: str) -> None:
    checksum = zlib.crc32(description.encode())
    largest, least = comm.all_reduce(torch.tensor([checksum, -checksum], device=comm.device), "max")
    if largest != -least:
        raise CommunicationError(
            "The ranks gave QKClip different attention layers or thresholds. `comm` must join "
            "only ranks with the same layers: under pipelining, those of one stage."
        )


class Ranks:
    """The process groups and the communicator over which the heads' maxima are taken."""

    def __init__(
        self, parameters: Iterable[Any], replicas: ReplicasArgument, ddp_group: Any
    ) -> None:
        meshes = list(dict.fromkeys(p.device_mesh for p in parameters if is_dtensor(p)))
        self.replicas = replicas
        self._comm = replicas if isinstance(replicas, Communicator) else None
        self._groups = [
            mesh.get_group(axis)
            for mesh in meshes
            for axis in range(mesh.ndim)
            if mesh.size(axis) > 1
        ]
        world = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        reached = max((mesh.size() for mesh in meshes), default=1)
        if self._comm is not None or replicas is False or reached == world:
            return
        if ddp_group is not None:
            self._groups.append(ddp_group)
        elif replicas == "auto" and not meshes:
            self._groups.append(dist.group.WORLD)
        else:
            auto = "" if meshes else ', or "auto" for all ranks'
            warnings.warn(
                f"QKClip takes its maxima over {reached} of this job's {world} ranks. If the "
                "others hold copies of these weights, the copies will drift apart: pass their "
                f"Communicator as comm{auto}. If they do not, pass comm=False.",
                stacklevel=5,
            )

    def maximum(self, values: Tensor) -> None:
        for group in self._groups:
            dist.all_reduce(values, dist.ReduceOp.MAX, group)
        if self._comm is not None and self._comm.size > 1:
            self._comm.all_reduce(values, "max")
