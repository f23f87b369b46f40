"""What Muon needs of the Trainer when that runs DeepSpeed."""

from typing import Any

from torch.optim import Optimizer

from polarmesh.optim.flat.detection import trained_groups


def _config_of(args: Any) -> dict[str, Any] | None:
    plugin = getattr(args, "deepspeed_plugin", None)
    return None if plugin is None else plugin.deepspeed_config


def prepare_config(args: Any) -> None:
    """Stop the Trainer and Accelerate from putting an optimizer of DeepSpeed's in Muon's place."""
    if (config := _config_of(args)) is None:
        return
    if "optimizer" in config:
        raise ValueError(
            "the DeepSpeed config names an optimizer, which the Trainer would take instead of "
            'Muon; remove "optimizer" from it'
        )
    if config.setdefault("zero_force_ds_cpu_optimizer", False):
        raise ValueError(
            "with offload, zero_force_ds_cpu_optimizer replaces Muon with DeepSpeed's Adam; set it "
            "to false in the DeepSpeed config"
        )


def prepare_optimizer(args: Any, optimizer: Optimizer) -> None:
    """Drop the groups that ZeRO cannot take, before the Trainer's scheduler counts them."""
    config = _config_of(args)
    if config is not None and config.get("zero_optimization", {}).get("stage") in (1, 2):
        optimizer.param_groups[:] = trained_groups(optimizer.param_groups)
