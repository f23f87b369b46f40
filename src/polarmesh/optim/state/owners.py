"""With `shard_state`: which rank keeps which part of each replica's state. It never changes."""

import heapq
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.control import control_device
from polarmesh.optim.state.members import Member, Share
from polarmesh.optim.state.slots import part_shapes, stack_of, state_bytes
from polarmesh.optim.tensors.dtensors import is_dtensor, local

# Under an elementwise rule, a tensor with more than this share of a rank's state is divided.
_LARGEST_WHOLE = 0.02
_PIECES_A_RANK = 64


@dataclass(eq=False)
class StateOwners:
    """Every rank works out the same owners, as long as all see the same parameters thaw."""

    bounds: dict[Tensor, tuple[int, ...]] = field(default_factory=dict)
    """For each parameter that has owners, as in `Share`."""

    def assign(
        self, members: Sequence[Member], comm: Communicator, loading: Collection[Tensor] = ()
    ) -> list[Member]:
        """The members with their shares. Frozen ones have none yet, unless they are `loading`."""
        self.bounds = {
            m.parameter: bounds
            for m in members
            if len(bounds := self.bounds.get(m.parameter, ())) == comm.size + 1
            and (m.parameter not in loading or _fits(m, bounds))
        }
        replicas = [m for m in members if can_share(m.parameter, comm) and m.parameter.ndim]
        old, new = [], []
        for member in replicas:
            parameter = member.parameter
            if parameter in self.bounds:
                _refuse_misfit(member, self.bounds[parameter])
                old.append(member)
            elif parameter.requires_grad or parameter.grad is not None or parameter in loading:
                new.append(member)
        if new:
            self._deal(new, old, comm.size)
        nobody, sharing = (0,) * (comm.size + 1), {m.parameter for m in replicas}
        return [
            m._replace(share=Share(self.bounds.get(m.parameter, nobody), comm.rank))
            if m.parameter in sharing
            else m
            for m in members
        ]

    def copy(self) -> "StateOwners":
        return StateOwners(dict(self.bounds))

    def _deal(self, new: Sequence[Member], old: Sequence[Member], ranks: int) -> None:
        """Matrices even out the products first, and then the other tensors even out the bytes."""
        flops, nbytes = [0.0] * ranks, [0.0] * ranks

        def charge(member: Member) -> None:
            shape, bounds = member.parameter.shape, self.bounds[member.parameter]
            each = _flops(member) / shape[0], state_bytes(member, shape) / shape[0]
            for rank, (start, stop) in enumerate(itertools.pairwise(bounds)):
                flops[rank] += each[0] * (stop - start)
                nbytes[rank] += each[1] * (stop - start)

        for member in old:
            charge(member)
        sizes = {m.parameter: state_bytes(m, m.parameter.shape) for m in (*old, *new)}
        largest_whole = _LARGEST_WHOLE * sum(sizes.values()) / ranks

        def order(member: Member) -> tuple[float, ...]:
            size = sizes[member.parameter]
            return -_flops(member), size > largest_whole, -size, *member.parameter.shape

        for member in sorted(new, key=order):
            length, size = len(member.parameter), sizes[member.parameter]
            unit = length
            if member.cut and stack_of(member.cut, member.parameter.shape):
                unit = 1
            elif not member.cut and size > largest_whole:
                unit = -(-length // (_PIECES_A_RANK * ranks))
                unit = -(-unit // 8) * 8 if length >= _PIECES_A_RANK * ranks else unit
            cost = (_flops(member) or size) * unit / length
            loads = zip(flops if member.cut else nbytes, nbytes, range(ranks), strict=True)
            heapq.heapify(queue := list(loads))
            counts = [0] * ranks
            for _ in range(-(-length // unit)):
                load, tie, rank = queue[0]
                heapq.heapreplace(queue, (load + cost, tie, rank))
                counts[rank] += unit
            ends = (min(end, length) for end in itertools.accumulate(counts))
            self.bounds[member.parameter] = 0, *ends
            charge(member)


def can_share(parameter: Tensor, comm: Communicator) -> bool:
    """Whether it is a replica that `comm` can divide. If not, each rank steps its own copy."""
    if is_dtensor(parameter) or comm.size == 1 or not parameter.numel():
        return False
    return control_device(comm).type == "cpu" or local(parameter).device == comm.device


def _fits(member: Member, bounds: tuple[int, ...]) -> bool:
    """Whether they cover the parameter, and leave each of its matrices whole."""
    is_one_matrix = member.cut and not stack_of(member.cut, member.parameter.shape)
    return bounds[-1] == len(member.parameter) and not (is_one_matrix and len(set(bounds)) > 2)


def _refuse_misfit(member: Member, bounds: tuple[int, ...]) -> None:
    if not _fits(member, bounds):
        raise ValueError(
            f"shard_state has divided {member.name} among the ranks at rows {bounds}, which does "
            f"not suit {tuple(member.parameter.shape)} under {member.rule.name}; build a new "
            "optimizer after resizing a layer, or giving it a rule for matrices"
        )


def _flops(member: Member) -> float:
    if member.cut is None:
        return 0.0
    shape = tuple(member.parameter.shape)
    parts = (
        min(part) ** 2 * (max(part) + 2 * min(part)) for part in part_shapes(member.cut, shape)
    )
    return float(math.prod(stack_of(member.cut, shape)) * sum(parts))
