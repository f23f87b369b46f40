"""Times a training step with GradientAverager beside one with DistributedDataParallel."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from polarmesh.comm import Communicator, init
from polarmesh.comm.torch_group import torch_group
from polarmesh.ddp import GradientAverager
from polarmesh.errors import PolarmeshError
from polarmesh.launch import detect
from polarmesh.train.model import GPT, VOCABULARY, summed_loss, uses_bf16
from polarmesh.train.settings import PRESETS

# Presets, and each rank's (sequences, length). The batches are small, so that averaging counts.
_CASES = {
    "cpu": {"tiny": (4, 64), "small": (1, 64)},
    "cuda": {"small": (8, 256), "gpt2": (4, 1024)},
}
_WARM_UP_STEPS = 4  # both sides regroup their buckets after the first step


@dataclass(frozen=True)
class DdpRow:
    """Median step times. `ratio` is ours over the quicker of DistributedDataParallel's two."""

    preset: str
    parameters: int
    tokens_per_rank: int
    polarmesh_ms: float
    ddp_ms: float
    ddp_bucket_view_ms: float
    ratio: float
    gradient_difference: float


@dataclass(frozen=True)
class DdpReport:
    """The result of `polarmesh bench ddp`. Its fields are the keys of the JSON."""

    backend: str
    device: str
    world_size: int
    rounds: int
    rows: list[DdpRow]


def run(backend: str, presets: list[str], rounds: int) -> DdpReport | None:
    """Run on every rank of the job. Rank 0 gets the report, and the others None."""
    if backend not in ("auto", "nccl", "gloo"):
        raise ValueError(
            f"--backend is {backend!r}; choose auto, nccl or gloo, which torch.distributed has too"
        )
    if unknown := [name for name in presets if name not in PRESETS]:
        raise ValueError(f"--preset is {unknown[0]!r}; choose among {', '.join(PRESETS)}")
    if rounds < 1:
        raise ValueError(f"--rounds is {rounds}; give 1 or more")
    if detect().under_mpiexec:
        raise ValueError(
            "DistributedDataParallel has no MPI back end to compare with; start this with "
            "torchrun --nproc-per-node 2 -m polarmesh bench ddp"
        )
    with init(backend, check=False) as comm, torch_group(comm):
        cases = _CASES[comm.device.type]
        largest = list(cases.values())[-1]
        rows = [_compare(name, cases.get(name, largest), comm, rounds) for name in presets or cases]
        device = torch.cuda.get_device_name() if comm.device.type == "cuda" else "cpu"
        return DdpReport(comm.backend, device, comm.size, rounds, rows) if comm.rank == 0 else None


class _Variant:
    def __init__(self, model: nn.Module, finish: Callable[[], None] = lambda: None) -> None:
        self._model, self._finish = model, finish
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        self.seconds: list[float] = []

    def backward(self, windows: Tensor, bf16: bool) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(windows.device.type, torch.bfloat16, enabled=bf16):
            loss = summed_loss(self._model, windows) / windows[:, 1:].numel()
        torch.autograd.backward(loss)
        self._finish()

    def step(self, windows: Tensor, bf16: bool) -> None:
        self.backward(windows, bf16)
        self._optimizer.step()

    def gradient(self) -> Tensor:
        return torch.cat([p.grad.flatten() for p in self._model.parameters() if p.grad is not None])


def _compare(name: str, batch: tuple[int, int], comm: Communicator, rounds: int) -> DdpRow:
    preset, device = PRESETS[name], comm.device
    sequences, length = batch[0], min(batch[1], preset.context)
    generator = torch.Generator().manual_seed(comm.rank)
    windows = torch.randint(VOCABULARY, (sequences, length + 1), generator=generator).to(device)
    model = GPT(preset.layers, preset.heads, preset.width, preset.context).to(device)
    peers = [
        _Variant(DistributedDataParallel(copy.deepcopy(model), gradient_as_bucket_view=view))
        for view in (False, True)
    ]
    with GradientAverager(model, comm) as averager:
        variants = [_Variant(model, averager.finish), *peers]
        difference = _gradient_difference(variants[0], variants[1], windows[:1], comm)
        _time(variants, windows, comm, rounds)
    seconds = torch.tensor([variant.seconds for variant in variants], device=device)
    slowest_rank = comm.all_reduce(seconds, op="max").tolist()
    ours, ddp, ddp_view = (1e3 * statistics.median(times) for times in slowest_rank)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    ratio = ours / min(ddp, ddp_view)
    return DdpRow(name, parameters, sequences * length, ours, ddp, ddp_view, ratio, difference)


def _gradient_difference(
    ours: _Variant, theirs: _Variant, windows: Tensor, comm: Communicator
) -> float:
    """The relative distance between the two averages, from equal weights and in fp32."""
    for variant in (ours, theirs):
        variant.backward(windows, bf16=False)
        _synchronize(comm)
    distance = (
        torch.dist(ours.gradient(), theirs.gradient()) / theirs.gradient().square().sum().sqrt()
    )
    difference = float(comm.all_reduce(distance.nan_to_num(nan=torch.inf), op="max"))
    if difference > 1e-4:
        raise PolarmeshError(
            f"the averaged gradient is {difference:.1e} away from DistributedDataParallel's, "
            "so no time is reported"
        )
    return difference


def _time(variants: list[_Variant], windows: Tensor, comm: Communicator, rounds: int) -> None:
    bf16 = uses_bf16(comm.device)
    # Several steps in a row let the host run ahead of the GPU, as it does in training.
    steps = 3 if windows.is_cuda else 1
    for variant in variants:
        for _ in range(_WARM_UP_STEPS):
            variant.step(windows, bf16)
        _synchronize(comm)
    for index in range(rounds):
        first = index % len(variants)
        for variant in variants[first:] + variants[:first]:
            # Untimed, so that it meets the allocator and caches as its own last step left them.
            variant.step(windows, bf16)
            _synchronize(comm)
            began = time.perf_counter()
            for _ in range(steps):
                variant.step(windows, bf16)
            if windows.is_cuda:
                torch.cuda.synchronize()
            variant.seconds.append((time.perf_counter() - began) / steps)
            _synchronize(comm)


def _synchronize(comm: Communicator) -> None:
    """Let all ranks fall idle, so that two libraries never communicate at once."""
    if comm.device.type == "cuda":
        torch.cuda.synchronize()
    comm.barrier()
