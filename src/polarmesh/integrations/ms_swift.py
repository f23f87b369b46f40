"""Muon for ms-swift. Pass this file as `--external_plugins`, and `--optimizer polarmesh`."""

import functools
import json
from typing import Any

from swift.optimizers import OptimizerCallback, optimizers_map

from polarmesh.integrations.hf_trainer import check_options, in_place_of_adamw


class MuonCallback(OptimizerCallback):  # type: ignore[misc]
    """Trains with Muon, in the parameter groups that ms-swift makes for AdamW."""

    def create_optimizer(self, model: Any = None) -> Any:
        """`--optim_args` has the options of `Muon.for_model`."""
        args, trainer = self.args, self.trainer
        if trainer.optimizer is not None:
            return trainer.optimizer
        check_options(args, options := _parsed(args.optim_args))
        if getattr(args, "use_galore", False):
            raise ValueError("GaLore is an optimizer of its own; remove --use_galore")
        return in_place_of_adamw(trainer, functools.partial(self._adamw, model), options)

    def _adamw(self, model: Any) -> Any:
        """From the callback that ms-swift chooses if no optimizer is named."""
        args, name = self.args, "default"
        # The trainer's arguments lack this one, which ms-swift keeps with the adapter.
        adapters = getattr(self.trainer.model, "peft_config", {}).values()
        if any(getattr(adapter, "lorap_lr_ratio", None) for adapter in adapters):
            name = "lorap"
        elif args.vit_lr is not None or args.aligner_lr is not None:
            name = "multimodal"
        # The Trainer would read these as AdamW's.
        given, args.optim_args = args.optim_args, None
        try:
            adamw = optimizers_map[name](args, self.trainer).create_optimizer(model)
        finally:
            args.optim_args = given
        # ms-swift drops empty groups, so its checkpoints lack them.
        adamw.param_groups = [group for group in adamw.param_groups if group["params"]]
        return adamw


def _parsed(text: str | None) -> dict[str, Any]:
    """A JSON object, or the Trainer's "name=value,name=value"."""
    text = (text or "").strip()
    if text.startswith("{"):
        return dict(json.loads(text))
    pairs = [entry.partition("=") for entry in text.split(",") if entry.strip()]
    if not all(sign for _, sign, _ in pairs):
        raise ValueError(
            f"--optim_args is {text!r}; pass pairs such as 'rule=normuon,state_bits=8', or a JSON "
            "object"
        )
    return {name.strip(): _value(value.strip()) for name, _, value in pairs}


def _value(text: str) -> Any:
    try:
        return json.loads({"none": "null"}.get(text.lower(), text.lower()))
    except ValueError:
        return text


optimizers_map["polarmesh"] = MuonCallback
