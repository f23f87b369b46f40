"""Gradient averaging that overlaps with backward."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import TracebackType
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from polarmesh.comm import Communicator
from polarmesh.comm.control import gather_json
from polarmesh.ddp import _compat, packing
from polarmesh.ddp.arriving import read_on_other_streams, wait_before_forward
from polarmesh.ddp.average import average
from polarmesh.ddp.bucket import Bucket
from polarmesh.ddp.checks import (
    check_communicator,
    check_forward_can_overlap,
    check_same,
    check_tensor,
    describe,
    describe_owners,
)
from polarmesh.ddp.guard import Unaveraged
from polarmesh.ddp.owner_bucket import OwnerBucket
from polarmesh.ddp.owners import Owners, link_to
from polarmesh.ddp.schedule import BucketSchedule
from polarmesh.ddp.sharded_gradient import unshard_gradient
from polarmesh.ddp.splits import split_for
from polarmesh.errors import PolarmeshError

_NEVER_USED = (
    "A GradientAverager was dropped before it averaged anything. "
    "Keep it in a variable, and call its finish() after each backward pass.",
    RuntimeWarning,
)
_NEVER_CLOSED = (
    "A GradientAverager was dropped without close(), so its threads and connections last until "
    "the next one is made. Use it in a `with` block.",
    ResourceWarning,
)
_AVERAGERS: weakref.WeakSet["GradientAverager"] = weakref.WeakSet()


class GradientAverager:
    """Keeps the ranks' copies of a model equal, averaging gradients while backward still runs.

    Making one is collective: it checks that the ranks' models match and gives them all rank 0's
    parameters and buffers. The model is not wrapped. Each step is::

        loss.backward()
        averager.finish()
        optimizer.step()

    Args:
        model: This rank's copy, already on its device and in its dtypes.
        comm: The ranks to average over. The buckets use a split of it, not `comm` itself.
        bucket_mib: How many MiB of gradients share one all-reduce.
        overlap: Whether buckets start during backward, or all in `finish`.
        broadcast_buffers: Whether `finish` also copies rank 0's persistent buffers, such as batch
            norm statistics, to the other ranks.
        optimizer: A `Muon` with `shard_state=True` and this `comm`. Each gradient is then averaged
            only on the rank that steps it, which halves its traffic. After `finish`, `.grad` can
            be scaled or zeroed, but not read: clip with the optimizer's `max_grad_norm`.
        overlap_forward: With `optimizer`, whether its step returns while the new weights are still
            arriving. Whatever uses a parameter then waits for it. If you hold a view of one, the
            step itself waits for it.

    Raises:
        CommunicationError: on every rank, if the ranks' models or options differ.
    """

    def __init__(
        self,
        model: nn.Module,
        comm: Communicator,
        *,
        bucket_mib: float = 25.0,
        overlap: bool = True,
        broadcast_buffers: bool = True,
        optimizer: torch.optim.Optimizer | None = None,
        overlap_forward: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, not {type(model).__name__}. "
                "For bare parameters, use polarmesh.average_gradients."
            )
        check_communicator(comm)
        if not isinstance(bucket_mib, int | float):
            raise TypeError(f"bucket_mib must be a number, not {bucket_mib!r}.")
        if not bucket_mib > 0:
            raise ValueError(f"bucket_mib must be above 0, not {bucket_mib}.")
        if overlap_forward:
            check_forward_can_overlap(model, optimizer)
        self._link = None if optimizer is None else link_to(optimizer, comm)
        self._owners: Owners = {}
        self._overlap_forward = bool(overlap_forward) and comm.size > 1
        self._model, self._comm, self._given_comm = model, comm, comm
        self._bucket_bytes = float(bucket_mib) * packing.MEBIBYTE
        self._overlap, self._broadcast_buffers = bool(overlap), bool(broadcast_buffers)
        self._options = f"{bucket_mib=:g}, overlap={self._overlap}, "
        self._options += f"broadcast_buffers={self._broadcast_buffers}, "
        self._options += f"overlap_forward={self._overlap_forward}, "
        self._options += "no optimizer" if optimizer is None else "an optimizer"
        self._unaveraged = Unaveraged()
        self._syncing = True
        self._trainable: dict[int, Tensor] = {}
        self._frozen: dict[int, Tensor] = {}
        self._dense: list[Tensor] = []
        self._sparse: list[Tensor] = []
        self._buffer_kinds: list[tuple[torch.Size, torch.dtype]] = []
        self._schedule: BucketSchedule | None = None
        self._order_is_a_guess = True
        self._kept_views: list[Tensor] = []

        self._check_model()
        self._hooks = _Hooks(self)
        self._detach = weakref.finalize(self, self._hooks.remove)
        self._detach.atexit = False
        if comm.size > 1:
            packing.broadcast([*model.parameters(), *model.buffers()], comm)
            # How many buckets have started when backward ends may differ between ranks, so a
            # collective of the user's on the same communicator could be matched with a bucket.
            self._comm = split_for(self, comm)
            if self._link is not None:
                self._link.expect_sharded_gradients()
        self._track(self._scan_model()[0])
        self._hooks.warning = _NEVER_USED if comm.size > 1 else None
        _AVERAGERS.add(self)

    @property
    def overlap(self) -> bool:
        """Whether buckets start during backward. A loop that rules that out turns it off."""
        return self._overlap

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only accumulate. The next `finish` outside averages their sum."""
        previous, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = previous

    def finish(self) -> None:
        """Leave every gradient as its mean over the ranks, the same bits on each.

        Every rank calls it once a step, even one that ran no backward pass. A missing gradient
        counts as zero, and one missing on every rank stays None. Inside `no_sync` it does nothing.
        With an `optimizer`, only the rank that steps a part of a gradient gets its mean.
        """
        if not self._detach.alive:
            raise PolarmeshError("This GradientAverager is closed. Make a new one.")
        if not self._syncing:
            return
        if self._comm.size > 1:
            self._hooks.warning = _NEVER_CLOSED
            self._average()
        self._unaveraged.clear()

    def close(self) -> None:
        """Detach from the model and free the buckets. Collective; a second call does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._detach.alive:
            return
        self._hooks.warning = None
        self._detach()
        if self._schedule is not None:
            self._schedule.stop_watching()
        self._schedule, self._kept_views = None, []
        # After an exception, neither of these waits for the other ranks.
        if self._comm.size > 1:
            self._comm.__exit__(kind, error, traceback)
        if self._link is not None and self._overlap_forward and error is None:
            self._link.overlap_forward(None)

    def _average(self) -> None:
        owners_fit = True
        if self._link is not None:
            owners = self._link.owners()
            owners_fit = all(owners.get(id(p)) == self._owners.get(id(p)) for p in self._dense)
            for parameter in self._dense:  # an earlier mean that no backward pass has added to
                unshard_gradient(parameter)
        while self._schedule is not None and not self._schedule.complete(owners_fit):
            self._check_model()  # as after loading the optimizer's state, or adding a group to it
            self._plan()
            owners_fit = True
        if self._schedule is not None:
            self._overlap = self._schedule.overlap
        if self._sparse:
            average(self._sparse, self._comm)
        if self._order_is_a_guess:
            self._adopt_observed_order()

        new, buffers = self._scan_model()
        if new or _kinds(buffers) != self._buffer_kinds:  # a layer was unfrozen, added or replaced
            self._check_model()
            packing.broadcast(new, self._comm)
            average(new, self._comm)
            self._track(new)
        packing.broadcast(buffers, self._comm)
        if self._overlap_forward:
            # Holding a view of a parameter makes the optimizer's step wait for its weights.
            self._kept_views = [p.detach() for p in read_on_other_streams(self._hooks.waiting)]

    def _on_gradient(self, parameter: Tensor) -> None:
        if self._link is not None:
            unshard_gradient(parameter)
        self._unaveraged.add(parameter)
        if self._syncing and self._schedule is not None:
            self._schedule.gradient_is_ready(parameter)

    def _check_model(self) -> None:
        tensors: dict[str, Tensor] = {
            **{f"parameter {name!r}": tensor for name, tensor in self._model.named_parameters()},
            **{f"buffer {name!r}": tensor for name, tensor in self._model.named_buffers()},
        }
        for name, tensor in tensors.items():
            check_tensor(name, tensor, self._comm)
        if self._comm.size > 1:
            sparse = _sparse_weights(self._model)
            lines = [f"sparse gradients for {n}" for n, t in tensors.items() if id(t) in sparse]
            lines += [f"non-persistent buffer {n!r}" for n in _non_persistent_buffers(self._model)]
            self._owners = {} if self._link is None else self._link.owners()
            lines += describe_owners(tensors, self._owners)
            check_same(self._comm, [self._options, *describe(tensors), *lines])
        self._buffer_kinds = _kinds(self._scan_model()[1])

    def _scan_model(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters that are new or newly unfrozen, and the buffers to broadcast.

        It runs every step, where torch's own iterators, which build names, take much longer.
        """
        new: dict[int, Tensor] = {}
        buffers: dict[int, Tensor] = {}
        modules, seen = [self._model], {id(self._model)}
        for module in modules:
            children, parameters, named_buffers = _compat.direct_members(module)
            for child in children.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
            for p in parameters.values():
                if id(p) in self._trainable or p is None:
                    continue
                if p.requires_grad or id(p) not in self._frozen:
                    new[id(p)] = p
            for name, buffer in named_buffers.items():
                if buffer is not None and name not in _compat.non_persistent_buffers(module):
                    buffers[id(buffer)] = buffer
        return list(new.values()), list(buffers.values()) if self._broadcast_buffers else []

    def _track(self, new: list[Tensor]) -> None:
        new = [parameter for parameter in new if parameter.requires_grad]
        for parameter in new:
            self._hooks.watch(parameter)
        if self._overlap_forward:
            self._hooks.wait_in(self._model)
        # A parameter that is frozen later stays, since it may be unfrozen again.
        ever_trainable = {*self._trainable, *map(id, new)}
        self._trainable = {id(p): p for p in self._model.parameters() if id(p) in ever_trainable}
        self._frozen = {id(p): p for p in self._model.parameters() if id(p) not in ever_trainable}
        sparse = _sparse_weights(self._model)
        self._sparse = [p for p in self._trainable.values() if id(p) in sparse]
        # Until a step has shown better, expect backward to undo the order of definition.
        self._dense = [p for p in reversed(self._trainable.values()) if id(p) not in sparse]
        self._order_is_a_guess = True
        self._plan()

    def _adopt_observed_order(self) -> None:
        """Regroup as rank 0's backward pass went. What it left unused goes last, to delay none."""
        position = {id(parameter): index for index, parameter in enumerate(self._dense)}
        seen = [position[i] for i in self._unaveraged.ids_in_order_of_arrival() if i in position]
        order = dict.fromkeys([*gather_json(self._comm, seen)[0], *position.values()])
        self._dense = [self._dense[index] for index in order]
        self._order_is_a_guess = False
        self._plan()

    def _plan(self) -> None:
        self._schedule = None  # frees the old buckets before the new ones are made
        if self._dense and self._comm.size > 1:
            to_owners = partial(OwnerBucket, owners=self._owners, optimizers_comm=self._given_comm)
            self._schedule = BucketSchedule(
                self._dense,
                self._comm,
                self._bucket_bytes,
                overlap=self._overlap,
                make_bucket=to_owners if self._owners else Bucket,
            )
        if self._link is not None and self._overlap_forward:
            self._link.overlap_forward(self._dense[::-1])


