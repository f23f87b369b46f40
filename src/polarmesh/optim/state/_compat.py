"""One rank's part of a tensor, through torch.distributed.checkpoint's unofficial protocol."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from polarmesh.optim.state.members import Share
from polarmesh.optim.state.partial_saves import SAVE_IT_WHOLE, refuse_saving_alone

_ATEN = torch.ops.aten
_LIKE = _ATEN.detach, _ATEN.alias, _ATEN.clone, _ATEN._to_copy, _ATEN.zeros_like, _ATEN.empty_like


class PartOfState(Tensor):
    """It has the whole's shape, and holds `part`. A subclass says where in the whole that lies.

    `torch.save` stores it as a dict, which loads with `weights_only=True`.
    """

    part: Tensor
    cause: str
    """Why the state is divided, for messages."""

    @classmethod
    def around(cls, part: Tensor, shape: Sequence[int]) -> Self:
        self: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=part.dtype, device=part.device)
        self.part = part
        return self

    def chunks(self) -> dict[tuple[int, ...], Tensor]:
        """Views of `part`, by their corners in the whole."""
        raise NotImplementedError

    def position(self) -> dict[str, Any]:
        """Where `part` lies, as plain data."""
        raise NotImplementedError

    def with_part(self, part: Tensor) -> Self:
        twin = self.around(part, self.shape)
        vars(twin).update(vars(self), part=part)
        return twin

    def __reduce_ex__(self, protocol: object) -> Any:
        # Nothing here can tell whether the other ranks save theirs, short of waiting for them.
        warnings.warn(
            f"{self.cause}, this state_dict() holds rank {self.position()['rank']}'s share of the "
            "state alone, and the run cannot resume unless every rank saves its own. For one "
            f"whole checkpoint, {SAVE_IT_WHOLE}",
            stacklevel=1,
        )
        saved = {"part": self.part, "shape": tuple(self.shape)}
        return OrderedDict, (), None, None, iter((saved | self.position()).items())

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({tuple(self.shape)}, {self.position()}: {self.part})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:  # type: ignore[override]
        self, *rest = args
        if function.overloadpacket in _LIKE:
            return self.with_part(function(self.part, *rest, **kwargs or {}))
        if function.overloadpacket is _ATEN.new_empty and tuple(rest[0]) == self.shape:
            part = function(self.part, self.part.shape, **kwargs or {})  # for async_save's copy
            return self.with_part(part)
        if function.overloadpacket is _ATEN.copy_ and all(isinstance(t, cls) for t in args[:2]):
            self.part.copy_(rest[0].part)
            return self
        raise TypeError(
            f"{cls.cause}, a rank's state_dict() holds its share alone, so {function} cannot "
            "work on it; use optimizer.full_state_dict()"
        )

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        chunks = self.chunks().items()
        return [ChunkStorageMetadata(torch.Size(at), c.shape) for at, c in chunks if c.numel()]

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        refuse_saving_alone(self.cause)
        properties = TensorProperties.create_from_tensor(self.part)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self.chunks()[tuple(index.offset)]


class StateShare(PartOfState):
    """With `shard_state`, `part` is this rank's range of the first dimension."""

    start: int
    share: Share
    cause = "with shard_state"

    def __new__(cls, part: Tensor, shape: Sequence[int], start: int, share: Share) -> Self:
        self = cls.around(part, shape)
        self.start, self.share = start, share
        return self

    @classmethod
    def from_saved(cls, value: object) -> object:
        if not isinstance(value, Mapping) or "bounds" not in value:
            return value
        share = Share(tuple(value["bounds"]), value["rank"])
        return cls(value["part"], value["shape"], value["start"], share)

    def chunks(self) -> dict[tuple[int, ...], Tensor]:
        return {(self.start, *[0] * (self.ndim - 1)): self.part}

    def position(self) -> dict[str, Any]:
        return {"start": self.start} | self.share._asdict()
