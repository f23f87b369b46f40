"""Muon for Hugging Face's Trainer, and the trainers that derive from it."""

import functools
import inspect
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer

from polarmesh._callers import callers
from polarmesh.integrations import hf_deepspeed
from polarmesh.integrations.hf_resume import accept_adamw_checkpoints
from polarmesh.optim import Muon, MuonAdamW
from polarmesh.optim.tensors.dtensors import is_dtensor


class MuonFactory:
    """The Trainer calls a class that is no Optimizer as `Factory()(model, **kwargs)`.

    axolotl's trainer passes its arguments after the model as well.
    """

    def __call__(self, model: nn.Module, *_: object, args: Any, **options: Any) -> Muon:
        defaults = _from_arguments(args, model)
        trainer = _calling_trainer()
        defaults["no_decay"] = _not_decayed(trainer, model)
        optimizer = Muon.for_model(model, **defaults | options)
        if trainer is not None:
            _join(trainer, optimizer, functools.partial(_trainers_adamw, trainer))
        return optimizer


def for_trainer(args: Any, **options: Any) -> tuple[type[MuonFactory], dict[str, Any]]:
    """What to pass as `optimizer_cls_and_kwargs` to Hugging Face's Trainer, to train with Muon.

    The learning rate, the decay, and AdamW's betas and epsilon come from `args`. Norms and biases
    are spared from decay as the Trainer spares them. Under DDP the ranks divide the matrices.
    If a trainer lacks that argument, as TRL's for DPO and GRPO do, assign to its attribute.

    The Trainer also resumes from a checkpoint that it saved with AdamW. With `track_stats=True`,
    its logs gain the sizes of each rule's gradients, updates and weights.

    Args:
        args: the `TrainingArguments` that the Trainer gets.
        options: those of `Muon.for_model`. They win over `args`.
    """
    check_options(args, options)
    return MuonFactory, {"args": args, **options}


def in_place_of_adamw(
    trainer: Any, make_adamw: Callable[[], Optimizer], options: Mapping[str, Any]
) -> Muon:
    """Muon with the groups, rates and decay of the optimizer that a trainer would have made."""
    defaults, keys = _from_arguments(trainer.args, trainer.model), ("lr", "weight_decay")
    # A group keeps only what sets it apart, so that `options` reach the others.
    groups = [
        {"params": group["params"]}
        | {key: group[key] for key in keys if group[key] != defaults[key]}
        for group in make_adamw().param_groups
        if group["params"]
    ]
    optimizer = MuonAdamW(groups, model=trainer.model, **defaults | dict(options))
    _join(trainer, optimizer, make_adamw)
    return optimizer


def check_options(args: Any, options: Mapping[str, Any]) -> None:
    """Raise for what cannot work under a Trainer with these arguments."""
    if not hasattr(args, "adam_beta1"):
        raise TypeError(
            f"for_trainer takes the TrainingArguments, not a {type(args).__name__}; pass what the "
            "Trainer gets as args"
        )
    known = {*inspect.signature(Muon).parameters, *inspect.signature(Muon.for_model).parameters}
    known -= {"params", "model", "options"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"for_trainer has no option {unknown[0]!r}; it takes {sorted(known)}")
    hf_deepspeed.prepare_config(args)
    if options.get("shard_state"):
        raise ValueError(
            "the Trainer saves only the first rank's optimizer, so shard_state would lose the "
            "other ranks' state; to save memory, use FSDP2 or state_bits"
        )


def _from_arguments(args: Any, model: nn.Module) -> dict[str, Any]:
    """Read as late as possible, since a search for hyperparameters changes them between trials."""
    return {
        "lr": args.learning_rate,
        "weight_decay": args.weight_decay,
        "adamw_betas": (args.adam_beta1, args.adam_beta2),
        "adamw_eps": args.adam_epsilon,
        # Beside DTensors, a plain tensor need not be the same on every rank.
        "comm": None if any(map(is_dtensor, model.parameters())) else "auto",
    }


def _calling_trainer() -> Any:
    """A factory is not given its trainer, so only the call stack has it."""
    kind = import_module("transformers").Trainer
    found = (frame.f_locals.get("self") for frame in callers())
    return next((each for each in found if isinstance(each, kind)), None)


def _join(trainer: Any, optimizer: Muon, make_adamw: Callable[[], Optimizer]) -> None:
    accept_adamw_checkpoints(trainer, optimizer, make_adamw)
    hf_deepspeed.prepare_optimizer(trainer.args, optimizer)
    if optimizer.track_stats:
        # Imported here because it imports transformers.
        from polarmesh.integrations.hf_logs import log_stats

        log_stats(trainer, optimizer)


def _trainers_adamw(trainer: Any) -> Optimizer:
    ours = trainer.optimizer_cls_and_kwargs
    trainer.optimizer_cls_and_kwargs = AdamW, {"lr": trainer.args.learning_rate}
    try:
        adamw: Optimizer = import_module("transformers").Trainer.create_optimizer(trainer)
    finally:
        trainer.optimizer_cls_and_kwargs = ours
    return adamw


def _not_decayed(trainer: Any, model: nn.Module) -> list[str]:
    # A subclass may choose otherwise. The Trainer's own method reads nothing of its trainer.
    kind = import_module("transformers").Trainer if trainer is None else type(trainer)
    decayed = set(kind.get_decay_parameter_names(trainer, model))
    return [n for n, p in model.named_parameters() if n not in decayed and p.is_floating_point()]
