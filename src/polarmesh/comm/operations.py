"""Gives each operation its meaning on logical values, whatever the tensor's layout and dtype.

A tensor that the back end can use as it is goes straight through: every line on that path counts,
since an NCCL call takes only microseconds. Any other is copied there and back.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polarmesh.comm.agreement import Call
from polarmesh.comm.buffers import (
    as_rank,
    as_sizes,
    blank_like,
    check_writable,
    is_usable,
    overlaps,
    result_for,
    staged,
    write_back,
)
from polarmesh.comm.handle import Handle
from polarmesh.comm.reductions import OPS, Reduction, reductions, unsupported_op
from polarmesh.comm.runner import Finish, Runner, Start
from polarmesh.comm.transport import Work

Outcome = Tensor | Handle[Tensor]


class Operations:
    """Checks and stages the tensors of a `Communicator`'s calls, and hands them to its runner."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._transport = transport = runner.transport
        self._reductions = reductions(transport.reducible, transport.size)

    def reduce(self, tensor: Tensor, op: str, root: int | None, async_op: bool) -> Outcome:
        """Reduce onto `root`, or onto every rank if it is None."""
        runner, transport = self._runner, self._transport
        name = "all_reduce" if root is None else "reduce"
        if runner.stopped:
            runner.refuse_if_stopped(name)
        usable = is_usable(tensor, transport)
        call = (name, tensor.dtype, tensor.shape, op, root)
        reduction = self._reduction(call)
        buffer, finish = tensor, None
        all_reduce: Start = transport.all_reduce
        if not (usable and reduction.as_is):
            values = tensor.data if usable else staged(tensor, transport)
            buffer = reduction.encode(values)
            in_order = buffer.is_cpu or not transport.needs_idle_stream
            if root is None and reduction.scale != 1 and in_order:
                all_reduce = partial(_scale_then, all_reduce, reduction.scale)
            else:
                buffer = reduction.scaled(buffer)
            if root is None or root == transport.rank:
                check_writable(tensor)
                finish = partial(_decode, reduction, buffer, values, None if usable else tensor)
        if not tensor.numel():
            return runner.run(call, None, (), None, tensor, async_op)
        if root is None:
            args: tuple[Any, ...] = (buffer, reduction.op)
            return runner.run(call, all_reduce, args, finish, tensor, async_op)
        args = (buffer, reduction.op, root)
        return runner.run(call, transport.reduce, args, finish, tensor, async_op)

    def broadcast(self, tensor: Tensor, root: int, async_op: bool) -> Outcome:
        runner, transport = self._runner, self._transport
        if runner.stopped:
            runner.refuse_if_stopped("broadcast")
        root = as_rank("root", root, transport.size)
        buffer, finish = self._broadcast_buffer(tensor, root)
        call = ("broadcast", tensor.dtype, tensor.shape, None, root)
        start = transport.broadcast if tensor.numel() else None
        return runner.run(call, start, (buffer, root), finish, tensor, async_op)

    def broadcasts(self, tensors: Sequence[Tensor], roots: Sequence[int]) -> Handle[None]:
        runner, transport = self._runner, self._transport
        if runner.stopped:
            runner.refuse_if_stopped("broadcast")
        buffers, finishes = [], []
        for tensor, root in zip(tensors, roots, strict=True):
            buffer, finish = self._broadcast_buffer(tensor, root)
            buffers.append(buffer)
            finishes += [finish] if finish else []

        def start(_: Tensor, overlap: bool) -> Work | None:
            return transport.broadcasts(buffers, roots, overlap)

        def finish_all() -> None:
            for each in finishes:
                each()

        call = ("broadcast", torch.uint8, (len(buffers), sum(each.nbytes for each in buffers)))
        # The runner takes the stream to wait for from the tensor among the arguments.
        handle = runner.run(call, start, (buffers[0],), finish_all, None, True)
        assert handle is not None
        return handle

    def _broadcast_buffer(self, tensor: Tensor, root: int) -> tuple[Tensor, Finish]:
        if is_usable(tensor, self._transport):
            return tensor, None
        if root == self._transport.rank:
            return staged(tensor, self._transport), None
        return self._staging_buffer(tensor)

    def all_gather(self, tensor: Tensor, out: Tensor | None, async_op: bool) -> Outcome:
        runner, transport = self._runner, self._transport
        source = self._source("all_gather", tensor)
        shape = tensor.shape
        call = ("all_gather", tensor.dtype, shape)
        rows, *rest = shape or (1,)
        result = self._result(call, tensor, (rows * transport.size, *rest), out)
        target, finish = self._target(result, source, fresh=out is None)
        start = transport.all_gather if tensor.numel() else None
        return runner.run(call, start, (source, target), finish, result, async_op)

    def reduce_scatter(
        self, tensor: Tensor, op: str, out: Tensor | None, async_op: bool
    ) -> Outcome:
        runner, transport = self._runner, self._transport
        source = self._source("reduce_scatter", tensor)
        shape = tensor.shape
        call = ("reduce_scatter", tensor.dtype, shape, op)
        reduction = self._reduction(call)
        if not shape or shape[0] % transport.size:
            runner.reject(call, self._indivisible(call, "pad it"))
        rows, *rest = shape
        result = self._result(call, tensor, (rows // transport.size, *rest), out)
        target, finish = self._target(result, source, fresh=out is None)
        if not reduction.as_is:
            source, values = reduction.scaled(reduction.encode(source.detach())), target.data
            if source.dtype != values.dtype:
                target = source.new_empty(source.numel() // transport.size)
            finish = partial(_decode, reduction, target.data, values, finish and result)
        start = transport.reduce_scatter if tensor.numel() else None
        return runner.run(call, start, (source, target, reduction.op), finish, result, async_op)

    def all_to_all(
        self,
        tensor: Tensor,
        send_sizes: Sequence[int] | None,
        recv_sizes: Sequence[int] | None,
        out: Tensor | None,
        async_op: bool,
    ) -> Outcome:
        runner, transport = self._runner, self._transport
        source = self._source("all_to_all", tensor)
        shape, size = tensor.shape, transport.size
        call: tuple[Any, ...] = ("all_to_all", tensor.dtype, shape)
        received = None if recv_sizes is None else as_sizes("recv_sizes", recv_sizes, size)
        if not shape or (send_sizes is None and shape[0] % size):
            runner.reject(call, self._indivisible(call, "pass send_sizes"))
        rows, *rest = shape
        if send_sizes is None:
            sent = [rows // size] * size
            received = received or sent
        else:
            sent = as_sizes("send_sizes", send_sizes, size)
            if sum(sent) != rows:
                problem = f"send_sizes {sent} must add up to the tensor's {rows} rows"
                runner.reject(call, ValueError(problem))
        if received is None:
            runner.run((*call, None, None, sent), None, (), None, None, False)
            everyone = runner.exclusive("all_to_all", partial(runner.control.gather_integers, sent))
            received = [sizes[transport.rank] for sizes in everyone]
        call = (*call, None, None, sent, received)
        if sent[transport.rank] != received[transport.rank]:
            problem = f"send_sizes {sent} and recv_sizes {received} differ for this rank itself"
            runner.reject(call, ValueError(problem))
        result = self._result(call, tensor, (sum(received), *rest), out)
        target, finish = self._target(result, source, fresh=out is None)
        if rest:
            width = math.prod(rest)
            sent, received = [n * width for n in sent], [n * width for n in received]
        args = (source, target, sent, received)
        return runner.run(call, transport.all_to_all, args, finish, result, async_op)

    def send(self, tensor: Tensor, peer: int, async_op: bool) -> Handle[None] | None:
        source = self._source("send", tensor)
        call = Call("send", tensor.dtype, tensor.shape)
        return self._runner.message(call, source, self._peer(peer), None, None, async_op)

    def recv(self, tensor: Tensor, peer: int, async_op: bool) -> Outcome:
        if self._runner.stopped:
            self._runner.refuse_if_stopped("recv")
        usable = is_usable(tensor, self._transport)
        buffer, finish = (tensor, None) if usable else self._staging_buffer(tensor)
        call = Call("recv", tensor.dtype, tensor.shape)
        return self._runner.message(call, buffer, self._peer(peer), finish, tensor, async_op)

    def _source(self, name: str, tensor: Tensor) -> Tensor:
        if self._runner.stopped:
            self._runner.refuse_if_stopped(name)
        return tensor if is_usable(tensor, self._transport) else staged(tensor, self._transport)

    def _result(
        self, call: tuple[Any, ...], tensor: Tensor, shape: tuple[int, ...], out: Tensor | None
    ) -> Tensor:
        try:
            return result_for(tensor, shape, out)
        except ValueError as error:
            self._runner.reject(call, error)

    def _target(self, result: Tensor, source: Tensor, fresh: bool) -> tuple[Tensor, Finish]:
        """Where the back end should write `result`."""
        if fresh:
            direct = self._transport.reaches(result)
        else:
            direct = is_usable(result, self._transport) and not overlaps(source, result)
        return (result, None) if direct else self._staging_buffer(result)

    def _staging_buffer(self, tensor: Tensor) -> tuple[Tensor, Finish]:
        check_writable(tensor)
        buffer = blank_like(tensor, self._transport)
        return buffer, partial(write_back, tensor, buffer)

    def _reduction(self, call: tuple[Any, ...]) -> Reduction:
        dtype, op = call[1], call[3]
        if not isinstance(op, str) or op not in OPS:
            raise ValueError(f"op must be one of {', '.join(map(repr, OPS))}, not {op!r}")
        if (reduction := self._reductions.get((dtype, op))) is None:
            self._runner.reject(call, unsupported_op(dtype, op))
        return reduction

    def _peer(self, peer: int) -> int:
        peer = as_rank("peer", peer, self._transport.size)
        if peer == self._transport.rank:
            raise ValueError(f"peer must be another rank, but {peer} is this one: copy the tensor")
        return peer

    def _indivisible(self, call: tuple[Any, ...], fix: str) -> ValueError:
        return ValueError(
            f"{call[0]} cannot split a tensor of shape {tuple(call[2])} evenly along dim 0 over "
            f"{self._transport.size} ranks: {fix if call[2] else 'give it a dimension'}"
        )


def _scale_then(start: Start, scale: float, buffer: Tensor, *args: Any) -> Work | None:
    """Scale in place to save a copy. That must wait until the ranks have agreed on the call."""
    with torch.inference_mode():
        buffer.mul_(scale)
    return start(buffer, *args)


def _decode(reduction: Reduction, reduced: Tensor, values: Tensor, original: Tensor | None) -> None:
    """Decode into `values`, then copy them to the user's tensor, if any."""
    with torch.inference_mode():  # the one mode that may write to tensors of either kind
        reduction.decode(reduced.data, values.data)
    if original is not None:
        write_back(original, values)
