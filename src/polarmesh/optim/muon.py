"""The Muon optimizer, with AdamW built in for the parameters that are not hidden matrices."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from polarmesh.comm import Communicator
from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim import checkpoints, groups, routing
from polarmesh.optim.describe import describe
from polarmesh.optim.dispatch import CUT_SHORT, Dispatcher
from polarmesh.optim.distributed.averaging import AveragerLink, step_on_own_parts
from polarmesh.optim.groups import Group
from polarmesh.optim.learning_rates import SharedRates
from polarmesh.optim.options import check_options, default_group
from polarmesh.optim.parameters import check_and_cut
from polarmesh.optim.plan import Plan
from polarmesh.optim.replaced import GroupWatch, ModelWatch
from polarmesh.optim.rules.base import AdjustLr, Rule, Settings, State
from polarmesh.optim.state import saving
from polarmesh.optim.state.members import Options, Request, Scaling, Share, members_of
from polarmesh.ortho.schedule import ScheduleLike

# What a pickle of an older release lacks, and what a copy does not take along.
_DEFAULTS = {
    "comm": None, "buffer_mib": None, "wire_bits": 16, "shard_state": False,
    "max_grad_norm": None, "track_stats": False, "fused_unscale": None,
    "_has_auto_comm": False, "_later": groups.LATER_OPTIONS,
}  # fmt: skip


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
        adjust_lr_fn: f is sqrt(max(1, rows / cols)) for None or "original",
            0.2 sqrt(max(rows, cols)) for "match_rms_adamw" (arXiv 2502.16982), sqrt(rows / cols)
            for "spectral" and 1 for "none". It may also be a function of (rows, cols).
        schedule, backend: as in `orthogonalize`.
        comm: the ranks that hold equal weights and gradients. They divide the matrices among them,
            and each must call `step`. DTensors need none: they bring their mesh. "auto"
            takes torch.distributed's default group, if there is one at the first step.
        buffer_mib: the most memory that a step may borrow for traffic between ranks. None allows
            2 GiB, or what the largest matrix needs.
        adamw_betas, adamw_eps: AdamW's. It takes `lr` and `weight_decay` from its group.
        rule: "muon", "normuon", "dion2", "adamw", "lion", or an object from `polarmesh.rules`.
        cautious_decay: decay only the weights that the update moves towards 0 as well.
        state_bits: 32, 16 or 8 for each value of the state, and of 16-bit weights' residual.
        shard_state: with `comm`, keep each parameter's state on one rank, which steps it.
        max_grad_norm: step as if `clip_grad_norm_` had been called. `.grad` stays as it is.
        track_stats: measure what `stats()` returns.
        wire_bits: 32 sends matrices between ranks in the precision in which they are computed.
        fused_unscale: take over GradScaler's unscaling and skipping, so that it does not wait for
            the GPU. Lightning then refuses to clip, and Accelerate sees no skipped step. None does
            so for fp16 weights, in a CUDA graph, and where `comm` is a communicator.
    """

    _added: set[Tensor] | None = None
    """The parameters so far, while the constructor adds its groups."""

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
        adjust_lr_fn: AdjustLr = None,
        *,
        schedule: ScheduleLike = "default",
        backend: str = "auto",
        comm: Communicator | Literal["auto"] | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        buffer_mib: float | None = None,
        rule: str | Rule = "muon",
        cautious_decay: bool = False,
        state_bits: int = 32,
        shard_state: bool = False,
        max_grad_norm: float | None = None,
        track_stats: bool = False,
        wire_bits: int = 16,
        fused_unscale: bool | None = None,
    ) -> None:
        if not isinstance(fused_unscale, bool | None):
            raise TypeError(f"fused_unscale is {fused_unscale!r}; pass True, False or None")
        self.fused_unscale, self._has_auto_comm = fused_unscale, comm == "auto"
        self.backend = backend
        self.comm = comm
        self.buffer_mib = buffer_mib
        self.wire_bits = wire_bits
        self.shard_state = shard_state
        self.max_grad_norm = max_grad_norm
        self.track_stats = track_stats
        self._dispatcher, self._rates = Dispatcher(), SharedRates()
        self._checked: Options | None = None
        self._options(may_resolve=False)
        self._later = {"rule": rule, "cautious_decay": cautious_decay, "state_bits": state_bits}
        self._decisions = routing.Decisions()
        self._group_watch, self._model_watch = GroupWatch(), ModelWatch()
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
            "state_format": 1,
        }
        groups.complete(self._later, defaults := dict(groups.complete(defaults, {})))
        self._added = set()
        super().__init__(params, defaults)
        del self._added
        self._rates.separate(self.param_groups)
        if eps not in (1e-7, 1e-8) and any(
            member.rule.name == "adamw" and self.param_groups[member.group]["adamw_eps"] == 1e-8
            for member in members_of(self.param_groups)
        ):
            warnings.warn(
                f"eps={eps} is Muon's alone; the AdamW parameters take adamw_eps", stacklevel=2
            )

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
        no_decay: Collection[str] = (),
        adjust_lr_fn: AdjustLr = "match_rms_adamw",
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
            no_decay: the names of parameters to spare from decay. `roles` and `overrides` win.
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
            no_decay=no_decay,
            rule=options.get("rule", "muon"),
        )
        optimizer = cls(param_groups, lr, adjust_lr_fn=adjust_lr_fn, **options)
        optimizer._decisions, optimizer._model_watch = decisions, ModelWatch(model)
        return optimizer

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with options of their own. On an error nothing has changed."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not a {type(param_group).__name__}")
        group = groups.complete(param_group, self.defaults | self._later)
        if self.param_groups and "param_names" in self.param_groups[0]:
            group["params"] = groups.with_names(group["params"], len(self.param_groups))
        self._append(group)
        try:
            check_and_cut(len(self.param_groups) - 1, group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self._group_watch.add(group)
        if self._added is None:
            self._rates.separate(self.param_groups)
        groups.warn_of_foreign_options(group)

    def _append(self, group: Group) -> None:
        """torch compares a group with every earlier one, which is quadratic in the constructor."""
        if self._added is None:
            super().add_param_group(group)
            return
        every, self.param_groups = self.param_groups, self.param_groups[:1]
        super().add_param_group(group)
        if not self._added.isdisjoint(group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        self._added.update(group["params"])
        every.append(group)
        self.param_groups = every

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, GradScaler hands over its scale and overflow flag, and always calls `step`.

        By itself it cannot unscale fp16 gradients, nor see an overflow that only one rank has.
        """
        if self.fused_unscale is not None:
            return self.fused_unscale
        if any(is_capturing(p.device) for group in self.param_groups for p in group["params"][:1]):
            return True  # a CUDA graph cannot wait
        has_own_comm = isinstance(self.comm, Communicator) and not self._has_auto_comm
        dtypes = (param.dtype for group in self.param_groups for param in group["params"])
        return has_own_comm or torch.float16 in dtypes

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. On a GPU, it returns without waiting.

        Ranks that share parameters must all call it. If they differ, it changes nothing and raises
        on all: on NCCL, the next call does.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._warn_if_cut_short()
        self._model_watch.check(self.param_groups)
        with torch.no_grad():
            settings = self._settings()
            scaling = Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
            options = self._options()
            self.comm = options.comm
            request = Request(self.param_groups, self.state, settings, scaling, options)
            if options.owners_only:
                step_on_own_parts(self._dispatcher, request)
            else:
                self._dispatcher(request)
        return loss

    def _link_for_averager(self, comm: Communicator) -> AveragerLink:
        return AveragerLink(self._dispatcher, lambda: (self.param_groups, self._options()), comm)

    def _rows_with_state(self, parameter: Tensor) -> slice | None:
        """This rank's, if `shard_state` has given the parameter owners."""
        bounds, comm = self._dispatcher.owners.bounds_of(parameter), self.comm
        if bounds is None or not self.shard_state or not isinstance(comm, Communicator):
            return None
        return Share(bounds, comm.rank).own

    def _settings(self) -> list[Settings]:
        self._group_watch.check(self.param_groups)
        self._rates.follow(self.param_groups)
        return [groups.checked_settings(group) for group in self.param_groups]

    def _options(self, may_resolve: bool = True) -> Options:
        comm = self.comm
        if isinstance(comm, str) and comm == "auto":
            comm = None
            if (
                may_resolve
                and torch.distributed.is_available()
                and torch.distributed.is_initialized()
            ):
                first = next((p for group in self.param_groups for p in group["params"]), None)
                comm = self.comm = default_group(first)
        own = (
            self.buffer_mib,
            self.wire_bits,
            self.shard_state,
            self.max_grad_norm,
            self.track_stats,
        )
        options = Options(self.backend, comm, *own, self._dispatcher.owners_only)
        if options != self._checked:
            check_options(options)
            self._checked = options
        return options

    def _warn_if_cut_short(self) -> None:
        if self._dispatcher.was_cut_short:
            warnings.warn(CUT_SHORT, RuntimeWarning, stacklevel=3)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm of all finite gradients, before clipping, on their device.

        It is None unless `max_grad_norm` or `track_stats` is set.
        """
        norm = self._dispatcher.norm
        return None if norm is None else norm.value()

    def stats(self) -> dict[str, dict[str, float]]:
        """For each parameter that had a gradient in the last step, over the whole of it:

        "grad_norm" before clipping, "update_rms" of what the step changed, decay included, and
        "weight_rms" after it. This waits for the GPU, and involves no other rank.
        """
        if not self.track_stats:
            raise RuntimeError(
                "stats() needs measurements; build the optimizer with track_stats=True"
            )
        norm = self._dispatcher.norm
        read = (each.read(None if norm is None else norm.scale) for each in self._dispatcher.stats)
        found = {name: own for each in read for name, own in each.items()}
        return {m.name: found[m.name] for m in members_of(self.param_groups) if m.name in found}

    def wait_for_weights(self) -> None:
        """Wait for weights that are still arriving, under `GradientAverager(overlap_forward=True)`.

        On NCCL it is the current stream that waits, not the host.
        """
        self._dispatcher.wait_for_weights()

    @torch.no_grad()
    def plan(self) -> Plan:
        """What updates each parameter, as which matrices, on which ranks, and why."""
        settings, options = self._settings(), self._options()
        members = self._dispatcher.members(self.param_groups, options, fixes_owners=False)
        layouts = self._dispatcher.layouts(members, settings, options)
        return describe(members, layouts, self._decisions)

    def skipped_steps(self) -> dict[str, int]:
        """For each parameter that had any, the updates skipped for a gradient that was not finite.

        A gradient that only some ranks had counts too. Each of a parameter's matrices counts on its
        own. This waits for the GPU.
        """
        counts = {
            member.name: int(self.state.get(member.parameter, {}).get("skipped", 0))
            for member in members_of(self.param_groups)
        }
        return {name: count for name, count in counts.items() if count}

    def state_dict(self) -> dict[str, Any]:
        """The state, with zeros for trainable parameters that have not stepped yet.

        It involves no other rank. A DTensor's state is a DTensor. A replica's is whole, or with
        `shard_state`, this rank's share.
        """
        self._dispatcher.settle()
        self._warn_if_cut_short()
        self._rates.follow(self.param_groups)
        # torch.distributed.checkpoint silently loads only the keys that it finds here.
        with torch.no_grad():
            options = self._options()
            members = self._dispatcher.members(self.param_groups, options, fixes_owners=False)
            exported = {
                member.parameter: saving.exported(member, self.state.get(member.parameter, {}))
                for member in members
                if member.parameter.requires_grad or self.state.get(member.parameter)
            }

        def make_plain(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return saved | {"param_groups": [*map(groups.exported, saved["param_groups"])]}

        kept, self.state = self.state, defaultdict(dict, {**self.state, **exported})
        try:
            with self.register_state_dict_post_hook(make_plain, prepend=True):
                return super().state_dict()
        finally:
            self.state = kept

    def full_state_dict(self) -> dict[str, Any]:
        """`state_dict()` with every tensor whole and on the CPU, to load on any number of ranks.

        With DTensor parameters or `shard_state`, every rank must call it.
        """
        saved, comm = self.state_dict(), self._options().comm
        saved["state"] = {
            index: {key: saving.gathered(own[key], comm) for key in sorted(own)}
            for index, own in sorted(saved["state"].items())
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this optimizer's state, or torch.optim.Muon's. On an error nothing has changed."""
        restored: dict[Tensor, State] = {}
        before: list[Group] = []
        self._dispatcher.wait_for_weights()

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            owners = self._dispatcher.owners.copy()
            loaded = checkpoints.load(
                saved, self.param_groups, self._decisions, owners, self._options()
            )
            self.param_groups, self._dispatcher.owners = loaded.current, owners
            restored.update(loaded.states)
            before.extend(loaded.current)
            return {"state": {}, "param_groups": loaded.groups}

        def put_state(_: Optimizer) -> None:
            self.state = defaultdict(dict, restored)
            self._dispatcher.was_cut_short = False
            self._rates.restore(before, self.param_groups)

        # Between the user's own hooks, so that they see what they would with any optimizer.
        with (
            torch.no_grad(),
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(put_state, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name) for name in ("backend", "_decisions", "_rates", *_DEFAULTS)
        }
        return super().__getstate__() | own | {"comm": None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        if "_reasons" in saved:
            self._decisions = routing.pickled_decisions(
                self.param_groups, vars(self).pop("_reasons")
            )
        fresh: dict[str, object] = {"_dispatcher": Dispatcher(), "_checked": None}
        fresh |= {"_group_watch": GroupWatch(self.param_groups), "_model_watch": ModelWatch()}
        for name, value in (_DEFAULTS | fresh | {"_rates": SharedRates()}).items():
            vars(self).setdefault(name, value)
