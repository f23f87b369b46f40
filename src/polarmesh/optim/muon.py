"""The Muon optimizer, with AdamW built in for the parameters that are not hidden matrices."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from polarmesh.comm import Communicator
from polarmesh.optim import groups, routing, state
from polarmesh.optim.cut import CUT_OPTIONS, Cut, record_cuts, recorded_cuts
from polarmesh.optim.dispatch import Dispatcher
from polarmesh.optim.groups import Group
from polarmesh.optim.plan import Plan, PlanRow
from polarmesh.ortho.api import check_backend, check_plain_float
from polarmesh.ortho.schedule import ScheduleLike


class Muon(Optimizer):
    """Muon (Jordan et al., 2024): momentum, orthogonalised matrix by matrix.

        M <- momentum * M + (1 - momentum) * G
        D <- (1 - momentum) * G + momentum * M      with Nesterov; otherwise M
        W <- (1 - lr * weight_decay) * W - lr * f(rows, cols) * orthogonalize(D)

    The positional arguments are torch.optim.Muon's. Parameters under 2-D, and groups with
    `use_muon=False`, get AdamW. A convolution is flattened after its first dimension, and any other
    3-D parameter is a stack of matrices. A matrix whose gradient is not finite skips the step.

    Args:
        ns_coefficients, ns_steps: one (a, b, c) triple and how often to apply it. Giving either
            replaces `schedule`, and the other takes torch's default.
        eps: while a gradient is all zeros, the update fades once the momentum's norm is below this.
        adjust_lr_fn: f is sqrt(max(1, rows / cols)) for None or "original", and
            0.2 sqrt(max(rows, cols)) for "match_rms_adamw" (arXiv 2502.16982).
        schedule, backend: as in `orthogonalize`.
        comm: the ranks that hold equal gradients. Each of them steps its own copy of every matrix.
        adamw_betas, adamw_eps: AdamW's. It takes `lr` and `weight_decay` from its group.
    """

    # GradScaler then hands over its scale and verdict on the device, and does not wait for them.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] | None = None,
        eps: float = 1e-7,
        ns_steps: int | None = None,
        adjust_lr_fn: str | None = None,
        *,
        schedule: ScheduleLike = "default",
        backend: str = "auto",
        comm: Communicator | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
    ) -> None:
        check_backend(backend)
        if not isinstance(comm, Communicator | None):
            raise TypeError(f"comm is {comm!r}; pass what polarmesh.init() returned, or None")
        self.backend = backend
        self.comm = comm
        self._reasons: dict[Tensor, str] = {}
        self._dispatcher = Dispatcher()
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "schedule": schedule,
            "use_muon": True,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            # In the groups, because checkpoint libraries drop other top-level keys.
            "state_format": state.FORMAT_VERSION,
        }
        super().__init__(params, groups.complete(defaults, {}))

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        overrides: routing.Overrides | None = None,
        per_head: bool = False,
        adamw_lr: float | None = None,
        adamw_weight_decay: float | None = None,
        adjust_lr_fn: str | None = "match_rms_adamw",
        **options: Any,
    ) -> Self:
        """Muon for the model's hidden matrices; AdamW for embeddings, heads, norms and biases.

        Fused projections and stacks of experts are cut into their matrices; see `plan()`.

        Args:
            overrides: maps the name of a parameter or module, with * and ? as wildcards, to "muon",
                "adamw", or a dict of group options. A later entry wins.
            per_head: split query, key and value projections by attention head.
            adamw_lr, adamw_weight_decay: for the AdamW parameters, if not `lr` and `weight_decay`.
            options: the constructor's.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"for_model takes a torch.nn.Module, not a {type(model).__name__}; pass the model, "
                "or give parameters to Muon(...)"
            )
        routes = routing.route(model, per_head)
        routing.apply_overrides(routes, overrides or {}, (*groups.OPTIONS, *CUT_OPTIONS))
        for_adamw = {"lr": adamw_lr, "weight_decay": adamw_weight_decay}
        param_groups = routing.as_groups(
            routes, {k: v for k, v in for_adamw.items() if v is not None}
        )
        optimizer = cls(param_groups, lr, adjust_lr_fn=adjust_lr_fn, **options)
        optimizer._reasons = {found.parameter: found.reason for found in routes}
        return optimizer

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not a {type(param_group).__name__}")
        group = groups.complete(param_group, self.defaults)
        super().add_param_group(group)
        try:
            if len(set(group["params"])) != len(group["params"]):
                raise ValueError("a parameter appears twice in one group; pass tied weights once")
            cuts, options = [], {key: group.pop(key) for key in CUT_OPTIONS if key in group}
            for name, parameter in _named(len(self.param_groups) - 1, group):
                check_plain_float(name, parameter)
                shape = routing.shape_of(name, parameter)
                cuts.append(Cut.from_options(options, name, shape) if len(shape) >= 2 else None)
            group.setdefault("cuts", record_cuts(cuts, [param.shape for param in group["params"]]))
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. On a GPU, it returns without waiting."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            settings = [groups.settings_of(group) for group in self.param_groups]
            scaling = state.LossScaling(
                getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            )
            self._dispatcher(list(self._works()), settings, scaling, self.backend)
        return loss

    def _works(self) -> Iterator[state.Work]:
        for index, group in enumerate(self.param_groups):
            cuts = _cuts(group, group["params"])
            for position, (parameter, cut) in enumerate(zip(group["params"], cuts, strict=True)):
                gradient = parameter.grad
                if gradient is None:
                    continue
                if gradient.layout != torch.strided:
                    raise TypeError(
                        f"the gradient of {_named(index, group)[position][0]} is sparse; build the "
                        "layer with sparse=False, or give it to torch.optim.SparseAdam"
                    )
                if parameter.numel():
                    yield state.prepare(parameter, gradient, self.state[parameter], index, cut)

    def plan(self) -> Plan:
        """What updates each parameter, as which matrices, and why."""
        rows = []
        for index, group in enumerate(self.param_groups):
            cuts = _cuts(group, group["params"])
            for (name, parameter), cut in zip(_named(index, group), cuts, strict=True):
                shape = tuple(parameter.shape)
                reason = self._reasons.get(parameter) or _plain_reason(shape, cut)
                reason += "" if parameter.requires_grad else "; frozen"
                matrices = tuple(cut.shapes(shape)) if cut else ()
                rows.append(PlanRow(name, shape, "muon" if cut else "adamw", matrices, reason))
        return Plan(tuple(rows))

    def skipped_steps(self) -> dict[str, int]:
        """For each parameter that had any, the updates skipped for a gradient that was not finite.

        Each of a parameter's matrices counts on its own. This waits for the GPU.
        """
        counts = {
            name: int(self.state.get(parameter, {}).get("skipped", 0))
            for index, group in enumerate(self.param_groups)
            for name, parameter in _named(index, group)
        }
        return {name: count for name, count in counts.items() if count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or torch.optim.Muon's. On an error nothing has changed."""
        restored: dict[Tensor, state.State] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            saved_groups = groups.restore(saved, self.param_groups, state.FORMAT_VERSION)
            for index, theirs in enumerate(saved_groups):
                ours = self.param_groups[index]
                members = _named(index, ours), theirs["params"], _cuts(theirs, ours["params"])
                for (name, parameter), key, cut in zip(*members, strict=True):
                    if own := saved["state"].get(key):
                        restored[parameter] = state.restore(own, name, parameter, cut)
            return {"state": {}, "param_groups": saved_groups}

        def put_state(_: Optimizer) -> None:
            self.state = defaultdict(dict, restored)

        # Between the user's own hooks, so that they see what they would with any optimizer.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {"backend": self.backend, "_reasons": self._reasons}
        return super().__getstate__() | own

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        self.__dict__.setdefault("comm", None)
        self.__dict__.setdefault("_dispatcher", Dispatcher())


def _cuts(group: Group, params: Sequence[Tensor]) -> Sequence[Cut | None]:
    """How Muon cuts each parameter; None for those that AdamW takes."""
    return recorded_cuts(group["cuts"], params) if group["use_muon"] else [None] * len(params)


def _named(index: int, group: Group) -> list[tuple[str, Tensor]]:
    count = len(group["params"])
    names = group.get("param_names") or [f"group{index}.param{k}" for k in range(count)]
    return list(zip(names, group["params"], strict=True))


def _plain_reason(shape: tuple[int, ...], cut: Cut | None) -> str:
    if cut is None:
        return "under 2-D" if len(shape) < 2 else "use_muon=False"
    if len(shape) == 2:
        return "matrix"
    return "stack of matrices" if cut.stacked else "flattened after the first dimension"
