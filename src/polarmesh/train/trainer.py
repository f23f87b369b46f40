"""One rank's model and optimizer, and the arithmetic of a step."""

import contextlib

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ddp import GradientAverager
from polarmesh.optim import Muon
from polarmesh.train.model import GPT, summed_loss, uses_bf16
from polarmesh.train.settings import Settings
from polarmesh.train.text import Windows

_BETAS = (0.9, 0.95)
_MAX_GRADIENT_NORM = 1.0
# A larger batch is taken in several passes, so its size is not limited by memory.
_TOKENS_PER_PASS = {"cuda": 16_384, "mps": 4_096, "cpu": 4_096}


def build_optimizer(model: GPT, settings: Settings, comm: Communicator) -> torch.optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    if settings.optimizer == "muon":
        return Muon.for_model(model, lr=lr, weight_decay=decay, adamw_betas=_BETAS, comm=comm)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=_BETAS, fused=True)


class Trainer:
    """Each loss that it returns is this rank's part: the ranks' parts add up to the mean."""

    def __init__(
        self, settings: Settings, windows: Windows, comm: Communicator, device: torch.device
    ) -> None:
        self._settings, self._windows, self._comm, self._device = settings, windows, comm, device
        self._bf16 = uses_bf16(device)
        self.model = GPT(
            settings.layers, settings.heads, settings.width, settings.context, settings.seed
        ).to(device)
        self._parameters = list(self.model.parameters())
        self.averager = GradientAverager(self.model, comm)
        self.optimizer = build_optimizer(self.model, settings, comm)

    def step(self, step: int) -> Tensor:
        """Train on the batch of `step`. The loss is NaN if a gradient was not finite."""
        settings, ranks = self._settings, self._comm.size
        passes = self._my_passes(self._windows.batch(settings.seed, step, settings.batch_size))
        tokens = settings.batch_size * settings.context
        loss = torch.zeros((), device=self._device)
        for windows in passes:
            with contextlib.nullcontext() if windows is passes[-1] else self.averager.no_sync():
                part = self._summed_loss(windows) / tokens
                # Weighted by tokens, so that the average is right for unequal shares too.
                torch.autograd.backward(part * ranks)
            loss += part.detach()
        self.averager.finish()
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, _MAX_GRADIENT_NORM)
        for group in self.optimizer.param_groups:
            group["lr"] = settings.lr_at(step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return torch.where(norm.isfinite(), loss, torch.nan)

    @torch.no_grad()
    def validation_loss(self) -> Tensor:
        held_out = self._windows.validation()
        loss = torch.zeros((), device=self._device)
        for windows in self._my_passes(held_out):
            loss += self._summed_loss(windows)
        return loss / (len(held_out) * self._settings.context)

    def checksum(self) -> int:
        """The sum of the weights' bit patterns, by which the ranks can compare them."""
        return int(sum(p.detach().view(torch.int32).sum() for p in self._parameters))

    def _my_passes(self, windows: Tensor) -> tuple[Tensor, ...]:
        mine = windows.tensor_split(self._comm.size)[self._comm.rank]
        if not len(mine):
            return ()
        if self._device.type == "cuda":  # a copy from pageable memory would wait for the GPU
            mine = mine.pin_memory().to(self._device, non_blocking=True)
        rows = max(1, _TOKENS_PER_PASS[self._device.type] // self._settings.context)
        return torch.split(mine.to(self._device), rows)

    def _summed_loss(self, windows: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16) if self._bf16 else contextlib.nullcontext():
            return summed_loss(self.model, windows)
