"""One rank's model and optimizer, and the arithmetic of a step."""

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.ddp import GradientAverager
from polarmesh.optim import Muon
from polarmesh.qk_clip import QKClip
from polarmesh.train.model import GPT, largest_logit, summed_loss, uses_bf16
from polarmesh.train.settings import Settings
from polarmesh.train.text import Windows

_BETAS = (0.9, 0.95)
# A larger batch is taken in several passes, so its size is not limited by memory.
_TOKENS_PER_PASS = {"cuda": 16_384, "mps": 4_096, "cpu": 4_096}


class Readings(NamedTuple):
    """Of one step, on the device. The norm and the logit are before clipping, over all ranks."""

    loss: Tensor
    grad_norm: Tensor
    max_logit: Tensor | None


def build_optimizer(
    model: GPT, settings: Settings, comm: Communicator, offload: str | None
) -> torch.optim.Optimizer:
    lr, decay = settings.lr, settings.weight_decay
    if settings.optimizer == "muon":
        return Muon.for_model(
            model,
            lr=lr,
            weight_decay=decay,
            adamw_betas=_BETAS,
            comm=comm,
            rule=settings.rule,
            cautious_decay=settings.cautious_decay,
            state_bits=settings.state_bits,
            shard_state=settings.shard_state,
            max_grad_norm=settings.max_grad_norm,
            offload=offload,
        )
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=_BETAS, fused=True)


class Trainer:
    """Each loss that it returns is this rank's part: the ranks' parts add up to the mean."""

    def __init__(
        self,
        settings: Settings,
        windows: Windows,
        comm: Communicator,
        device: torch.device,
        offload: str | None = None,
    ) -> None:
        self._settings, self._windows, self._comm, self._device = settings, windows, comm, device
        self._bf16 = uses_bf16(device)
        self.model = GPT(
            settings.layers, settings.heads, settings.width, settings.context, settings.seed
        ).to(device)
        self._parameters = list(self.model.parameters())
        self.optimizer = build_optimizer(self.model, settings, comm, offload)
        with_owners = self.optimizer if settings.shard_state else None
        self.averager = GradientAverager(self.model, comm, optimizer=with_owners)
        self._clip = QKClip(self.model, settings.qk_clip, comm)

    def step(self, step: int, measure_logits: bool = False) -> Readings:
        """Train on the batch of `step`. The loss is NaN if a gradient was not finite."""
        settings, ranks = self._settings, self._comm.size
        clip = self._clip if measure_logits or settings.qk_clip < math.inf else None
        passes = self._my_passes(self._windows.batch(settings.seed, step, settings.batch_size))
        tokens = settings.batch_size * settings.context
        loss = torch.zeros((), device=self._device)
        for windows in passes:
            with contextlib.nullcontext() if windows is passes[-1] else self.averager.no_sync():
                part = self._summed_loss(windows, clip) / tokens
                # Weighted by tokens, so that the average is right for unequal shares too.
                torch.autograd.backward(part * ranks)
            loss += part.detach()
        self.averager.finish()
        for group in self.optimizer.param_groups:
            group["lr"] = settings.lr_at(step)
        norm = self._clipped_step()
        self.optimizer.zero_grad()
        if clip is not None:
            clip.step()
        logit = largest_logit(self._clip) if measure_logits else None
        return Readings(torch.where(norm.isfinite(), loss, torch.nan), norm, logit)

    def _clipped_step(self) -> Tensor:
        """Returns the norm of the gradients, which is finite only if they all are."""
        if not isinstance(self.optimizer, Muon):
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm)
            self.optimizer.step()
            return norm
        self.optimizer.step()
        assert self.optimizer.grad_norm is not None
        # Muon leaves out what it skips, and `skipped_steps` would wait for the GPU.
        skipped = torch.stack([state["skipped"] for state in self.optimizer.state.values()])
        return self.optimizer.grad_norm.masked_fill(skipped.any(), math.nan)

    def optimizer_state(self) -> dict[str, Any]:
        """All of it, to load on any number of ranks. Collective."""
        if isinstance(self.optimizer, Muon) and self._settings.shard_state:
            return self.optimizer.full_state_dict()
        return self.optimizer.state_dict() if self._comm.rank == 0 else {}

    def state_bytes(self) -> int:
        """The optimizer's state on the rank that has the most."""
        if isinstance(self.optimizer, Muon):
            return max(self.optimizer.plan().state_bytes.values())
        return sum(part.nbytes for own in self.optimizer.state.values() for part in own.values())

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

    def _summed_loss(self, windows: Tensor, clip: QKClip | None = None) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16) if self._bf16 else contextlib.nullcontext():
            return summed_loss(self.model, windows, clip)
