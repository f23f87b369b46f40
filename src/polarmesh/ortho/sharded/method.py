"""How a shared matrix is computed and sent, and what each way costs."""

import functools
from dataclasses import dataclass, replace

import torch

from polarmesh.ortho.api import triton_plan
from polarmesh.ortho.planning.planner import Plan, kernel_plan, regroupings
from polarmesh.ortho.planning.precision import ROUNDOFF, choose
from polarmesh.ortho.schedule import Schedule
from polarmesh.ortho.schedules.cost import flops
from polarmesh.ortho.schedules.program import partial_elements


@dataclass(frozen=True)
class Network:
    """The price of traffic, in the operations that a rank could do in the same time."""

    per_byte: float
    per_collective: float


# 600 TFLOP/s against 100 GB/s, between NVLink and InfiniBand, and 30 microseconds.
GPU_NETWORK = Network(per_byte=6000.0, per_collective=2e10)
# 200 GFLOP/s against 1 GB/s and 300 microseconds.
CPU_NETWORK = Network(per_byte=200.0, per_collective=6e7)


@dataclass(frozen=True, eq=False)
class Method:
    """What one process would do with the matrix. Equal methods are one instance."""

    schedule: Schedule
    short: int
    plan: Plan
    kernels: bool
    """Whether the Triton kernels run it."""
    dtype: torch.dtype
    """The working precision."""
    wire: torch.dtype
    network: Network

    def flops(self, long: int) -> float:
        return flops(self.plan.program, self.short, long, mirrors=self.kernels)

    def owner_cost(self, long: int, moves: bool) -> float:
        """The time of a whole matrix on its owner: the products, and its trip there and back."""
        trip = 2 * self.short * long * self.wire.itemsize * self.network.per_byte
        return self.flops(long) + moves * trip

    def strip_cost(self, long: int, moves: bool) -> float:
        """The time of one strip in the Gram method. An all-reduce sends its fp32 values twice."""
        sums = partial_elements(self.plan.program, self.short)
        traffic = 8 * sum(sums) * self.network.per_byte + len(sums) * self.network.per_collective
        return self.owner_cost(long, moves) + traffic

    def __str__(self) -> str:
        return f"{self.plan.method} in {self.dtype}{' on Triton' * self.kernels}"


_method = functools.lru_cache(maxsize=4096)(Method)


def method_for(
    schedule: Schedule,
    shape: tuple[int, int],
    dtype: torch.dtype,
    device: torch.device,
    backend: str,
    compact: bool,
    transposed: bool = False,
) -> Method:
    """With `compact`, fp32 work travels as fp16, if the schedule can stand that rounding.

    `transposed` says that the matrix is stored, and travels, as its transpose.
    """
    short, long = sorted(shape)
    if found := triton_plan(backend, schedule, shape, dtype, device):
        return kernel_method(schedule, short, found.transposed() if transposed else found)
    choice = choose(schedule, short, long, dtype, device)
    narrows = compact and choice.dtype.itemsize > 2 and dtype != torch.float64
    wire = torch.float16 if narrows and kernel_plan(schedule, shape) else choice.dtype
    network = CPU_NETWORK if device.type == "cpu" else GPU_NETWORK
    plan = choice.plan.transposed() if transposed else choice.plan
    return _method(schedule, short, plan, False, choice.dtype, wire, network)


def kernel_method(schedule: Schedule, short: int, plan: Plan) -> Method:
    return _method(schedule, short, plan, True, torch.float16, torch.float16, GPU_NETWORK)


@functools.lru_cache(maxsize=4096)
def for_strips(method: Method, long: int) -> Method:
    """The same polynomials, grouped into the passes that suit strips of this length."""
    # A CPU cannot return a bf16 product unrounded, and the ranks' parts must be added unrounded.
    dtype = torch.float32 if method.dtype == torch.bfloat16 else method.dtype
    candidates = (
        replace(method, plan=replace(method.plan, passes=passes), dtype=dtype)
        for passes in regroupings(method.schedule, method.plan, ROUNDOFF[dtype])
    )
    return min(candidates, key=lambda candidate: candidate.strip_cost(long, moves=False))
