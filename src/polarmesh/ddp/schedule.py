"""Starts the buckets during backward, in one order on all ranks, and completes them after it."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.control import control_device
from polarmesh.ddp.bucket import Bucket
from polarmesh.ddp.packing import group
from polarmesh.errors import PolarmeshError


def reading_is_free(comm: Communicator) -> bool:
    """Whether the host has waited for a result anyway by the time that it could read it."""
    return control_device(comm).type == "cpu"


class BucketSchedule:
    """Averages the gradients of `parameters`, which are listed as backward is expected to go.

    Every rank starts every bucket once a step, and in order, whatever its backward pass touched:
    so the collectives always match. The last bucket waits for `complete` and carries flags, one
    for each parameter that has a gradient, one for "a bucket was started too early", and one for
    "the buckets go to the right owners".

    Starting early assumes that the gradients will not change again. A second backward pass, or a
    weight shared between reentrant checkpoints, does change them. Then the ranks average once more
    and stop overlapping.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        comm: Communicator,
        bucket_bytes: float,
        *,
        overlap: bool,
        make_bucket: Callable[[Sequence[Tensor], Communicator, int], Bucket] = Bucket,
    ) -> None:
        self.overlap = overlap
        self._parameters = list(parameters)
        *early, last = group(parameters, bucket_bytes)
        self._early = [make_bucket(run, comm, 0) for run in early]
        self._last = make_bucket(last, comm, len(parameters) + 2)
        self._bucket_of = {id(p): index for index, run in enumerate(early) for p in run}
        # Under NCCL, reading the flags makes the host wait for the GPU. It is done in the first,
        # trial step, which shows up a loop that cannot overlap, and later only when it must be.
        self._trial = True
        self._reading_is_free = reading_is_free(comm)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._reset()

    def _reset(self) -> None:
        self._started = 0
        self._awaited = [{id(p) for p in bucket.parameters} for bucket in self._early]
        self._magnitudes: list[Tensor] = []
        self._streams: set[torch.Stream] = set()

    def gradient_is_ready(self, parameter: Tensor) -> None:
        index = self._bucket_of.get(id(parameter))
        if index is None or not self.overlap:
            return
        with self._lock:
            if parameter.is_cuda or parameter.is_xpu:
                self._streams.add(torch.accelerator.current_stream(parameter.get_device()))
            self._awaited[index].discard(id(parameter))
            while self._started < len(self._early) and not self._awaited[self._started]:
                self._start_early(self._early[self._started])
                self._started += 1

    def _start_early(self, bucket: Bucket) -> None:
        if bucket.parameters[0].is_cuda or bucket.parameters[0].is_xpu:
            # A model that uses several streams computes its gradients on several.
            current = torch.accelerator.current_stream(bucket.parameters[0].get_device())
            for stream in self._streams - {current}:
                current.wait_stream(stream)
        if self._trial:
            self._magnitudes.append(bucket.magnitudes())
        bucket.start()
        bucket.watch_for_edits()

    def complete(self, owners_fit: bool = True) -> bool:
        """Leave each parameter with the mean of the gradients that the ranks hold now.

        If the owners fit on no rank, it changes nothing and returns False. If they fit on only
        some, it goes ahead, and the optimizer's step tells every rank how they differ.
        """
        present = [parameter.grad is not None for parameter in self._parameters]
        self.stop_watching()
        too_early = not self._started_buckets_are_current()
        for bucket in self._early[self._started :]:
            bucket.start()
        self._last.start([*present, too_early, owners_fit])
        self.wait()
        self._reset()

        all_ranks_read = self._reading_is_free or self._trial
        self._trial = False
        # A rank that has every gradient knows without asking that none is unused.
        if all_ranks_read or not all(present) or not owners_fit:
            *present, too_early, owners_fit = self._last.flags()
        if not owners_fit:
            return False
        if too_early:
            self.overlap = False
            if not all_ranks_read:
                raise PolarmeshError(
                    "A gradient changed after it was sent for averaging. Run every backward pass "
                    "but the last under no_sync(), and change gradients only after finish(); "
                    "or make the GradientAverager with overlap=False."
                )
            for bucket in self._early:
                bucket.start()
            self.wait()

        unused = {id(p) for p, used in zip(self._parameters, present, strict=True) if not used}
        for bucket in (*self._early, self._last):
            bucket.deliver(unused)
        return True

    def stop_watching(self) -> None:
        """Make the gradients of the buckets that started early plain tensors again."""
        for bucket in self._early[: self._started]:
            bucket.stop_watching()

    def _started_buckets_are_current(self) -> bool:
        started = self._early[: self._started]
        return all(bucket.is_current() for bucket in started) and all(
            torch.equal(bucket.magnitudes(), before)
            for bucket, before in zip(started, self._magnitudes, strict=False)
        )

    def wait(self) -> None:
        for bucket in (*self._early, self._last):
            bucket.wait()
