"""The Muon optimizer, with AdamW built in for the parameters that are not hidden matrices."""

import functools
import operator
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from polarmesh.comm import Communicator
from polarmesh.kernels.runtime.graphs import is_capturing
from polarmesh.optim import groups, routing
from polarmesh.optim.checks.new_groups import check_and_cut
from polarmesh.optim.checks.replaced import GroupWatch, ModelWatch
from polarmesh.optim.flat.bridge import Bridge, joined
from polarmesh.optim.flat.detection import FlatDetector, GroupList
from polarmesh.optim.flat.shapes import whole_shapes
from polarmesh.optim.groups import Group, GroupReader
from polarmesh.optim.learning_rates import SharedRates
from polarmesh.optim.offload import setup as offload_setup
from polarmesh.optim.offload.hooks import GradientHooks
from polarmesh.optim.options import OPTIMIZER_OPTIONS, Options, plain
from polarmesh.optim.planning.describe import describe
from polarmesh.optim.planning.placement import by_device
from polarmesh.optim.planning.report import Plan
from polarmesh.optim.ranks.averaging import AveragerLink, unwrapped_gradients
from polarmesh.optim.rules.base import AdjustLr, Rule, Settings, State
from polarmesh.optim.state import formats, hooks, loading, partial_saves, rule_options, saving
from polarmesh.optim.state.members import Share, members_of, parameters_of
from polarmesh.optim.state.owners import can_share
from polarmesh.optim.state.rule_changes import StateRules
from polarmesh.optim.state.schedulers import refit_schedulers
from polarmesh.optim.step.inputs import Scaling, StepInputs
from polarmesh.optim.step.run import run_step
from polarmesh.optim.step.runtime import CUT_SHORT, Runtime
from polarmesh.ortho.schedule import ScheduleLike

_option_values = operator.attrgetter(*OPTIMIZER_OPTIONS)
_alive: "weakref.WeakValueDictionary[int, Muon]" = weakref.WeakValueDictionary()


