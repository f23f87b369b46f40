"""The precisions in which the torch path can compute on each device, and which to take."""

import functools
import os
from dataclasses import dataclass

import torch

from polarmesh import _compat
from polarmesh.ortho.planning.planner import Plan, plan
from polarmesh.ortho.schedule import Schedule
from polarmesh.ortho.schedules import rounding
from polarmesh.ortho.schedules.cost import TORCH

ROUNDOFF = {
    torch.bfloat16: rounding.BF16,
    torch.float16: rounding.FP16,
    torch.float32: rounding.FP32,
    torch.float64: rounding.FP64,
}

# Below this side bf16 saves a CPU little time, and fp32 is the more accurate.
_SMALLEST_BF16_SIDE = 128
# A bf16 product's sum cannot be taken in runs, and past this it drifts by more than bf16 rounds.
_LONGEST_BF16_SIDE = 2**16
_BF16_SPEEDUP = 3.0


@dataclass(frozen=True)
class Choice:
    dtype: torch.dtype
    plan: Plan


def choose(
    schedule: Schedule, short: int, long: int, dtype: torch.dtype, device: torch.device
) -> Choice:
    """The fastest precision that is stable. A float64 input is computed in float64."""

    def planned(precision: torch.dtype) -> Choice | None:
        found = plan(schedule, short, long, ROUNDOFF[precision], TORCH)
        return Choice(precision, found) if found else None

    wide = planned(torch.float64 if dtype == torch.float64 else _wide_dtype(device))
    if wide is None and device.type != "mps":
        wide = planned(torch.float64)
    if wide is None:
        raise ValueError(
            f"rounding makes the schedule {list(schedule.steps)} miss its range on {device}; make "
            "one with Schedule.design and a wider tolerance"
        )
    if dtype == torch.float64:
        return wide
    if device.type == "cuda":
        return planned(torch.float16) or wide
    suits_bf16 = short >= _SMALLEST_BF16_SIDE and long <= _LONGEST_BF16_SIDE
    # vmap rounds a product before it adds to it, which bf16 has no margin for.
    suits_bf16 &= not _compat.is_under_functorch()
    if device.type == "cpu" and suits_bf16 and cpu_has_fast_bf16():
        narrow = planned(torch.bfloat16)
        if narrow and narrow.plan.cost < _BF16_SPEEDUP * wide.plan.cost:
            return narrow
    return wide


def _wide_dtype(device: torch.device) -> torch.dtype:
    """float32, unless the user has told torch to multiply it in TF32 or bf16."""
    if device.type == "cuda":
        setting = torch.backends.cuda.matmul.fp32_precision
    elif device.type == "cpu":
        setting = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    else:
        return torch.float32
    return torch.float32 if setting in ("none", "ieee") else torch.float64


def cpu_has_fast_bf16() -> bool:
    """Whether bf16 products run on instructions made for them. Emulated ones are far slower."""
    return bool(torch.backends.mkldnn.enabled) and _has_bf16_instructions()


@functools.cache
def _has_bf16_instructions() -> bool:
    if not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    if not _compat.onednn_has_bf16():
        return False
    capability = torch.backends.cpu.get_cpu_capability()
    if capability.startswith("SVE"):
        return True
    allowed = _newest_instructions() not in ("AVX512_CORE", "AVX512_CORE_VNNI")
    return capability == "AVX512" and allowed and _compat.cpu_has_avx512_bf16()


@functools.cache
def cpu_has_amx() -> bool:
    """Whether bf16 products run on Intel's matrix unit, several times faster than on vectors."""
    limit = _newest_instructions()
    return _compat.cpu_has_amx_tiles() and ("AMX" in limit or limit in ("ALL", "DEFAULT"))


def _newest_instructions() -> str:
    """That the user lets oneDNN use."""
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA")
    return (limit or "ALL").upper()
