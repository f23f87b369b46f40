"""The one place that decides what a step may reuse of the steps before it.

Each level is kept for as long as its key stays equal, and rests on the level above it:

    the state's rules   the parameters, their rules and the optimizer's options
    a layout            the options, the settings that replan, and how each parameter lies
    a plan              the layout, and the optional placements that take part
    the tensors         the plan, the ranks' agreement, and every tensor's address and form

A *steady* step reuses all four. It only uploads the gradients' addresses and the groups' numbers.
The keys take every field of `Options` and `Settings`, so a new option needs no edit here.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from polarmesh._compat import layout_of, local_part, spec_of
from polarmesh.optim.groups import OPTIONS
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient
from polarmesh.optim.offload.staging import Staging
from polarmesh.optim.options import Options
from polarmesh.optim.planning.placement import Layout, Meshes
from polarmesh.optim.ranks.broadcasts import WeightBroadcasts
from polarmesh.optim.ranks.consistency import Agreement
from polarmesh.optim.rules.base import READ_IN_EACH_STEP, Settings
from polarmesh.optim.state.members import Member
from polarmesh.optim.step.device_plan import BucketStep, DevicePlan
from polarmesh.optim.step.inputs import BucketInputs, StepInputs
from polarmesh.optim.tensors.dtensors import is_dtensor

_PLAIN = Tensor, nn.Parameter
_planned_settings = operator.attrgetter(
    *(
        name
        for name in Settings._fields
        if (OPTIONS[name].replans if name in OPTIONS else name not in READ_IN_EACH_STEP)
    )
)


class Loaded(NamedTuple):
    """What loading a device's tensors into the executors has left."""

    layout: Layout
    agreement: Agreement
    inputs: Sequence[BucketInputs]
    """One for each bucket."""
    broadcasts: WeightBroadcasts | None
    last_step: float
    """The number of the last step that may reuse it."""
    staging: Staging | None = None
    """With `offload`, the places on the device that the tensors pass through."""


class _Kept(NamedTuple):
    """The last step's tensors, and the key under which a later step may reuse them."""

    key: list[object]
    loaded: Loaded
    positions: Sequence[NDArray[np.intp]]
    """For each bucket, the places of its parameters among all the optimizer's."""
    plans_built: int


class Steady(NamedTuple):
    """A step whose tensors are the last step's, but for the addresses of the gradients."""

    kept: _Kept
    inputs: list[BucketInputs]
    stepped: list[Tensor]
    """The parameters with a gradient, and this rank's parts of those that are DTensors."""


class StepCache:
    """What earlier steps have built. A step inside the user's CUDA graph has a cache of its own."""

    def __init__(self, lender: "StepCache | None" = None) -> None:
        self.step = 0
        """The number of the current step."""
        self.layouts: dict[torch.device, tuple[object, Layout]] = {}
        self.plans: dict[torch.device, DevicePlan] = {}
        self._lender, self._plans_built = lender, 0
        self._meshes: dict[torch.device, Meshes] = {}
        self._rules: object = None
        self._kept: _Kept | None = None

    def has_rules(self, inputs: StepInputs, parameters: object) -> bool:
        """Whether the parameters, their rules and the options are those of the last `keep_rules`.

        If so, the state suits them. `parameters` is a token that changes when the groups' do.
        """
        return self._rules == _rules_key(inputs, parameters)

    def keep_rules(self, inputs: StepInputs, parameters: object) -> None:
        self._rules = _rules_key(inputs, parameters)

    def forget_state(self) -> None:
        self._rules = self._kept = None

    def layout_for(
        self,
        device: torch.device,
        members: Sequence[Member],
        settings: Sequence[Settings],
        options: Options,
    ) -> Layout:
        keys = [_member_key(member, options) for member in members]
        key = options, [*map(_planned_settings, settings)], keys
        if device not in self.layouts or self.layouts[device][0] != key:
            meshes = self._meshes.setdefault(device, Meshes(device))
            self._kept = None  # `plan()` may have seen options that the next step will not.
            self.layouts[device] = key, Layout(members, settings, options, device, meshes)
        return self.layouts[device][1]

    def chosen_in(self, layout: Layout) -> frozenset[int] | None:
        """The optional placements that take part in this layout's plan, if it has a plan."""
        plan = self.plans.get(layout.device)
        return plan.chosen if plan and plan.layout is layout else None

    def plan_for(
        self, layout: Layout, chosen: frozenset[int], settings: Sequence[Settings]
    ) -> DevicePlan:
        device = layout.device
        if self.chosen_in(layout) != chosen:
            self.plans.pop(device, None)  # The new plan may then reuse its scratch memory.
            self._plans_built += 1
            lender = self._lender.plans.get(device) if self._lender else None
            self.plans[device] = DevicePlan(layout, chosen, settings, lender)
        self.plans[device].settings = settings
        return self.plans[device]

    def begin_step(self, inputs: StepInputs, capturing: bool) -> Steady | None:
        """The tensors are forgotten until `keep`, so a step that fails leaves nothing stale."""
        kept, self._kept, self.step = self._kept, None, self.step + 1
        now = _tensors_key(inputs) if kept and not capturing else None
        if not kept or not now or now[0] != kept.key:
            return None
        addresses = np.array(now[1], dtype=np.int64)
        buckets = [
            bucket._replace(
                settings=inputs.settings, scaling=inputs.scaling, gradient_addresses=addresses[at]
            )
            for bucket, at in zip(kept.loaded.inputs, kept.positions, strict=True)
        ]
        return Steady(kept, buckets, now[2])

    def one_graph(self, steady: Steady) -> BucketStep | None:
        """The step's only bucket, if a captured graph is all that the step has to launch."""
        loaded, layout = steady.kept.loaded, steady.kept.loaded.layout
        if layout.comms or layout.optional or loaded.staging or self.step > loaded.last_step:
            return None
        bucket, *others = self.plans[layout.device].buckets
        if others or bucket.fused is None or not bucket.fused.is_captured_whole:
            return None
        return BucketStep(bucket, steady.inputs[0])

    def loaded_for(self, steady: Steady, agreement: Agreement) -> Loaded | None:
        """What the last step loaded, unless the ranks or the passing of steps have outdated it."""
        _, loaded, _, plans_built = steady.kept
        holds = agreement is loaded.agreement and plans_built == self._plans_built
        if not holds or self.step > loaded.last_step:
            return None
        return loaded if loaded.staging is None or loaded.staging.reclaim() else None

    def keep(self, inputs: StepInputs, loaded: Sequence[Loaded], steady: Steady | None) -> None:
        """Note a step that has ended, with what each of its devices has loaded."""
        if len(loaded) != 1 or loaded[0].last_step < self.step:
            return
        if loaded[0].staging:
            loaded[0].staging.release()
        if steady and steady.kept.loaded is loaded[0]:
            self._kept = steady.kept
        elif now := _tensors_key(inputs):
            starts = [0, *itertools.accumulate(len(group["params"]) for group in inputs.groups)]
            positions = [
                np.array([starts[p.member.group] + p.member.position for p in b.plan.placements])
                for b in self.plans[loaded[0].layout.device].buckets
            ]
            # Without the works, no gradient stays alive.
            light = loaded[0]._replace(inputs=[b._replace(works=()) for b in loaded[0].inputs])
            self._kept = _Kept(now[0], light, positions, self._plans_built)