class Muon(Optimizer):
    """Muon (Jordan et al., 2024): momentum, orthogonalised matrix by matrix.

        M <- momentum * M + (1 - momentum) * G
        D <- (1 - momentum) * G + momentum * M      with Nesterov; otherwise M
        W <- (1 - lr * weight_decay) * W - lr * f(rows, cols) * orthogonalize(D)

    The positional arguments are torch.optim.Muon's. Parameters under 2-D, and groups with
    `use_muon=False`, get AdamW. So does a matrix that is named as an embedding or a head, unless
    its group has `use_muon` or a `rule`. A convolution is flattened after its first dimension, and
    any other 3-D parameter is a stack of matrices. A matrix whose gradient is not finite skips the
    step.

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
        rule: "muon", "normuon", "muown", "dion2", "dion3", "adamw", "lion", or an object from
            `polarmesh.rules`.
        cautious_decay: decay only the weights that the update moves towards 0 as well.
        hyperball: keep each matrix at its first norm, in place of weight decay and of f. A step
            then moves it by `lr` times that norm.
        state_bits: 32, 16 or 8 for each value of the state, and of 16-bit weights' residual. None
            is 16 for 16-bit weights and else 32, or the width of the state that is loaded.
        offload: "state" keeps the state in host memory, and "all" also the gradients, from the
            backward pass until the step. The step then waits for the GPU.
        lr_scale: a factor on a group's `lr`, whatever a scheduler makes of that.
        shard_state: with `comm`, keep each parameter's state on one rank, which steps it.
        max_grad_norm: step as if `clip_grad_norm_` had been called. `.grad` stays as it is.
        track_stats: measure what `stats()` returns.
        wire_bits: 32 sends matrices between ranks in the precision in which they are computed.
        fused_unscale: take over GradScaler's unscaling and skipping, so that it does not wait for
            the GPU. Lightning then refuses to clip, and Accelerate sees no skipped step. None does
            so for fp16 weights, in a CUDA graph, and where `comm` is a communicator.
    """

    # Each of `OPTIMIZER_OPTIONS` is an attribute. This class reads these ones by name.
    comm: Communicator | Literal["auto"] | None
    backend: str
    shard_state: bool
    track_stats: bool
    fused_unscale: bool | None
    offload: Literal["state", "all"] | None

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
        schedule: ScheduleLike = groups.DEFAULT_SCHEDULE,
        backend: str = "auto",
        comm: Communicator | Literal["auto"] | None = None,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
        buffer_mib: float | None = None,
        rule: str | Rule = "muon",
        cautious_decay: bool = False,
        hyperball: bool = False,
        state_bits: int | None = None,
        lr_scale: float = 1.0,
        shard_state: bool = False,
        max_grad_norm: float | None = None,
        track_stats: bool = False,
        wire_bits: int = 16,
        fused_unscale: bool | None = None,
        offload: Literal["state", "all"] | None = None,
    ) -> None:
        # Each argument is found by its name, in `OPTIMIZER_OPTIONS` or in `groups.OPTIONS`.
        arguments = {**locals(), "use_muon": True}
        vars(self).update({name: plain(arguments[name]) for name in OPTIMIZER_OPTIONS})
        self._has_auto_comm = comm == "auto"
        self._decisions, self._rates = routing.Decisions(), SharedRates()
        self._state_rules = StateRules()
        self._start_tracking([])
        self._options(may_resolve=False)
        # The format is in the groups, because checkpoint libraries drop other top-level keys.
        given = {name: arguments[name] for name in groups.OPTIONS}
        defaults = dict(groups.completed(given | {"state_format": formats.VERSION}, {}))
        self._added = set()
        super().__init__(params, defaults)
        del self._added
        self.param_groups = GroupList(self.param_groups)
        _alive[id(self)] = self
        self._rates.separate(self.param_groups)
        self._set_up_offload(is_new=True)
        if eps not in (1e-7, 1e-8) and self._uses_default_adamw_eps():
            warnings.warn(
                f"eps={eps} is Muon's alone; the AdamW parameters take adamw_eps", stacklevel=2
            )

    def _uses_default_adamw_eps(self) -> bool:
        with whole_shapes(parameters_of(self.param_groups)):
            return any(
                member.rule.name == "adamw" and self.param_groups[member.group]["adamw_eps"] == 1e-8
                for member in members_of(self.param_groups)
            )

    def _start_tracking(self, param_groups: list[Group]) -> None:
        """Make all that a pickle or a copy does not take along."""
        self._runtime, self._reader = Runtime(), GroupReader(param_groups)
        self._group_watch, self._model_watch = GroupWatch(param_groups), ModelWatch()
        self._flat_detector = FlatDetector(param_groups)
        self._checked: tuple[tuple[Any, ...], Options] | None = None
        self._consolidated: dict[Tensor, State] | None = None
        self._gradient_hooks = GradientHooks()

    @torch.no_grad()
    def _set_up_offload(self, is_new: bool = False) -> None:
        options, members = self._options(may_resolve=False), []
        # Until "auto" has found its ranks, their shares of the state are not known.
        if options.offload and not (options.shard_state and self.comm == "auto" and is_new):
            members = self._runtime.peers.members(self.param_groups, options, fixes_owners=False)
        offload_setup.set_up(members, self.state, options, self._gradient_hooks, is_new)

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
            no_decay: parameters to spare from decay, named as in `overrides`. So are those that the
                model marks, as timm and Mamba do. `roles` and `overrides` win.
            options: the constructor's.
        """
        choices = routing.Choices(
            roles=roles,
            overrides=overrides,
            per_head=per_head,
            adamw_lr=adamw_lr,
            adamw_weight_decay=adamw_weight_decay,
            no_decay=no_decay,
            rule=options.get("rule", "muon"),
            weight_decay=options.get("weight_decay"),
        )
        with whole_shapes(model.parameters() if isinstance(model, nn.Module) else ()):
            param_groups, decisions = routing.route_model(model, choices)
            optimizer = cls(param_groups, lr, adjust_lr_fn=adjust_lr_fn, **options)
        optimizer._decisions, optimizer._model_watch = decisions, ModelWatch(model)
        return optimizer

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with options of their own. On an error nothing has changed."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group is a dict, not a {type(param_group).__name__}")
        group = groups.completed(param_group, self.defaults)
        rule_options.add_defaults(group)
        if self.param_groups and "param_names" in self.param_groups[0]:
            group["params"] = groups.with_names(group, len(self.param_groups))
        self._append(group)
        try:
            with whole_shapes(group["params"]):
                check_and_cut(len(self.param_groups) - 1, group, param_group)
                self._group_watch.add(group)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise
        self._flat_detector.note(self.param_groups, len(self.param_groups) - 1)
        self._reader.add(group)
        self._consolidated = None
        if self._added is None:
            self._rates.separate(self.param_groups)
        groups.warn_of_foreign_options(group, list(OPTIMIZER_OPTIONS))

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
        """Update every parameter that has a gradient. Without offload, it waits for no GPU.

        Ranks that share parameters must all call it. If they differ, it changes nothing and raises
        on all: on NCCL, the next call does.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if bridge := self._bridge():
            self._rates.follow(self.param_groups)
            bridge.step(self)
            return loss
        self._warn_if_cut_short()
        self._model_watch.check(self.param_groups)
        with torch.no_grad():
            settings, parameters = self._step_settings(), self._group_watch.check(self.param_groups)
            scaling = Scaling(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
            options = self._options()
            self.comm = options.comm  # If "auto" has found no ranks by now, it stays without.
            self._consolidated = None  # The step outdates what `consolidate_state_dict` gathered.
            order = self._runtime.peers.weights_order
            inputs = StepInputs(self.param_groups, self.state, settings, scaling, options, order)
            if self._runtime.cache.has_rules(inputs, parameters):
                self._run(inputs)
            else:
                self._run_after_change(inputs)
                self._runtime.cache.keep_rules(inputs, parameters)
            rule_options.count_step(self.param_groups)
        return loss

    def _run(self, inputs: StepInputs) -> None:
        if inputs.options.owners_only:
            with unwrapped_gradients(inputs.groups, inputs.options, self._runtime.peers):
                run_step(inputs, self._runtime)
        else:
            run_step(inputs, self._runtime)

    def _run_after_change(self, inputs: StepInputs) -> None:
        """The first step, or one whose parameters, rules or optimizer-wide options are new."""
        if self._divides_state(inputs.options):
            partial_saves.refuse_accelerate()
        self._set_up_offload()
        fresh = self._state_rules.fresh_states(self.param_groups, self.state)
        replaced = {parameter: self.state[parameter] for parameter in fresh}
        self.state.update(fresh)
        try:
            self._run(inputs)
        except BaseException:
            self.state.update(replaced)  # A step that is refused loses no state.
            raise
        self._state_rules.update(self.param_groups)

    def _bridge(self) -> Bridge | None:
        """What does this optimizer's work, once ZeRO or FSDP1 has flattened the parameters."""
        return self._flat_detector.bridge(self, self._inner_optimizer)

    def _steppers(self, follow: bool = False) -> list["Muon"]:
        """This optimizer, or the bridge's. Those may first `follow` its options and state."""
        if (bridge := self._bridge()) and follow:
            bridge.follow(self)
        return bridge.inner if bridge else [self]

    def _inner_optimizer(self, param_groups: list[Group]) -> "Muon":
        if self.offload:
            raise ValueError(
                "ZeRO and FSDP1 keep the gradients in buffers of their own, so offload cannot be "
                "used with them; remove it, or shard the model with FSDP2"
            )
        # This optimizer has already warned of whatever is odd about its groups.
        with warnings.catch_warnings(action="ignore"):
            inner = Muon(param_groups)
        inner._decisions, inner._flat_detector.is_inner = self._decisions, True
        return inner

    def _divides_state(self, options: Options) -> bool:
        if not options.shard_state or options.comm is None:
            return False
        return any(can_share(param, options.comm) for param in parameters_of(self.param_groups))

    def _link_for_averager(self, comm: Communicator) -> AveragerLink:
        return AveragerLink(self._runtime.peers, lambda: (self.param_groups, self._options()), comm)

    def _rows_with_state(self, parameter: Tensor) -> slice | None:
        """This rank's, if `shard_state` has given the parameter owners."""
        bounds, comm = self._runtime.peers.owners.bounds.get(parameter), self.comm
        if bounds is None or not self.shard_state or not isinstance(comm, Communicator):
            return None
        return Share(bounds, comm.rank).rows

    def _settings(self) -> list[Settings]:
        self._rates.follow(self.param_groups)
        settings = self._reader.read(self.param_groups, self.defaults)
        return rule_options.with_rule_options(settings, self.param_groups)

    def _step_settings(self) -> list[Settings]:
        """With the formulas of a user's stages, which only a step and its plan need."""
        return self._runtime.tracer.with_formulas(self._settings(), self.param_groups, self.backend)

    def _options(self, may_resolve: bool = True) -> Options:
        """The attributes that are options. They are checked again if one has changed."""
        is_auto = isinstance(self.comm, str) and self.comm == "auto"
        if is_auto and may_resolve and (comm := _default_group(self.param_groups)) is not None:
            self.comm, is_auto = comm, False
        values = *_option_values(self), self._runtime.peers.owners_only
        if self._checked is None or values != self._checked[0]:
            given = {name: plain(getattr(self, name)) for name in OPTIMIZER_OPTIONS}
            given["comm"] = None if is_auto else self.comm
            checked = {name: o.check(name, given[name]) for name, o in OPTIMIZER_OPTIONS.items()}
            self._checked = values, Options(**checked, owners_only=self._runtime.peers.owners_only)
        return self._checked[1]

    def _warn_if_cut_short(self) -> None:
        if self._runtime.was_cut_short:
            warnings.warn(CUT_SHORT, RuntimeWarning, stacklevel=3)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's norm of all finite gradients, before clipping, on their device.

        It is None unless `max_grad_norm` or `track_stats` is set.
        """
        norms = [each._runtime.norm.value() for each in self._steppers() if each._runtime.norm]
        return torch.stack(norms).norm() if len(norms) > 1 else next(iter(norms), None)

    def stats(self) -> dict[str, dict[str, float]]:
        """For each parameter that had a gradient in the last step, over the whole of it:

        "grad_norm" before clipping, "update_rms" of what the step changed, decay included, and
        "weight_rms" after it. This waits for the GPU, and involves no other rank.
        """
        if not self.track_stats:
            raise RuntimeError(
                "stats() needs measurements; build the optimizer with track_stats=True"
            )
        found, names = dict[str, dict[str, float]](), []
        for stepper in self._steppers():
            norm = stepper._runtime.norm
            for measured in stepper._runtime.stats:
                found |= measured.read(None if norm is None else norm.scale)
            names += [member.name for member in members_of(stepper.param_groups)]
        return {name: found[name] for name in names if name in found}

    def wait_for_weights(self) -> None:
        """Wait for weights that are still arriving, under `GradientAverager(overlap_forward=True)`.

        On NCCL it is the current stream that waits, not the host.
        """
        self._runtime.peers.wait_for_weights()

    @torch.no_grad()
    def plan(self) -> Plan:
        """What updates each parameter, as which matrices, on which ranks, and why."""
        plans = []
        for stepper in self._steppers(follow=True):
            with whole_shapes(parameters_of(stepper.param_groups)):  # for deepspeed.zero.Init
                plans.append(stepper._plan())
        return functools.reduce(joined, plans)

    def _plan(self) -> Plan:
        settings, options = self._step_settings(), self._options()
        self._group_watch.check(self.param_groups)
        members = self._runtime.peers.members(self.param_groups, options, fixes_owners=False)
        self.wait_for_weights()
        cache, devices = self._runtime.cache, by_device(members).items()
        layouts = [cache.layout_for(device, here, settings, options) for device, here in devices]
        chosen = [(layout, cache.chosen_in(layout)) for layout in layouts]
        return describe(members, settings, chosen, self._decisions, options.offload)

    def skipped_steps(self) -> dict[str, int]:
        """For each parameter that had any, the updates skipped for a gradient that was not finite.

        A gradient that only some ranks had counts too. Each of a parameter's matrices counts on its
        own. This waits for the GPU.
        """
        counts = {
            member.name: int(stepper.state.get(member.parameter, {}).get("skipped", 0))
            for stepper in self._steppers(follow=True)
            for member in members_of(stepper.param_groups)
        }
        return {name: count for name, count in counts.items() if count}

    def state_dict(self) -> dict[str, Any]:
        """The state, with zeros for trainable parameters that have not stepped yet.

        It involves no other rank. A DTensor's state is a DTensor. A replica's is whole, or with
        `shard_state`, this rank's share unless `consolidate_state_dict` has gathered it.
        """
        if bridge := self._bridge():
            return hooks.save(self, lambda _: bridge.saved(self))
        if self.offload and offload_setup.is_accelerate_wrapping():
            return {"state": {}, "param_groups": []}
        if self._consolidated is not None:
            return self._packed({p: dict(state) for p, state in self._consolidated.items()})
        if self._divides_state(self._options()):
            partial_saves.refuse_accelerate()
            partial_saves.refuse_torchs_full_state_dict()
        return self._packed(self._exported())

    def full_state_dict(self) -> dict[str, Any]:
        """`state_dict()` with every tensor whole and on the CPU, to load on any number of ranks.

        With DTensor parameters or `shard_state`, every rank must call it.
        """
        if bridge := self._bridge():
            raise bridge.refusal("full_state_dict()")
        return self._packed(self._gathered(keeps=True))

    def consolidate_state_dict(self, to: int = 0) -> None:
        """With `shard_state`, make `state_dict()` whole on rank `to` until the next step.

        Every rank of `comm` must call it. Lightning does so before it saves.
        """
        options = self._options()
        if options.comm is None or not self._divides_state(options):
            return
        if to not in range(options.comm.size):
            raise ValueError(f"to is {to!r}; pass a rank from 0 to {options.comm.size - 1}")
        states = self._gathered(keeps=options.comm.rank == to)
        self._consolidated = states if options.comm.rank == to else None

    @torch.no_grad()
    def _settle(self) -> None:
        """Before saving, finish the last step and check what was written to the groups since."""
        self._runtime.peers.settle()
        self._warn_if_cut_short()
        self._settings()

    @torch.no_grad()
    def _exported(self) -> dict[Tensor, State]:
        self._settle()
        members = self._runtime.peers.members(
            self.param_groups, self._options(), fixes_owners=False
        )
        states = self.state | self._state_rules.fresh_states(self.param_groups, self.state)
        # torch.distributed.checkpoint silently loads only the keys that it finds here.
        return {
            member.parameter: saving.exported(member, states.get(member.parameter, {}))
            for member in members
            if member.parameter.requires_grad or self.state.get(member.parameter)
        }

    def _gathered(self, keeps: bool) -> dict[Tensor, State]:
        """Every rank takes part. One that `keeps` nothing holds a parameter's state at a time."""
        states, comm = {}, self._options().comm
        for parameter, state in self._exported().items():
            whole = {key: saving.gathered(state[key], comm) for key in sorted(state)}
            if keeps:
                states[parameter] = whole
        return states

    def _packed(self, states: dict[Tensor, State]) -> dict[str, Any]:
        def rewrite(packed: dict[str, Any]) -> dict[str, Any]:
            self._settings()  # The user's hooks may have written to the groups.
            return formats.exported(packed, self.param_groups, states, self._options())

        return hooks.save(self, rewrite)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on with a saved run: ours, or one of torch's or Keller Jordan's optimizers.

        What cannot go on as it was saved is refused, and then nothing has changed.
        """
        if bridge := self._bridge():
            hooks.load(self, state_dict, lambda saved: bridge.load(self, saved))
        elif not (self.offload and offload_setup.is_accelerate_wrapping()):
            self.wait_for_weights()
            hooks.load(self, state_dict, self._load)

    @torch.no_grad()
    def _load(self, saved: dict[str, Any]) -> None:
        before, owners = self.param_groups, self._runtime.peers.owners.copy()
        loaded = loading.load(saved, before, self._decisions, owners, self._options())
        self.state, self.param_groups = defaultdict(dict, loaded.states), GroupList(loaded.groups)
        vars(self).update(loaded.options)
        self._rates.restore(loaded.current, self.param_groups)
        self._flat_detector.note(self.param_groups)
        self._reader, self._state_rules = GroupReader(loaded.groups), StateRules(loaded.groups)
        self._runtime.peers.owners, self._consolidated = owners, None
        self._runtime.note_loaded_state()
        if len(loaded.groups) != len(before) and "initial_lr" in before[0]:
            refit_schedulers(self.param_groups)

    def __getstate__(self) -> dict[str, Any]:
        if bridge := self._bridge():
            raise bridge.refusal("a pickle or a copy of the optimizer")
        if any(self._rows_with_state(p) is not None for p in self.state if isinstance(p, Tensor)):
            raise ValueError(
                "with shard_state, a pickle or a copy of the optimizer would hold only this rank's "
                f"share of the state; {partial_saves.SAVE_IT_WHOLE}"
            )
        self._settle()
        names = *OPTIMIZER_OPTIONS, "_decisions", "_rates", "_state_rules"
        attributes = {name: getattr(self, name) for name in names}
        return super().__getstate__() | attributes | {"comm": None}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        if "defaults" not in pickled:  # torch's `load_state_dict` calls this too.
            super().__setstate__(pickled)
            return
        formats.upgrade_pickle(pickled)
        super().__setstate__({"_rates": SharedRates(), "_has_auto_comm": False} | pickled)
        loading.keep_widths(self.param_groups, self.state)
        self._start_tracking(self.param_groups)
        self._set_up_offload()
        _alive[id(self)] = self


def newest_first() -> list[Muon]:
    """The optimizers of this process, for code that is given only a model."""
    return list(_alive.values())[::-1]


def _default_group(param_groups: list[Group]) -> Communicator | None:
    """torch.distributed's, if there is one. It works on the parameters' GPU if they are on one."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    first = next((param for group in param_groups for param in group["params"]), None)
    device = first.device if first is not None and first.is_cuda else None
    return Communicator.from_process_group(
        torch.distributed.group.WORLD, timeout=None, check=False, device=device
    )
