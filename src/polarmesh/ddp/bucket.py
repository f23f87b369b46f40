"""A bucket: the gradients of several parameters in one buffer, averaged by one all-reduce."""

import itertools
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from polarmesh._compat import foreach_copy_
from polarmesh.comm import Communicator
from polarmesh.ddp._compat import use_count, version
from polarmesh.ddp.packing import gradient_dtype, real
from polarmesh.ddp.sent_gradient import mark_sent, unmark_sent

# In elements. Optimizer kernels load whole vectors only from aligned gradients.
_ALIGNMENT = 32


class Bucket:
    """The buffer holds a slot for each parameter, then `flag_count` flags.

    `start` copies the gradients in and leaves the originals alone, so it can be repeated. `deliver`
    makes the slots themselves the gradients, which saves copying them back.
    """

    def __init__(self, parameters: Sequence[Tensor], comm: Communicator, flag_count: int) -> None:
        self.parameters = list(parameters)
        self._comm = comm
        self._dtype, self._device = gradient_dtype(parameters[0]), parameters[0].device
        sizes = (-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters)
        self._offsets = [0, *itertools.accumulate(sizes)]
        self._flag_count = flag_count
        # On the CPU, dividing while copying saves a pass over memory. In 16 bits it would flush
        # small gradients to zero, so there the communicator averages.
        self._divide_first = self._device.type == "cpu" and self._dtype.itemsize >= 4
        self._slots_become_gradients = True
        self._flags_values: Sequence[bool] = ()
        self._flags_source = torch.empty(0)
        self._waits: list[Callable[[], object]] = []
        self._copied: list[tuple[Tensor | None, int]] = []
        self._allocate()

    def _allocate(self) -> None:
        size = self._offsets[-1] + self._flag_count
        self._buffer = torch.zeros(max(size, 1), dtype=self._dtype, device=self._device)
        self._real_buffer = real(self._buffer)
        # The slots see the buffer through a storage of their own, so that counting its users
        # finds those who hold a gradient, and not a back end that has yet to let go.
        self._slot_storage = self._buffer.untyped_storage()[:]
        window = self._buffer.new_empty(0).set_(self._slot_storage)
        self._slots = [
            window[offset : offset + parameter.numel()].view(parameter.shape)
            for offset, parameter in zip(self._offsets, self.parameters, strict=False)
        ]
        self._flags = self._buffer[self._offsets[-1] : size]
        del window
        self._usual_users = use_count(self._slot_storage)

    @torch.no_grad()
    def start(self, flags: Sequence[bool] = ()) -> None:
        """Start averaging the gradients as they are now."""
        if self._slots_become_gradients and use_count(self._slot_storage) > self._usual_users:
            # The last result is still held: the user kept it, or zeroes gradients in place.
            # Leave it to them, and hand over copies from now on.
            self._slots_become_gradients = False
            self._allocate()

        gradients = [parameter.grad for parameter in self.parameters]
        self._copied = [(grad, 0 if grad is None else version(grad)) for grad in gradients]
        slots, sources = [], []
        for slot, gradient in zip(self._slots, gradients, strict=True):
            if gradient is None:
                slot.zero_()
            else:
                self._check_unmoved(gradient)
                slots.append(slot)
                sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
        if flags:
            if flags != self._flags_values:  # a copy from the host waits for the GPU
                self._flags_source = self._buffer.new_tensor(flags)
                self._flags_values = flags
            slots.append(self._flags)
            sources.append(self._flags_source)

        if self._divide_first:
            for slot, source in zip(slots, sources, strict=True):
                torch.mul(source, 1 / self._comm.size, out=slot)
        elif slots:
            foreach_copy_(slots, sources)
        self._waits = self._start_collectives("sum" if self._divide_first else "avg")

    def _start_collectives(self, op: str) -> list[Callable[[], object]]:
        """Returns the calls that complete them."""
        return [self._comm.all_reduce(self._real_buffer, op=op, async_op=True).wait]

    def _check_unmoved(self, gradient: Tensor) -> None:
        if gradient.dtype != self._dtype or gradient.device != self._device:
            raise ValueError(
                f"A parameter of shape {tuple(gradient.shape)} was {self._dtype} on "
                f"{self._device} when the GradientAverager was made, and is now {gradient.dtype} "
                f"on {gradient.device}. Convert and move the model first."
            )

    def watch_for_edits(self) -> None:
        """Make `is_current` see edits through `.grad.data` too. Call it after an early `start`."""
        for gradient, _ in self._copied:
            mark_sent(gradient)

    def stop_watching(self) -> None:
        for gradient, _ in self._copied:
            unmark_sent(gradient)

    def is_current(self) -> bool:
        """Whether autograd saw no change to a gradient since `start`."""
        return all(
            parameter.grad is gradient and (gradient is None or version(gradient) == seen)
            for parameter, (gradient, seen) in zip(self.parameters, self._copied, strict=True)
        )

    @torch.no_grad()
    def magnitudes(self) -> Tensor:
        """Each gradient's largest entry, which also shows changes that autograd does not see."""
        gradients = (parameter.grad for parameter in self.parameters)
        dense = [g for g in gradients if g is not None and g.numel() and not g.is_sparse]
        if not dense:
            return torch.empty(0)
        return torch.stack([real(g.resolve_conj()).abs().max() for g in dense]).nan_to_num()

    def wait(self) -> None:
        while self._waits:
            self._waits.pop(0)()

    def flags(self) -> list[bool]:
        """Returns which flags any rank has set. Call `wait` first. This waits for the GPU."""
        return [bool(mean) for mean in self._flags.tolist()]

    @torch.no_grad()
    def deliver(self, unused: Container[int]) -> None:
        """Hand the means to the parameters whose id is not in `unused`. Call `wait` first."""
        self._copied = []
        targets, slots = [], []
        for parameter, slot in zip(self.parameters, self._slots, strict=True):
            if id(parameter) in unused:
                continue
            # Fused optimizers need a gradient with its parameter's strides; slots are row-major.
            if self._slots_become_gradients and parameter.is_contiguous():
                parameter.grad = slot.data  # Each gradient gets a version counter of its own.
                continue
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter, dtype=self._dtype)
            targets.append(parameter.grad)
            slots.append(slot)
        if targets:
            foreach_copy_(targets, slots)
