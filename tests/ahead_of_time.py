"""Compiles a step's kernels for a GPU that is not here: `python ahead_of_time.py 90`.

It prints a line for each compute capability that it is given. With `sample` among the arguments,
it compiles each kernel once for each shape of tile, and not in every variant.

It is a program of its own because a process cannot both interpret and compile kernels.
"""

import contextlib
import json
import re
import sys
from unittest import mock

import torch
import triton
from optim.rules_for_tests import from_the_examples
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

import polarmesh as pm
from polarmesh.kernels.gemm.tiling import Gpu
from polarmesh.kernels.runtime.calls import KernelCall

INSTRUCTIONS = ("wgmma", "mma.sync", "tcgen05.mma", "cp.async.bulk.tensor")
ADAMUON = from_the_examples("adamuon.py", "AdaMuon")


class EveryOperation(pm.rules.Rule):
    on_matrices, reads_weights = False, True

    def direction(self, gradient, state, context):
        value = gradient.lerp(context.weights, 0.5).abs().sqrt().log().sigmoid().clamp(0.1, 0.9)
        return value * (gradient >= 0) * (gradient == 1)


def compile_call(launch, capability):
    """Specialise the arguments exactly as a real launch does, then compile."""
    kernel, target = launch.kernel, GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    keywords = launch.keywords
    options, *specialised = kernel._pack_args(backend, keywords, *bind(**keywords))
    source = GluonASTSource if kernel.is_gluon() else ASTSource
    return triton.compile(source(kernel, *specialised), target, options.__dict__)


def conditional_sums(kernel):
    """How many of a warp's sums have a predicate, which ptxas has been seen to get wrong."""
    return len(re.findall(r"@!?U?P\d +REDUX", kernel.asm["sass"]))


def record_calls(gpu):
    shapes = {(2048, 2048): torch.float32, (3072, 768): torch.bfloat16, (64,): torch.float32}
    params = [torch.zeros(shape, dtype=dtype) for shape, dtype in shapes.items()]
    for param in params:
        param.grad = torch.zeros_like(param)
    launches = []
    with contextlib.ExitStack() as stack:
        for module in (
            "ortho.backends.triton_path",
            "ortho.backends.strips",
            "optim.step.fused.owner",
        ):
            stack.enter_context(mock.patch(f"polarmesh.{module}.gpu_of", return_value=gpu))
        resolve = mock.patch("polarmesh.ortho.api.resolve_backend", return_value="triton")
        stack.enter_context(resolve)
        stack.enter_context(
            mock.patch.object(KernelCall, "__call__", lambda it: launches.append(it))
        )
        pm.Muon(params, backend="triton").step()
        # Between them these have every option, and Dion2 takes the exchange even on one rank.
        extras = {"cautious_decay": True, "track_stats": True, "max_grad_norm": 1.0}
        if gpu.runs_gluon:
            pm.Muon(params[1:], backend="triton", rule="normuon", state_bits=8, **extras).step()
            pm.Muon(params[:2], backend="triton", rule="dion2", state_bits=16).step()
            pm.Muon(params[2:], backend="triton", rule="lion").step()
            pm.Muon(params[1:], backend="triton", rule="muown", hyperball=True).step()
            pm.Muon(params[:1], backend="triton", track_stats=True).step()
            pm.Muon(params[1:2], backend="triton", rule=ADAMUON, state_bits=8).step()
            pm.Muon(params[2:], backend="triton", rule=EveryOperation()).step()
        pm.orthogonalize(torch.zeros(7, 13), [(1.5, -0.5, 0.0)], "triton")
        pm.orthogonalize(torch.zeros(2048, 64, 64), [(1.5, -0.5, 0.0)], "triton")
    return launches


def kernel_and_tile(launch):
    tile = [launch.arguments.get(name) for name in ("height", "width", "step")]
    return launch.kernel, *tile


def main(capability, key):
    kernels = {}
    gpus = Gpu(capability, 64, runs_gluon=False), Gpu(capability, 64)
    for launch in {key(it): it for gpu in gpus for it in record_calls(gpu)}.values():
        kernel = compile_call(launch, capability)
        ptx = kernel.asm["ptx"]
        kernels[kernel.hash] = {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "uses": [op for op in INSTRUCTIONS if op in ptx],
            "conditional_sums": conditional_sums(kernel) if kernel.name == "chain" else 0,
        }
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    for argument in filter(str.isdecimal, sys.argv[1:]):
        main(int(argument), kernel_and_tile if "sample" in sys.argv else KernelCall.variant)
