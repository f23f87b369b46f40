"""Stands in for torch.distributed's collectives, as if every other rank held what this one does."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from polarmesh.bench._compat import (
    END_GROUP,
    FLAT_COLLECTIVES,
    START_GROUP,
    init_fake_process_group,
)
from polarmesh.bench.muon.links import LARGE_BYTES, IdealGpuLink, Link, Work, copy, read
from polarmesh.kernels.runtime.graphs import Action, run_in_turn

Group = Any
# The fake process group would do these in no time, which would flatter whoever calls them.
_NOT_SIMULATED = ("send", "recv", "gather", "scatter", "allreduce_coalesced", "allgather_coalesced")
_MOST_REPLAYS = 32


class Network:
    """The methods take ProcessGroup's arguments. Byte counts are those of NCCL's rings."""

    def __init__(self, device: torch.device, link: Link) -> None:
        self.link = link
        self.nbytes = 0.0
        """So far: for each collective, the larger of what this rank sent and received."""
        self._device = device
        # For when this rank has nothing to repeat. These are small, finite and not 0 in any float.
        noise = torch.rand(2**21, generator=torch.Generator().manual_seed(0)) + 1
        noise[::3].neg_()
        self._noise = (noise / 256).half().to(device)
        self._grouped: list[tuple[Tensor, bool]] | None = None
        """In a group of broadcasts: their tensors so far, and whether this rank is the root."""
        self._replays: dict[object, Action] = {}

    @contextlib.contextmanager
    def as_rank(self, rank: int, size: int) -> Iterator[None]:
        """Be this rank of torch.distributed's default group."""
        methods: dict[str, Callable[..., Work | None]] = dict.fromkeys(_NOT_SIMULATED, _refuse)
        methods |= {
            "allreduce": self._all_reduce,
            "reduce": self._reduce,
            "broadcast": self._broadcast,
            "allgather": self._all_gather_lists,
            "alltoall": self._all_to_all_lists,
            "reduce_scatter": self._reduce_scatter_lists,
            START_GROUP: self._start_group,
            END_GROUP: self._end_group,
        }
        methods |= dict.fromkeys(FLAT_COLLECTIVES["all_gather"], self._all_gather)
        methods |= dict.fromkeys(FLAT_COLLECTIVES["reduce_scatter"], self._reduce_scatter)
        methods |= dict.fromkeys(FLAT_COLLECTIVES["all_to_all"], self._all_to_all)
        init_fake_process_group(rank, size)
        with contextlib.ExitStack() as stack:
            stack.callback(dist.destroy_process_group)
            for name, method in methods.items():
                if hasattr(dist.ProcessGroup, name):
                    stack.enter_context(
                        mock.patch.object(dist.ProcessGroup, name, _unbound(method))
                    )
            # So that polarmesh takes the paths that it takes on NCCL.
            backends = f"{self._device.type}:nccl"
            stack.enter_context(
                mock.patch.object(dist, "get_backend_config", return_value=backends)
            )
            yield

    def _all_reduce(self, group: Group, tensors: list[Tensor], options: Any = None) -> Work:
        (tensor,) = tensors
        _reduce_into(tensor, tensor, group, options)
        return self._start([], 2 * tensor.nbytes * (1 - 1 / group.size()))

    def _reduce(self, group: Group, tensors: list[Tensor], options: Any) -> Work:
        (tensor,) = tensors
        if group.rank() == options.rootRank:
            _reduce_into(tensor, tensor, group, options)
        else:
            read(tensor)
        return self._start([], tensor.nbytes)

    def _broadcast(self, group: Group, tensors: list[Tensor], options: Any) -> Work | None:
        (tensor,) = tensors
        if self._grouped is not None:
            self._grouped.append((tensor, group.rank() == options.rootRank))
            return None
        if group.rank() == options.rootRank:
            read(tensor)
        elif tensor.nbytes >= LARGE_BYTES:
            return self._start([(tensor, self._noise)], tensor.nbytes)
        return self._start([], tensor.nbytes)

    def _start_group(self, group: Group, device: torch.device) -> None:
        self._grouped = []

    def _end_group(self, group: Group, device: torch.device) -> Work:
        """The same reads and writes as one by one. Like NCCL's, they cost the host one launch."""
        calls, self._grouped = self._grouped or [], None
        large = [(tensor, is_root) for tensor, is_root in calls if tensor.nbytes >= LARGE_BYTES]
        pairs = [(tensor, self._noise) for tensor, is_root in large if not is_root]
        is_ideal = isinstance(self.link, IdealGpuLink)
        key = tuple((tensor.data_ptr(), tensor.nbytes, is_root) for tensor, is_root in large)
        if key not in self._replays:
            if len(self._replays) == _MOST_REPLAYS:
                self._replays.clear()
            reads = [partial(read, tensor) for tensor, is_root in large if is_root]
            writes = [partial(copy, [pair]) for pair in pairs if is_ideal]
            self._replays[key] = _as_one_call([*reads, *writes], self._device)
        self._replays[key]()
        return self._start([] if is_ideal else pairs, sum(tensor.nbytes for tensor, _ in calls))

    def _all_gather(
        self, group: Group, target: Tensor, source: Tensor, options: Any = None
    ) -> Work:
        flat, first = target.view(-1), group.rank() * source.numel()
        parts = [flat]
        if flat.data_ptr() + group.rank() * source.nbytes == source.data_ptr():  # in place
            parts = [flat[:first], flat[first + source.numel() :]]
        return self._start([(part, source) for part in parts], target.nbytes - source.nbytes)

    def _all_gather_lists(
        self, group: Group, targets: list[list[Tensor]], sources: list[Tensor], options: Any = None
    ) -> Work:
        pairs = [(target, sources[0]) for target in targets[0]]
        return self._start(pairs, _bytes_of_others(targets[0], group))

    def _reduce_scatter(
        self, group: Group, target: Tensor, source: Tensor, options: Any = None
    ) -> Work:
        read(source)
        own = source.view(group.size(), *target.shape)[group.rank()]
        _reduce_into(target, own, group, options)
        return self._start([], source.nbytes - target.nbytes)

    def _reduce_scatter_lists(
        self, group: Group, targets: list[Tensor], sources: list[list[Tensor]], options: Any = None
    ) -> Work:
        for source in sources[0]:
            read(source)
        _reduce_into(targets[0], sources[0][group.rank()], group, options)
        return self._start([], _bytes_of_others(sources[0], group))

    def _all_to_all(
        self,
        group: Group,
        target: Tensor,
        source: Tensor,
        received: Sequence[int],
        sent: Sequence[int],
        options: Any = None,
    ) -> Work:
        def remote(tensor: Tensor, rows: Sequence[int]) -> float:
            own: float = rows[group.rank()] / (sum(rows) or 1) if rows else 1 / group.size()
            return tensor.nbytes * (1 - own)

        return self._start([(target, source)], max(remote(target, received), remote(source, sent)))

    def _all_to_all_lists(
        self, group: Group, targets: list[Tensor], sources: list[Tensor], options: Any = None
    ) -> Work:
        nbytes = max(_bytes_of_others(targets, group), _bytes_of_others(sources, group))
        return self._start(list(zip(targets, sources, strict=True)), nbytes)

    def _start(self, pairs: Sequence[tuple[Tensor, Tensor]], nbytes: float) -> Work:
        self.nbytes += nbytes
        filled = [(t, s if s.numel() else self._noise) for t, s in pairs if t.numel()]
        return self.link.start(filled, nbytes)


def _as_one_call(actions: Sequence[Action], device: torch.device) -> Action:
    run = partial(run_in_turn, [actions])
    if device.type != "cuda" or not actions:
        return run
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # torch's, since reductions allocate
        run()
    return graph.replay


def _unbound(method: Callable[..., Work | None]) -> Callable[..., Work | None]:
    """A plain function, which Python passes the group to."""
    return lambda *arguments, **keywords: method(*arguments, **keywords)


def _refuse(*arguments: object, **keywords: object) -> Work:
    raise NotImplementedError(f"the simulated network has none of {', '.join(_NOT_SIMULATED)}")


def _reduce_into(target: Tensor, own: Tensor, group: Group, options: Any) -> None:
    is_sum = options is None or options.reduceOp == dist.ReduceOp.SUM
    torch.mul(own, group.size() if is_sum else 1, out=target)


def _bytes_of_others(tensors: Sequence[Tensor], group: Group) -> int:
    own: Tensor = tensors[group.rank()]
    return sum(tensor.nbytes for tensor in tensors) - own.nbytes
