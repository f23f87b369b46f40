"""With `shard_state`, refuses the callers that would save one rank's share as if it were all.

Neither Accelerate nor torch tells an optimizer what its state dict is for, so only the call stack
can. Gathering the state instead would hang wherever one rank saves alone.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

SAVE_IT_WHOLE = (
    "call optimizer.full_state_dict() on every rank and save that, or use "
    "torch.distributed.checkpoint.save"
)


def refuse_accelerate() -> None:
    """Raise if the optimizer was called through Accelerate's wrapper, as it is in the Trainer."""
    if any(frame.f_globals.get("__name__") == "accelerate.optimizer" for frame in _callers()):
        raise ValueError(
            "Accelerate and Hugging Face's Trainer save only the first rank's optimizer, so "
            "shard_state would lose the other ranks' state; leave it off, and to save memory use "
            "FSDP2 or state_bits"
        )


def refuse_torchs_full_state_dict() -> None:
    """Raise if torch wants the state for `StateDictOptions(full_state_dict=True)`."""
    # torch switches that option off while it asks for the state in order to load into it.
    if getattr(_argument_of_caller("_get_optim_state_dict", "info"), "full_state_dict", False):
        raise ValueError(
            "StateDictOptions(full_state_dict=True) gathers only DTensors, so with shard_state it "
            f"would hold this rank's share alone; {SAVE_IT_WHOLE}"
        )


def refuse_saving_alone() -> None:
    """Raise if torch.distributed.checkpoint is writing a share without the other ranks."""
    if _argument_of_caller("_save_state_dict", "no_dist"):
        raise ValueError(
            "with shard_state, a checkpoint that one rank writes with no_dist=True would hold its "
            f"share alone; {SAVE_IT_WHOLE} on every rank"
        )


def _argument_of_caller(function: str, name: str) -> object:
    """None unless that function of torch.distributed.checkpoint is among the callers."""
    for frame in _callers():
        is_torchs = frame.f_globals.get("__name__", "").startswith("torch.distributed.checkpoint")
        if is_torchs and frame.f_code.co_name == function:
            return frame.f_locals.get(name)
    return None


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
