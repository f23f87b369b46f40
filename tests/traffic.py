"""Counts the collectives that polarmesh starts."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

import polarmesh as pm
from polarmesh.comm.operations import Operations


class Call(NamedTuple):
    name: str
    dtype: torch.dtype
    nbytes: int
    """Of what an all-gather returns, or of what any other call sends; a rank's own share too."""


@contextlib.contextmanager
def recorded():
    calls = []

    def recording(name):
        original = getattr(pm.Communicator, name)

        def call(comm, tensor, *args, **options):
            factor = comm.size if name == "all_gather" else 1
            calls.append(Call(name, tensor.dtype, factor * tensor.nbytes))
            return original(comm, tensor, *args, **options)

        return mock.patch.object(pm.Communicator, name, call)

    def broadcasts(operations, tensors, roots, original=Operations.broadcasts):
        calls.append(Call("broadcast", tensors[0].dtype, sum(t.nbytes for t in tensors)))
        return original(operations, tensors, roots)

    names = "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.enter_context(recording(name))
        stack.enter_context(mock.patch.object(Operations, "broadcasts", broadcasts))
        yield calls


@contextlib.contextmanager
def in_flight():
    """For each collective: its communicator, and those of the calls that nothing had waited for."""
    starts, pending = [], {}

    def following(name):
        original = getattr(pm.Communicator, name)

        def call(comm, *args, **options):
            starts.append((comm, set(pending.values())))
            result = original(comm, *args, **options)
            if not options.get("async_op"):
                return result
            pending[result] = comm

            def wait():
                pending.pop(result, None)
                return result.wait()

            return mock.Mock(wait=wait)

        return mock.patch.object(pm.Communicator, name, call)

    with following("all_reduce"), following("all_gather"), following("all_to_all"):
        yield starts