def averaging_comm(parameters: Sequence[Tensor]) -> Communicator | None:
    """The ranks among which an open averager keeps any of these parameters equal."""
    for averager in _AVERAGERS:
        if averager._detach.alive and any(id(p) in averager._trainable for p in parameters):
            return averager._given_comm
    return None


class _Hooks:
    """Calls into an averager without keeping it alive, so that one that is dropped stops."""

    def __init__(self, averager: GradientAverager) -> None:
        self.warning: tuple[str, type[Warning]] | None = None
        """What to say if the averager is dropped now."""
        self._averager = weakref.ref(averager)
        self._unaveraged = averager._unaveraged
        self.waiting: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._handles: list[RemovableHandle] = [
            register_optimizer_step_pre_hook(self._around_step),
            register_optimizer_step_post_hook(self._around_step),  # for a closure's backward
        ]

    def watch(self, parameter: Tensor) -> None:
        register: Callable[..., RemovableHandle] = parameter.register_post_accumulate_grad_hook
        self._handles.append(register(self._after_gradient))

    def wait_in(self, model: nn.Module) -> None:
        for module in model.modules():
            if module not in self.waiting and _compat.direct_members(module)[1]:
                self.waiting.add(module)
                hook = module.register_forward_pre_hook(wait_before_forward, prepend=True)
                self._handles.append(hook)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self.warning is not None:
            warnings.warn(*self.warning, stacklevel=1)

    def _after_gradient(self, parameter: Tensor) -> None:
        if (averager := self._averager()) is not None:
            averager._on_gradient(parameter)

    def _around_step(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        self._unaveraged.check_step(optimizer)


def _sparse_weights(model: nn.Module) -> set[int]:
    return {
        id(module.weight)
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    }


def _non_persistent_buffers(model: nn.Module) -> list[str]:
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        for name in sorted(_compat.non_persistent_buffers(module))
    ]


def _kinds(tensors: list[Tensor]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
