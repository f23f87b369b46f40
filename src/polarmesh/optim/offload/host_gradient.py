"""One parameter's gradient in host memory, and its trips to and from the device."""

import torch
from torch import Tensor

from polarmesh.optim.offload.link import Link
from polarmesh.optim.offload.norms import MatrixNorms
from polarmesh.optim.tensors.host_memory import host_bytes, viewed_like


class HostGradient:
    """Each method queues its work behind that of the last, whichever stream is current."""

    def __init__(self, name: str, link: Link, like: Tensor, measure: MatrixNorms) -> None:
        self.name, self.link, self.measure = name, link, measure
        self.layout = torch.empty_like(like, device="meta")
        self.generation = 0
        """It grows when the memory is given to a new gradient."""
        self._values = viewed_like(host_bytes(like.nbytes, link.device), self.layout)
        self._is_zero = False
        self._factors: list[Tensor | float] = []
        """What the values in host memory must still be multiplied by."""
        self._norms = torch.empty(0, device="meta")
        self._last_use = link.mark()

    def fits(self, link: Link, gradient: Tensor) -> bool:
        ours, theirs = ((t.shape, t.stride(), t.dtype) for t in (self.layout, gradient))
        return link is self.link and ours == theirs

    def store(self, values: Tensor, *sources: object) -> None:
        """Nothing may write to `values` from now on. `sources` are kept until it has left."""
        link, used = self.link, self._factors
        self._norms, self._factors, self._is_zero = self.measure(values), [], False
        with link.queued("out", link.mark(), self._last_use):
            link.copy(self._values, values)
            self._last_use = link.mark()
        # The host's memory too must outlive the copy.
        link.keep_until(self._last_use, [values, *sources, *used, self])

    def add(self, addend: Tensor) -> None:
        """The backward pass does not wait for the values to come back."""
        # Autograd may go on to change its own tensor.
        addend = self.empty().copy_(addend)
        if self._is_zero:
            self.store(addend)
            return
        with self.link.queued("in", self.link.mark()):
            self.store(self.fetched().add_(addend), addend)

    def scale(self, factor: Tensor | float) -> None:
        """The values are multiplied when they next reach the device, which saves two trips."""
        self.link.wait(self._last_use)
        factor = factor.to(self.link.device, copy=True) if isinstance(factor, Tensor) else factor
        self._factors.append(factor)
        self._norms = (self._norms * factor).abs()
        self._last_use = self.link.mark()

    def zero(self) -> None:
        self.link.wait(self._last_use)
        self._norms, self._factors, self._is_zero = torch.zeros_like(self._norms), [], True
        self._last_use = self.link.mark()

    def norms(self) -> Tensor:
        """What `measure` gives for the values, without fetching them."""
        self.link.wait(self._last_use)
        return self._norms

    def empty(self) -> Tensor:
        return torch.empty_like(self.layout, device=self.link.device)

    def fetched(self) -> Tensor:
        values = self.empty()
        self.fetch_into(values)
        self.complete(values)
        self._last_use = self.link.mark()
        return values

    def fetch_into(self, target: Tensor) -> None:
        """Only copies. The caller must `complete` the target, and see both finished."""
        self.link.wait(self._last_use)
        if not self._is_zero:
            self.link.copy(target, self._values)

    def complete(self, target: Tensor) -> None:
        if self._is_zero:
            target.zero_()
        for factor in self._factors:
            target.mul_(factor)
