"""The contenders that only `bench step` has, and the user's choice among all of them."""

import contextlib
import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer

from polarmesh.bench.muon.contenders import Contender, contenders, fits_gns_kernels, polarmesh_muon
from polarmesh.bench.muon.job import LR, WEIGHT_DECAY, Job
from polarmesh.optim import rules
from polarmesh.optim.rules.base import State

# For each rule, dion's class and what makes it do the work that polarmesh does.
_DION: dict[str, tuple[str, dict[str, Any]]] = {
    "muon": ("Muon", {"nesterov": True}),
    "normuon": ("NorMuon", {"nesterov": True}),
    "dion2": ("Dion2", {"fraction": 0.25}),
    "dion3": ("Dion3", {"fraction": 0.25}),
}


class Subclass(rules.Muon):
    """Muon as a user would change it. `--variant rule=subclass` shows what that costs."""

    def transform(self, direction: Tensor, state: State, context: rules.Context) -> Tensor:
        return context.orthogonalize(direction)


class WarmUp(rules.Muon):
    """A user's own `direction`, whose momentum rises in the first steps: `rule=warmup`."""

    def direction(self, gradient: Tensor, state: State, context: rules.Context) -> Tensor:
        beta = context.options.momentum * min(1.0, 0.9 + context.step / 3000)
        return gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - beta), beta)


@dataclass(frozen=True)
class Choice:
    variants: Sequence[str] = ()
    """Each adds polarmesh with more of Muon's keywords, as in "shard_state=true,state_bits=8"."""
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    """Both are contenders' names, with * as a wildcard."""


def step_contenders(
    device: torch.device, backend: str, choice: Choice, across_ranks: bool
) -> list[Contender]:
    ours, *one_device_peers = contenders(device, backend)
    variants = [_variant(text, backend) for text in dict.fromkeys(choice.variants)]
    found = [ours, *([] if across_ranks else one_device_peers), *variants]
    found.append(Contender("adamw", optimizer=fused_adamw, rule="adamw"))
    if importlib.util.find_spec("dion"):
        for rule in dict.fromkeys(each.rule for each in (ours, *variants) if each.rule in _DION):
            found += _dions(device, rule)
    names = ", ".join(each.name for each in found)
    for pattern in choice.only:
        if not any(fnmatchcase(each.name, pattern) for each in found):
            raise ValueError(f"--only {pattern!r} names no contender; choose from {names}")
    chosen = [
        each
        for each in found
        if any(fnmatchcase(each.name, pattern) for pattern in choice.only or ["*"])
        and not any(fnmatchcase(each.name, pattern) for pattern in choice.skip)
    ]
    if not chosen:
        raise ValueError(f"--skip leaves no contender; keep one of {names}")
    return chosen


def fused_adamw(job: Job) -> Optimizer:
    return torch.optim.AdamW(job.params, LR, weight_decay=WEIGHT_DECAY, fused=True)


def dion(job: Job, rule: str = "muon", gns: bool = False, **keywords: Any) -> Optimizer:
    """dion's optimizer for the rule: with its Triton kernels, or with gram-newton-schulz's."""
    name, options = _DION[rule]
    optimizer_class = getattr(importlib.import_module("dion"), name)
    has_kernels = job.device.type == "cuda" and (not gns or fits_gns_kernels(job.params))
    # Its first rank has the most matrices. A later one may be left with padding, which is zeros.
    as_first_rank = mock.patch.object(torch.distributed, "get_rank", return_value=0)
    with as_first_rank if job.is_simulated else contextlib.nullcontext():
        built: Optimizer = optimizer_class(
            job.params,
            job.group if job.mesh is None else job.mesh,
            lr=LR,
            weight_decay=WEIGHT_DECAY,
            adjust_lr="rms_norm",
            use_triton=has_kernels,
            use_gram_newton_schulz=gns,
            **options | keywords,
        )
    return built


def _dions(device: torch.device, rule: str) -> list[Contender]:
    """Each of its configurations that may be the fastest."""
    configurations: dict[str, dict[str, Any]] = {"": {}}
    if device.type == "cuda" and importlib.util.find_spec("gram_newton_schulz"):
        configurations["+gns"] = {"gns": True}
    if device.type == "cuda" and rule in ("dion2", "dion3"):
        configurations |= {
            f"{suffix}+post": keywords | {"triton_post_ortho": True}
            for suffix, keywords in configurations.items()
        }
    stem = "dion" if rule == "muon" else f"dion-{rule}"
    return [
        Contender(stem + suffix, optimizer=partial(dion, rule=rule, **keywords), rule=rule)
        for suffix, keywords in configurations.items()
    ]


def _variant(text: str, backend: str) -> Contender:
    keywords: dict[str, Any] = {"backend": backend}
    for setting in text.split(","):
        key, _, value = (word.strip() for word in setting.partition("="))
        if not (key.isidentifier() and value):
            raise ValueError(
                f"--variant {text!r} is not a list of keywords; write KEY=VALUE,KEY=VALUE, as in "
                "nesterov=false,schedule=jordan"
            )
        try:
            keywords[key] = json.loads(value.lower())
        except ValueError:
            keywords[key] = value
    rule = str(keywords.get("rule", "muon"))
    if rule == "subclass":
        rule, keywords["rule"] = "muon", Subclass()
    if rule == "warmup":
        keywords["rule"] = WarmUp()
    if keywords.get("hyperball"):  # No peer has it, and its update is no polar factor.
        rule += " on a hyperball"
    return Contender(f"polarmesh:{text}", optimizer=partial(polarmesh_muon, **keywords), rule=rule)
