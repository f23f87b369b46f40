"""The Muon optimizer, with AdamW built in for the parameters that are not hidden matrices."""

import math
from collections import defaultdict
from collections.abc import Callable
from numbers import Real
from typing import Any, Self, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from polarmesh._compat import is_fsdp1_flattened
from polarmesh.comm import Communicator
from polarmesh.optim import groups, routing
from polarmesh.optim.cut import CUT_OPTIONS, Cut, record_cuts
from polarmesh.optim.dispatch import Dispatcher
from polarmesh.optim.dtensors import box_of, is_dtensor, local
from polarmesh.optim.groups import Group
from polarmesh.optim.plan import Plan, PlanRow
from polarmesh.optim.rules.base import Settings, State
from polarmesh.optim.state import saving, tensors
from polarmesh.optim.state.tensors import Options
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
        comm: the ranks that hold equal weights and gradients. They divide the matrices among them,
            and each must call `step`. DTensors need none: they bring their mesh.
        buffer_mib: the most memory that a step may borrow for traffic between ranks. None allows
            2 GiB, or what the largest matrix needs.
        adamw_betas, adamw_eps: AdamW's. It takes `lr` and `weight_decay` from its group.
    """

    # GradScaler then hands over its scale and overflow flag on the device, without waiting.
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
        buffer_mib: float | None = None,
    ) -> None:
        check_backend(backend)
        if not isinstance(comm, Communicator | None):
            raise TypeError(f"comm is {comm!r}; pass what polarmesh.init() returned, or None")
        if buffer_mib is not None and not (
            isinstance(buffer_mib, Real) and 0 < float(buffer_mib) < math.inf
        ):
            raise ValueError(f"buffer_mib is {buffer_mib!r}; pass a positive number, or None")
        self.backend = backend
        self.comm = comm
        self.buffer_mib = buffer_mib
        self._decisions = routing.Decisions()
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
            "state_format": tensors.FORMAT_VERSION,
        }
        super().__init__(params, groups.complete(defaults, {}))

    @classmethod
    def for_model(
        cls,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        roles: routing.Overrides | None = None,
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
            roles: maps a role, such as "router", to what it gets, as in `overrides`.
            overrides: maps the name of a parameter or module, with * and ? as wildcards, to "muon",
                "adamw", or a dict of group options. A later entry wins.
            per_head: split query, key and value projections by attention head.
            adamw_lr, adamw_weight_decay: for the AdamW parameters, if not `lr` and `weight_decay`.
            options: the constructor's.
        """
        param_groups, decisions = routing.route_model(
            model,
            groups.OPTIONS,
            roles=roles,
            overrides=overrides,
            per_head=per_head,
            adamw_lr=adamw_lr,
            adamw_weight_decay=adamw_weight_decay,
            rule=options.get("rule", "muon"),
        )
        optimizer = cls(param_groups, lr, adjust_lr_fn=adjust_lr_fn, **options)
        optimizer._decisions = decisions
        return optimizer

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with options of their own. On an error nothing has changed."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not a {type(param_group).__name__}")
        group = groups.complete(param_group, self.defaults)
        super().add_param_group(group)
        try:
            if len(set(group["params"])) != len(group["params"]):
                raise ValueError("a parameter appears twice in one group; pass tied weights once")
            cuts, options = [], {key: group.pop(key) for key in CUT_OPTIONS if key in group}
            for member in tensors.members_in(
                len(self.param_groups) - 1, group | {"use_muon": False}
            ):
                name, parameter = member.name, member.parameter
                _refuse_flattened(name, parameter)
                with torch.no_grad():
                    check_plain_float(name, local(parameter))
                    if is_dtensor(parameter):
                        box_of(name, parameter)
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
        """Update every parameter that has a gradient. On a GPU, it returns without waiting.

        Ranks that share parameters must all call it, and wait for one another once.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            scaling = tensors.LossScaling(
                getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            )
            given = self.param_groups, self.state, self._settings(), scaling, self._options()
            self._dispatcher(tensors.Request(*given))
        return loss

    def _settings(self) -> list[Settings]:
        return [groups.settings_of(group) for group in self.param_groups]

    def _options(self) -> Options:
        return Options(self.backend, self.comm, self.buffer_mib)

    def plan(self) -> Plan:
        """What updates each parameter, as which matrices, on which ranks, and why."""
        members, rows = tensors.members_of(self.param_groups), []
        with torch.no_grad():
            shared = self._dispatcher.owners(members, self._settings(), self._options())
        for member in members:
            parameter, cut = member.parameter, member.cut
            shape, owners = tuple(parameter.shape), tuple(shared.get(parameter, ()))
            plain = routing.Decision(None, _plain_reason(shape, cut), cut)
            decision = self._decisions.of(member.name, cut) or plain
            reason = decision.reason + ("" if parameter.requires_grad else "; frozen")
            matrices, owner = tuple(cut.shapes(shape)) if cut else (), next(iter(owners), None)
            row = member.name, shape, member.rule.name, matrices, reason, owner, owners
            rows.append(PlanRow(*row, decision.role, decision.guess))
        return Plan(tuple(rows))

    def skipped_steps(self) -> dict[str, int]:
        """For each parameter that had any, the updates skipped for a gradient that was not finite.

        A gradient that only some ranks had counts too. Each of a parameter's matrices counts on its
        own. This waits for the GPU.
        """
        counts = {
            member.name: int(self.state.get(member.parameter, {}).get("skipped", 0))
            for member in tensors.members_of(self.param_groups)
        }
        return {name: count for name, count in counts.items() if count}

    def state_dict(self) -> dict[str, Any]:
        """The state, with zeros for trainable parameters that have not stepped yet.

        It involves no other rank. A replica's state is whole, and a DTensor's is a DTensor.
        """
        # torch.distributed.checkpoint silently loads only the keys that it finds here.
        blanks: dict[Tensor, State] = {}
        with torch.no_grad():
            for member in tensors.members_of(self.param_groups):
                if member.parameter.requires_grad and not self.state.get(member.parameter):
                    tensors.ready(member, blanks.setdefault(member.parameter, {}))
        kept, self.state = self.state, defaultdict(dict, {**self.state, **blanks})
        try:
            return super().state_dict()
        finally:
            self.state = kept

    def full_state_dict(self) -> dict[str, Any]:
        """`state_dict()` with every tensor whole and on the CPU, to load on any number of ranks.

        With DTensor parameters, every rank must call it.
        """
        saved = self.state_dict()
        saved["state"] = {
            index: {key: saving.gathered(own[key]) for key in sorted(own)}
            for index, own in sorted(saved["state"].items())
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or torch.optim.Muon's. On an error nothing has changed."""
        restored: dict[Tensor, State] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            ours = routing.regrouped(
                self.param_groups, saved.get("param_groups", ()), self._decisions
            )
            saved_groups = groups.restore(saved, ours, tensors.FORMAT_VERSION)
            for index, theirs in enumerate(saved_groups):
                cutting = {"cuts": theirs["cuts"], "use_muon": theirs["use_muon"]}
                members = tensors.members_in(index, ours[index] | cutting)
                for member, key in zip(members, theirs["params"], strict=True):
                    if (own := saved["state"].get(key)) and (own := saving.restore(own, member)):
                        restored[member.parameter] = own
            self.param_groups = ours
            return {"state": {}, "param_groups": saved_groups}

        def put_state(_: Optimizer) -> None:
            self.state = defaultdict(dict, restored)

        # Between the user's own hooks, so that they see what they would with any optimizer.
        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {"backend": self.backend, "buffer_mib": self.buffer_mib}
        return super().__getstate__() | own | {"_decisions": self._decisions}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        if "_reasons" in saved:
            self._decisions = routing.pickled_decisions(
                self.param_groups, vars(self).pop("_reasons")
            )
        self.__dict__.setdefault("comm", None)
        self.__dict__.setdefault("buffer_mib", None)
        self.__dict__.setdefault("_dispatcher", Dispatcher())


def _refuse_flattened(name: str, parameter: Tensor) -> None:
    if is_fsdp1_flattened(parameter):
        raise TypeError(
            f"{name} was flattened by FullyShardedDataParallel, so Muon cannot see its matrices; "
            "shard the model with fully_shard (FSDP2)"
        )


def _plain_reason(shape: tuple[int, ...], cut: Cut | None) -> str:
    if cut is None:
        return "under 2-D" if len(shape) < 2 else "use_muon=False"
    if len(shape) == 2:
        return "matrix"
    return "stack of matrices" if cut.stacked else "flattened after the first dimension"
