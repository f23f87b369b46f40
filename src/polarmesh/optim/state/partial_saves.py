"""With `shard_state`, refuses the callers that would save one rank's share as if it were all.

Neither Accelerate nor torch tells an optimizer what its state dict is for, so only the call stack
can. Gathering the state instead would hang wherever one rank saves alone.
"""

from polarmesh._callers import callers, checkpoint_locals

SAVE_IT_WHOLE = (
    "call optimizer.full_state_dict() on every rank and save that, or use "
    "torch.distributed.checkpoint.save"
)


def refuse_accelerate() -> None:
    """Raise if the optimizer was called through Accelerate's wrapper, as it is in the Trainer."""
    if any(frame.f_globals.get("__name__") == "accelerate.optimizer" for frame in callers()):
        raise ValueError(
            "Accelerate and Hugging Face's Trainer save only the first rank's optimizer, so "
            "shard_state would lose the other ranks' state; leave it off, and to save memory use "
            "FSDP2 or state_bits"
        )


def refuse_torchs_full_state_dict(cause: str = "with shard_state") -> None:
    """Raise if torch wants the state for `StateDictOptions(full_state_dict=True)`."""
    # torch switches that option off while it asks for the state in order to load into it.
    if getattr(checkpoint_locals("_get_optim_state_dict").get("info"), "full_state_dict", False):
        raise ValueError(
            f"StateDictOptions(full_state_dict=True) gathers only DTensors, so {cause} it "
            f"would hold this rank's share alone; {SAVE_IT_WHOLE}"
        )


def refuse_saving_alone(cause: str) -> None:
    """Raise if torch.distributed.checkpoint is writing a share without the other ranks."""
    if checkpoint_locals("_save_state_dict").get("no_dist"):
        raise ValueError(
            f"{cause}, a checkpoint that one rank writes with no_dist=True would hold its "
            f"share alone; {SAVE_IT_WHOLE} on every rank"
        )
