"""Muon for axolotl. It imports axolotl, so only axolotl's `plugins` should name it."""

import functools
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from polarmesh.integrations.hf_trainer import check_options, in_place_of_adamw
from polarmesh.optim.options import plain


class MuonArguments(BaseModel):
    """The key that the plugin adds to axolotl's config."""

    polarmesh: dict[str, Any] | None = None
    """Options of `Muon.for_model`."""


class MuonPlugin(BasePlugin):  # type: ignore[misc]
    """Trains with Muon, in the parameter groups that axolotl makes for AdamW."""

    def get_input_args(self) -> str:
        """The class that declares the config's key."""
        return f"{__name__}.{MuonArguments.__name__}"

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        """Replace the trainer's way of making its optimizer.

        axolotl 0.21 declares a plugin's `create_optimizer`, but never calls it.
        """
        check_options(trainer.args, options := plain(cfg.polarmesh or {}))
        trainer.create_optimizer = functools.partial(_create_optimizer, trainer, options)


def _create_optimizer(trainer: Any, options: dict[str, Any], model: Any = None) -> Any:
    if trainer.optimizer is None:
        make_adamw = functools.partial(type(trainer).create_optimizer, trainer, model=model)
        trainer.optimizer = in_place_of_adamw(trainer, make_adamw, options)
    return trainer.optimizer
