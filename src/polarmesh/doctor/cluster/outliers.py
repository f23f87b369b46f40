"""What counts as wrong or slow, and how it is reported."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from polarmesh.doctor.findings import Finding, Status, shortened

# Rounding in bf16 or fp16 gives a few hundredths. A lost or misplaced block gives far more.
TOLERANCE = 0.1
_SLOWDOWN = 4


def relative_error(result: Tensor, expected: Tensor) -> float:
    """Infinite if `result` is not finite, and 0 if both are empty."""
    result, expected = (tensor.detach().cpu().double() for tensor in (result, expected))
    error = (result - expected).square().sum() / expected.square().sum().clamp(min=1e-300)
    return float(error.sqrt().nan_to_num(nan=float("inf"), posinf=float("inf")))


def slow(seconds: Mapping[Any, float], healthy: float = 0.5) -> dict[Any, float]:
    """Returns the keys that are far slower than the quickest `healthy` share, with the factor."""
    times = sorted(seconds.values()) or [0.0]
    usual = times[max(int(healthy * len(times)) - 1, 0)]
    return {key: time / usual for key, time in seconds.items() if time > _SLOWDOWN * usual}


def conclude(
    summary: str, wrong: Sequence[str], late: Sequence[str], fix: str, data: dict[str, Any]
) -> Finding:
    status = Status.BROKEN if wrong else Status.WARNING if late else Status.OK
    detail = "\n".join([summary, *shortened([*wrong, *late])])
    return Finding(status, detail, fix=fix if wrong or late else None, data=data)
