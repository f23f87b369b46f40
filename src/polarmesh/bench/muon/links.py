"""How a simulated collective's bytes arrive, and when."""

import math
import time
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.kernels.runtime.graphs import own_stream
from polarmesh.kernels.runtime.probe import probe

LARGE_BYTES = 2**18
"""A message from this size up is taken for matrices. A smaller one may be a digest or a flag."""
MULTIPROCESSORS = 16

Pairs = Sequence[tuple[Tensor, Tensor]]
"""Each target, with the source whose repeats fill it. All are contiguous, and none is empty."""

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_TRIAL_SECONDS, _MOST_TRIAL_BYTES = 2e-3, 2**28


class Work(Protocol):
    """A simulated collective that has started, with the methods of torch's `Work`."""

    def wait(self, timeout: object = None) -> bool: ...
    def is_completed(self) -> bool: ...


class Link(Protocol):
    """A simulated connection to the other ranks, which takes the time that a real one would."""

    def start(self, pairs: Pairs, nbytes: float) -> Work:
        """Deliver `pairs`, in a collective that takes `nbytes` over the link."""


class HostLink:
    """A link on a CPU. The data arrives at once, and waiting takes until the link would be done."""

    def __init__(self, gb_s: float | None) -> None:
        self._bytes_per_second, self._free_at = 1e9 * (gb_s or math.inf), 0.0

    def start(self, pairs: Pairs, nbytes: float) -> Work:
        self._free_at = max(self._free_at, time.perf_counter()) + nbytes / self._bytes_per_second
        copy(pairs)
        return _HostWork(self._free_at)


class IdealGpuLink:
    """A copy on the current stream."""

    def start(self, pairs: Pairs, nbytes: float) -> Work:
        copy(pairs)
        return _GpuWork(torch.cuda.current_stream().record_event(), ())


class GpuLink:
    """One kernel for each collective, with the clusters, stream and priority that NCCL's has."""

    def __init__(self, device: torch.device, gb_s: float, multiprocessors: int) -> None:
        if not (triton := probe(device)).usable:
            raise ValueError(f"--link-gb-s needs Triton on a GPU, but {triton.reason_and_fix}")
        if multiprocessors > (
            most := torch.cuda.get_device_properties(device).multi_processor_count
        ):
            raise ValueError(f"--link-sms is {multiprocessors}; pass at most this GPU's {most}")
        from polarmesh.kernels.runtime import link

        self._kernel, self._device = link, device
        self._bytes_per_second, self._multiprocessors = 1e9 * gb_s, multiprocessors
        self._cluster = link.CLUSTER if torch.cuda.get_device_capability(device) >= (9, 0) else 1
        self._stream = own_stream(device, "link")

    def start(self, pairs: Pairs, nbytes: float) -> Work:
        if any(_word_size(*pair) != 8 for pair in pairs):
            copy(pairs)
            pairs = ()
        copies = [
            self._kernel.Copy(
                target.data_ptr(), target.nbytes // 8, source.data_ptr(), source.nbytes // 8,
                _mask(source, 8),
            )
            for target, source in pairs
        ]  # fmt: skip
        table = self._kernel.transfer_table(copies, nbytes / self._bytes_per_second)
        issuing = torch.cuda.current_stream()
        with torch.cuda.stream(self._stream):
            table = table.pin_memory().to(self._device, non_blocking=True)
            self._stream.wait_stream(issuing)
            self._kernel.transfer_call(table, self._multiprocessors, self._cluster)()
        return _GpuWork(self._stream.record_event(), pairs)

    def measure_gb_s(self, ranks: int) -> float:
        """What a large all-to-all reaches on an idle GPU. Too few multiprocessors fall short."""
        size = 8 * math.ceil(min(self._bytes_per_second * _TRIAL_SECONDS, _MOST_TRIAL_BYTES) / 8)
        target, source = torch.zeros(2, size, dtype=torch.uint8, device=self._device)
        nbytes = size * (1 - 1 / ranks)
        self.start([(target, source)], nbytes).wait()  # compiles the kernel
        torch.cuda.synchronize(self._device)
        began = time.perf_counter()
        for _ in range(16):
            self.start([(target, source)], nbytes)
        torch.cuda.synchronize(self._device)
        return 16 * nbytes / (time.perf_counter() - began) / 1e9


class _HostWork:
    def __init__(self, ends_at: float) -> None:
        self._ends_at = ends_at

    def wait(self, timeout: object = None) -> bool:
        if (left := self._ends_at - time.perf_counter()) > 0:
            time.sleep(left)
        return True

    def is_completed(self) -> bool:
        return time.perf_counter() >= self._ends_at


class _GpuWork:
    def __init__(self, end: Any, in_use: Pairs) -> None:
        # As torch does for NCCL, keep the tensors' memory from reuse until someone has waited.
        self._end, self._in_use = end, in_use

    def wait(self, timeout: object = None) -> bool:
        torch.cuda.current_stream().wait_event(self._end)
        self._in_use = ()
        return True

    def is_completed(self) -> bool:
        return bool(self._end.query())


def read(tensor: Tensor) -> None:
    """Cause the memory traffic of sending it."""
    if tensor.nbytes >= LARGE_BYTES:
        _as_words(tensor, _word_size(tensor, tensor)).amax()


def copy(pairs: Pairs) -> None:
    if len(pairs) > 1 and all(t.shape == s.shape and t.dtype == s.dtype for t, s in pairs):
        foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
        return
    for target, source in pairs:
        size = _word_size(target, source)
        mask = _mask(source, size)
        target, source = _as_words(target, size), _as_words(source, size)
        repeats, rest = divmod(len(target), len(source))
        parts = [(target[: len(target) - rest].view(-1, len(source)), source)] if repeats else []
        parts += [(target[-rest:], source[:rest])] if rest else []
        for into, words in parts:
            if mask == -1:
                into.copy_(words)
            else:
                torch.bitwise_and(words.expand_as(into), mask, out=into)


def _as_words(tensor: Tensor, size: int) -> Tensor:
    return tensor.view(-1).view(torch.uint8).view(_WORDS[size])


def _word_size(target: Tensor, source: Tensor) -> int:
    """The widest that fits both: a copy by bytes would be several times slower."""
    return math.gcd(8, target.data_ptr(), target.nbytes, source.data_ptr(), source.nbytes)


def _mask(source: Tensor, word_size: int) -> int:
    """Matrices sent as bytes may have padding that nobody wrote, and here it lands among the data.

    Clearing bit 14 of every two bytes brings a float of any width under 2, and so makes it finite.
    """
    if source.dtype != torch.uint8 or source.nbytes < LARGE_BYTES or word_size == 1:
        return -1
    return ~(0x4000_4000_4000_4000 % (1 << 8 * word_size))
