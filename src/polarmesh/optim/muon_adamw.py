"""Muon behind the signature of torch.optim.AdamW, for config files that name a class."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from polarmesh.optim import routing, rules
from polarmesh.optim.checks.replaced import ModelWatch
from polarmesh.optim.flat.shapes import whole_shapes
from polarmesh.optim.groups import Group
from polarmesh.optim.muon import Muon
from polarmesh.optim.options import plain
from polarmesh.optim.routing import given_groups
from polarmesh.optim.routing.finding import models_of
from polarmesh.optim.rules.base import AdjustLr
from polarmesh.optim.state import foreign
from polarmesh.optim.state.loading import keys_in_order
from polarmesh.optim.state.members import parameters_of
from polarmesh.optim.transfer import transfer_state


class MuonAdamW(Muon):
    """`Muon.for_model`, for code that builds an optimizer as it would torch.optim.AdamW.

    It finds the model that the parameters belong to, and routes them as `for_model` does. Where
    there is none, it goes by their names and shapes, and warns of what it guessed. The groups keep
    their order and their options, such as `lr` and `weight_decay`. It also loads AdamW's state.

    Args:
        params: parameters, with or without names, or groups of them, or the model.
        betas, eps: AdamW's. Muon's decay is `momentum`.
        amsgrad, maximize, differentiable: they must be False.
        foreach, fused, capturable: they have no effect, since `backend` chooses how a step runs.
        model: the parameters' model, if it is not to be searched for.
        roles, overrides, per_head, adamw_lr, adamw_weight_decay, no_decay: as in `for_model`.
        adamw_betas, adamw_eps: `for_model`'s names for `betas` and `eps`. They win if given.
        adjust_lr_fn, rule, options: those of `Muon`.
    """

    def __init__(
        self,
        params: ParamsT | nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        model: nn.Module | None = None,
        roles: Mapping[str, Any] | None = None,
        overrides: Mapping[str, Any] | None = None,
        per_head: bool = False,
        adamw_lr: float | None = None,
        adamw_weight_decay: float | None = None,
        no_decay: list[str] | tuple[str, ...] = (),
        adamw_betas: tuple[float, float] | None = None,
        adamw_eps: float | None = None,
        adjust_lr_fn: AdjustLr = "match_rms_adamw",
        rule: str | rules.Rule = "muon",
        **options: Any,
    ) -> None:
        unsupported = {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        if name := next(filter(unsupported.get, unsupported), None):
            raise ValueError(f"MuonAdamW does not support {name}=True; remove it")
        if isinstance(params, nn.Module):
            model, params = params, params.parameters()
        groups = _as_groups(params)
        self._choices = routing.Choices(
            roles=plain(roles),
            overrides=plain(overrides),
            per_head=per_head,
            adamw_lr=adamw_lr,
            adamw_weight_decay=adamw_weight_decay,
            no_decay=plain(no_decay),
            rule=rule,
            weight_decay=weight_decay,
        )
        models = models_of(parameters_of(groups)) if model is None else [model]
        routed, decisions = _routed(groups, models, self._choices)
        # Lightning's CLI reads this call, to learn which options a config may have.
        super().__init__(
            routed,
            lr,
            weight_decay,
            adjust_lr_fn=adjust_lr_fn,
            adamw_betas=betas if adamw_betas is None else adamw_betas,
            adamw_eps=eps if adamw_eps is None else adamw_eps,
            rule=rule,
            **options,
        )
        self._decisions = decisions
        self._model_watch = ModelWatch(models[0] if models else None)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, which are routed as the first were. Their roles may split the group."""
        if self._added is not None:  # The constructor has routed its groups already.
            super().add_param_group(self._in_muons_terms(param_group))
            return
        group = given_groups.listed(param_group)
        models = models_of(parameters_of([*self.param_groups, group]))
        routed, decisions = _routed([group], models, self._choices, len(self.param_groups))
        for each in routed:
            super().add_param_group(self._in_muons_terms(each))
        self._decisions.update(decisions)

    def _in_muons_terms(self, group: Group) -> Group:
        """With `betas` in a group, its `eps` is AdamW's, now and when it is written to later."""
        if isinstance(rules.as_rule(group.get("rule", self.defaults["rule"])), rules.Lion):
            return group
        return {"betas": group.get("adamw_betas", self.defaults["adamw_betas"])} | group

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on with a saved run of this optimizer, or of torch's AdamW with the same groups.

        A run of AdamW keeps its moments and options, and its matrices change over to Muon.
        """
        saved = state_dict.get("param_groups", ())
        sizes = [[len(group["params"]) for group in side] for side in (saved, self.param_groups)]
        if sizes[0] != sizes[1] or not all(map(foreign.is_torchs_adamw, saved)):
            super().load_state_dict(state_dict)
            return
        carried = [foreign.carried_options(theirs) for theirs in saved]
        in_order = [
            theirs | {"params": keys_in_order(theirs, group) or theirs["params"]}
            for theirs, group in zip(saved, self.param_groups, strict=True)
        ]
        adamw = torch.optim.AdamW([{"params": group["params"]} for group in self.param_groups])
        adamw.load_state_dict(state_dict | {"param_groups": in_order})
        self._settings()
        for theirs, group in zip(adamw.param_groups, self.param_groups, strict=True):
            theirs["betas"] = group["adamw_betas"]  # The saved ones stay, so nothing is rescaled.
        transfer_state(adamw, self)
        self._rates.restore(self.param_groups, carried)
        for group, options in zip(self.param_groups, carried, strict=True):
            group.update(options)
        self._settings()
        warnings.warn(
            "the state is that of torch's AdamW. The run goes on with its moments and its "
            "options, and from now on Muon updates the hidden matrices",
            stacklevel=2,
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_choices": self._choices}


def _routed(
    groups: list[Group], models: list[nn.Module], choices: routing.Choices, first: int = 0
) -> tuple[list[Group], routing.Decisions]:
    in_models = (parameter for model in models for parameter in model.parameters())
    with whole_shapes([*parameters_of(groups), *in_models]):
        return given_groups.route_groups(groups, models, choices, first)


def _as_groups(params: ParamsT) -> list[Group]:
    if isinstance(params, Tensor):
        raise TypeError("params is one tensor; pass a list, such as model.parameters()")
    entries: list[Any] = list(params)
    if not entries:
        raise ValueError("there are no parameters to optimize; pass model.parameters()")
    groups = entries if isinstance(entries[0], Mapping) else [{"params": entries}]
    return [given_groups.listed(group) for group in groups]
