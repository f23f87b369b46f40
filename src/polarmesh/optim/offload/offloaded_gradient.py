"""What `.grad` holds while its values are in host memory."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from polarmesh.ddp._compat import is_in_backward, tree_leaves, tree_map
from polarmesh.errors import PolarmeshError
from polarmesh.optim.offload import _compat, assignment
from polarmesh.optim.offload.host_gradient import HostGradient

_ATEN = torch.ops.aten
_NORMS = _ATEN.linalg_vector_norm, _ATEN._foreach_norm


class OffloadedGradient(assignment.GradientSubclass):
    """Acts as the gradient, or a view of it. An operator borrows the values for as long as it runs.

    Accumulating, zeroing, scaling and the 2-norm need fewer trips, or none.
    """

    _host: HostGradient
    _generation: int
    _view: Tensor
    """A meta tensor that lies in the whole gradient as this one does."""

    def __new__(cls, host: HostGradient, view: Tensor | None = None) -> Self:
        assignment.guard(cls)
        view = host.layout if view is None else view
        self: Self = _compat.wrapper_for(cls, _geometry(view), view.dtype, host.link.device)
        self._host, self._generation, self._view = host, host.generation, view
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """It then shares the memory of `values`, as any tensor would, and is offloaded no more."""
        if not isinstance(values, OffloadedGradient):
            assignment.become_alias(self, values)
        # `.data *= 2` assigns what it has just changed, which leaves nothing to do.
        elif values.host is not self.host or _geometry(values) != _geometry(self):
            raise values.refusal(assignment.AS_DATA)

    @property
    def host(self) -> HostGradient:
        if self._generation != self._host.generation:
            raise PolarmeshError(
                f"this gradient of {self._host.name} is gone, since offload='all' has given its "
                "memory to a later one; to keep one, clone() it before the next backward pass"
            )
        return self._host

    @property
    def is_whole(self) -> bool:
        view, whole = self._view, self._host.layout
        return (view.shape, view.stride()) == (whole.shape, whole.stride())

    def data_ptr(self, *args: object, **kwargs: object) -> NoReturn:
        raise self.refusal("direct access to its memory")

    # These bypass the dispatcher too, and most would read from a null pointer.
    const_data_ptr = numpy = __dlpack__ = share_memory_ = apply_ = data_ptr

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"OffloadedGradient(of {self._host.name}, shape={tuple(self.shape)})"

    def refusal(self, what: str) -> PolarmeshError:
        return PolarmeshError(
            f"the gradient of {self._host.name} is in host memory under offload='all', which rules "
            f"out {what}; work on a clone() of it and copy_() that back, or use offload='state'"
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        gradient = _offloaded_in((args, kwargs))[0]
        # A collective does not declare what it writes, and may write after it has returned.
        if operator.namespace != "aten" or torch.Tag.inplace_view in operator.tags:
            raise gradient.refusal(str(operator))
        if operator.is_view:
            views = operator(gradient._view, *args[1:], **kwargs)
            if any(view.dtype != gradient.dtype for view in tree_leaves(views)):
                raise gradient.refusal("a view of another dtype")
            return tree_map(lambda view: cls(gradient.host, view), views)
        is_listwise = "_foreach_" in operator.__name__
        if is_listwise and len(args[0]) > 1:
            return _one_by_one(operator, args, kwargs)
        plain = [arg[0] if is_listwise and isinstance(arg, list) else arg for arg in args]
        if plain and plain[0] is gradient and gradient.is_whole:
            result = _shortcut(operator, gradient, plain[1:], kwargs)
            if result is not None and is_listwise:
                return None if result is gradient else [result]
            if result is not None:
                return result
        return _on_fetched(operator, args, kwargs)


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _offloaded_in(tree: object) -> list[OffloadedGradient]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, OffloadedGradient)]


def _one_by_one(operator: Any, args: Any, kwargs: Any) -> Any:
    """An operator over lists of gradients, which need not fit on the device together."""
    results: list[Tensor] = []
    for index in range(len(args[0])):
        one = [[arg[index]] if isinstance(arg, list) else arg for arg in args]
        results += operator(*one, **kwargs) or []
    return results or None


def _shortcut(
    operator: Any, gradient: OffloadedGradient, others: list[Any], kwargs: Any
) -> Tensor | None:
    """The result, if the operator is one that need not wait for the values."""
    name, host = operator.overloadpacket.__name__.removeprefix("_foreach_"), gradient.host
    if kwargs or _offloaded_in(others):
        return None
    if operator.overloadpacket in _NORMS and others in ([], [2]):
        norm: Tensor = torch.linalg.vector_norm(host.norms())
        return norm.to(gradient.dtype)
    if name == "zero_":
        host.zero()
    elif name == "mul_" and not getattr(others[0], "ndim", 0):
        host.scale(others[0])
    elif name == "add_" and is_in_backward() and _is_like(others[0], gradient):
        host.add(others[0])
    else:
        return None
    return gradient


def _is_like(tensor: object, gradient: Tensor) -> bool:
    is_dense = isinstance(tensor, Tensor) and tensor.layout == torch.strided
    return is_dense and (tensor.shape, tensor.dtype) == (gradient.shape, gradient.dtype)  # type: ignore[attr-defined]


def _on_fetched(operator: Any, args: Any, kwargs: Any) -> Any:
    hosts = dict.fromkeys(gradient.host for gradient in _offloaded_in((args, kwargs)))
    fetched = {host: host.fetched() for host in hosts}
    stands_for: dict[int, Tensor] = {}

    def values_of(leaf: Any) -> Any:
        if not isinstance(leaf, OffloadedGradient):
            return leaf
        values = fetched[leaf.host].as_strided(*_geometry(leaf))
        stands_for[id(values)] = leaf
        return values

    plain_args, plain_kwargs = tree_map(values_of, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    written = _offloaded_in(_compat.written_by(operator, args, kwargs))
    for host in dict.fromkeys(gradient.host for gradient in written):
        host.store(fetched[host])
    return tree_map(lambda leaf: stands_for.get(id(leaf), leaf), result)