def _rules_key(inputs: StepInputs, parameters: object) -> list[object]:
    key = [parameters, inputs.options]
    for group, settings in zip(inputs.groups, inputs.settings, strict=True):
        key += settings.rules, settings.hyperball, len(group["params"])
    return key


def _member_key(member: Member, options: Options) -> tuple[object, ...]:
    parameter, is_sharded = member.parameter, is_dtensor(member.parameter)
    lies = layout_of(parameter) if is_sharded else (parameter.shape, parameter.stride())
    # Freezing a layer changes a layout only where other ranks have to know of it.
    is_frozen = (is_sharded or options.comm is not None) and not parameter.requires_grad
    return id(parameter), type(parameter), parameter.dtype, lies, is_frozen, member[1:]


def _tensors_key(inputs: StepInputs) -> tuple[list[object], list[int], list[Tensor]] | None:
    """Returns the key, each gradient's address or 0, and the tensors that will be stepped.

    The GPU idles while this runs, so it is written for speed. It returns None if something has no
    address, such as a sparse gradient or a user's note in the state.
    """
    key: list[object] = [inputs.options, inputs.weights_order]
    stepped, addresses, is_alone = [], [], inputs.options.comm is None
    try:
        for group, settings in zip(inputs.groups, inputs.settings, strict=True):
            key += group["cuts"], _planned_settings(settings), len(group["params"])
            for whole in group["params"]:
                p, g = whole, whole.grad
                if type(p) not in _PLAIN:
                    key += spec_of(p), g is None or spec_of(g), p.requires_grad
                    p = local_part(p)
                    if g is not None:
                        g = local_part(g)
                        stepped.append(whole)
                elif g is None or not is_alone:
                    key.append(is_trainable := p.requires_grad)
                    if is_alone and not is_trainable:  # No step looks at it while it is frozen.
                        addresses.append(0)
                        continue
                key += id(whole), p.data_ptr(), p.shape, p.dtype, p.is_contiguous() or p.stride()
                if g is None:
                    addresses.append(0)
                    continue
                stepped.append(p)
                if type(g) is OffloadedGradient:  # The tables have its place in the ring.
                    addresses.append(0)
                    key += g.host, g.is_whole
                    continue
                addresses.append(address := g.data_ptr())
                key += type(g), address % 16, g.nbytes, g.dtype, g.is_contiguous() or g.stride()
        # Looking each parameter up would call Tensor.__hash__, which is written in Python.
        key += map(id, inputs.states)
        for state in inputs.states.values():
            if isinstance(state, dict):
                key += state
                for tensor in state.values():
                    part = tensor if type(tensor) is Tensor else local_part(tensor)
                    key += id(tensor), part.data_ptr()
                key.append(None)
    except (RuntimeError, AttributeError):
        return None
    return key, addresses, stepped
