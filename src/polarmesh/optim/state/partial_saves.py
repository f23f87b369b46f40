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


def refuse_partial_savers() -> None:
    """Call it only if the state is divided among ranks, or is about to be."""
    for frame in _callers():
        module = frame.f_globals.get("__name__")
        if module == "accelerate.optimizer":
            raise ValueError(
                "Accelerate and Hugging Face's Trainer save only the first rank's optimizer, so "
                "shard_state would lose the other ranks' state; leave it off, and to save memory "
                "use FSDP2 or state_bits"
            )
        if (
            module == "torch.distributed.checkpoint.state_dict"
            and frame.f_code.co_name == "_get_optim_state_dict"
            and getattr(frame.f_locals.get("info"), "full_state_dict", False)
            and not any(caller.f_code.co_name == "_load_optim_state_dict" for caller in _callers())
        ):
            raise ValueError(
                "StateDictOptions(full_state_dict=True) gathers only DTensors, so with shard_state "
                f"it would hold this rank's share alone; {SAVE_IT_WHOLE}"
            )


def refuse_saving_alone() -> None:
    """Call it when torch.distributed.checkpoint is about to write a share."""
    for frame in _callers():
        if frame.f_code.co_name == "_save_state_dict" and frame.f_locals.get("no_dist"):
            raise ValueError(
                "with shard_state, a checkpoint that one rank writes with no_dist=True would hold "
                f"its share alone; {SAVE_IT_WHOLE} on every rank"
            )


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
