"""Muon for Hugging Face's Trainer, and the trainers that derive from it."""

import inspect
from importlib import import_module
from typing import Any

from torch import nn

from polarmesh.optim import Muon
from polarmesh.optim.tensors.dtensors import is_dtensor


class MuonFactory:
    """The Trainer calls a class that is no Optimizer as `Factory()(model, **kwargs)`."""

    def __call__(self, model: nn.Module, args: Any, **options: Any) -> Muon:
        # Read only now, since a search for hyperparameters changes the arguments between trials.
        defaults = {
            "lr": args.learning_rate,
            "weight_decay": args.weight_decay,
            "adamw_betas": (args.adam_beta1, args.adam_beta2),
            "adamw_eps": args.adam_epsilon,
            "no_decay": _not_decayed(model),
            # Beside DTensors, a plain tensor need not be the same on every rank.
            "comm": None if any(map(is_dtensor, model.parameters())) else "auto",
        }
        return Muon.for_model(model, **defaults | options)


def for_trainer(args: Any, **options: Any) -> tuple[type[MuonFactory], dict[str, Any]]:
    """What to pass as `optimizer_cls_and_kwargs` to Hugging Face's Trainer, to train with Muon.

    The learning rate, the decay, and AdamW's betas and epsilon come from `args`. Norms and biases
    are spared from decay as the Trainer spares them. Under DDP the ranks divide the matrices.
    If a trainer lacks that argument, as TRL's for DPO and GRPO do, assign to its attribute.

    Args:
        args: the `TrainingArguments` that the Trainer gets.
        options: those of `Muon.for_model`. They win over `args`.
    """
    if not hasattr(args, "adam_beta1"):
        raise TypeError(
            f"for_trainer takes the TrainingArguments, not a {type(args).__name__}; pass what the "
            "Trainer gets as args"
        )
    known = {*inspect.signature(Muon).parameters, *inspect.signature(Muon.for_model).parameters}
    known -= {"params", "model", "options"}
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"for_trainer has no option {unknown[0]!r}; it takes {sorted(known)}")
    if getattr(args, "deepspeed_plugin", None) or getattr(args, "deepspeed", None):
        raise ValueError(
            "DeepSpeed ZeRO flattens the matrices that Muon must see; remove deepspeed from the "
            "arguments, and shard the model with FSDP2"
        )
    if options.get("shard_state"):
        raise ValueError(
            "the Trainer saves only the first rank's optimizer, so shard_state would lose the "
            "other ranks' state; to save memory, use FSDP2 or state_bits"
        )
    return MuonFactory, {"args": args, **options}


def _not_decayed(model: nn.Module) -> list[str]:
    # The method reads nothing of its trainer, which a factory is not given.
    decayed = set(import_module("transformers").Trainer.get_decay_parameter_names(None, model))
    return [n for n, p in model.named_parameters() if n not in decayed and p.is_floating_point()]
