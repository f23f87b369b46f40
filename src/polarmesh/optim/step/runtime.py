"""What the optimizer keeps from one step to the next, other than the rules' state."""

from collections.abc import Callable

from polarmesh.optim.ranks.peers import Peers
from polarmesh.optim.rules.tracing import Tracer
from polarmesh.optim.step.cache import StepCache
from polarmesh.optim.step.stats import GradientNorm, StepStats

CUT_SHORT = (
    "A step of Muon was cut short, so some parameters have taken it and others have not. Load a "
    "checkpoint of the model and the optimizer."
)


class Runtime:
    """The cache, the other ranks, and the last step's results. A pickle holds none of it."""

    def __init__(self) -> None:
        self.cache, self.peers, self.tracer = StepCache(), Peers(), Tracer()
        self.norm: GradientNorm | None = None
        self.stats: list[StepStats] = []
        self.in_users_graphs: list[object] = []
        """The tables and buffers that the user's CUDA graphs read, which must stay alive."""
        self.receipts: list[Callable[[], bool]] = []
        """Each says whether the last step's collectives were lost. On NCCL that shows later."""
        self._has_failed = False

    @property
    def was_cut_short(self) -> bool:
        return self._has_failed or any(is_lost() for is_lost in self.receipts)

    def note_cut_short(self, error: BaseException) -> None:
        self._has_failed = True
        if CUT_SHORT not in getattr(error, "__notes__", ()):
            error.add_note(CUT_SHORT)

    def note_loaded_state(self) -> None:
        self._has_failed, self.receipts = False, []
        self.cache.forget_state()
