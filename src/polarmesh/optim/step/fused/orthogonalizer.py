"""`context.orthogonalize` for a user's transform, as one CUDA graph."""

import torch
from torch import Tensor

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.graphs import Replay
from polarmesh.kernels.update.calls import describe_batch
from polarmesh.ortho.backends.triton_path import Batches
from polarmesh.ortho.planning.planner import kernel_plan
from polarmesh.ortho.schedule import Schedule


class Orthogonalizer:
    """For fp32 batches of one shape. Its `entries` point to their matrices' decisions."""

    def __init__(
        self, schedule: Schedule, shape: tuple[int, ...], entries: Tensor, idle: int
    ) -> None:
        plan = kernel_plan(schedule, shape)
        assert plan is not None
        access = table.Access(table.DTYPES[torch.float32], shape[1] % 8 == 0)
        described = table.Entries(entries, shape, access, access, has_decisions=True)
        self._entries, self._shape = entries, (len(entries), *shape)
        self.batches = Batches([(plan, described)], entries.device, idle)
        self.replay = Replay([], entries.device)

    def build(self, workspace: Tensor) -> None:
        self.replay = Replay([self.batches.calls(workspace)], workspace.device)

    def takes(self, x: Tensor) -> bool:
        if x.shape != self._shape or x.dtype != torch.float32 or x.device != self._entries.device:
            return False
        return x.is_contiguous() and x.data_ptr() % 16 == 0 and not x.is_neg()

    def __call__(self, x: Tensor, out: Tensor) -> None:
        """Both tensors are ones that it `takes`."""
        describe_batch(self._entries, x, out)
        self.replay()
