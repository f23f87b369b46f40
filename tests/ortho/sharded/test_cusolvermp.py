"""The cuSolverMp back end: several ranks on a stand-in, and one rank on the real library."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import multirank
import numpy as np
import pytest
import torch
from cusolvermp_turns import sole_use_of_gpu

import polarmesh as pm
from polarmesh.comm import Probe
from polarmesh.doctor import nvidia
from polarmesh.native.libraries import CUSOLVERMP
from polarmesh.ortho.schedule import PUBLISHED
from polarmesh.ortho.sharded.cusolvermp import probe
from polarmesh.ortho.sharded.cusolvermp.steps import triples_for

HERE = Path(__file__).resolve().parent
CASES = HERE / "cusolvermp_cases.py"
WHEELS = HERE.parents[2] / "build/wheels"

# The little that cusolverMp.h and nccl.h take from the CUDA toolkit's headers.
TOOLKIT = """
#pragma once
#include <stddef.h>
#include <stdint.h>
#define CUSOLVERAPI
#define __host__
#define __device__
typedef struct CUstream_st* cudaStream_t;
typedef enum { CUDA_R_32F = 0, CUDA_R_16BF = 14 } cudaDataType, cudaDataType_t;
typedef enum {
    CUSOLVER_STATUS_SUCCESS = 0,
    CUSOLVER_STATUS_INVALID_VALUE = 3,
    CUSOLVER_STATUS_EXECUTION_FAILED = 6
} cusolverStatus_t;
typedef int cublasFillMode_t, cublasOperation_t, cublasSideMode_t, cudaEmulationStrategy_t,
    cusolverEigMode_t, cusolverEigType_t, cusolverMathMode_t;
"""


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The stand-in, laid out as a wheel lays out the library."""
    include, nccl = WHEELS / "both/nvidia/cu13/include", WHEELS / "cu12/nvidia/nccl/include"
    if not (include.is_dir() and nccl.is_dir()) or shutil.which("cc") is None:
        pytest.skip("needs Linux, a C compiler and `make wheels`")
    root = tmp_path_factory.mktemp("cusolvermp")
    shutil.copytree(include, root / "include")
    (root / "include/cuda_runtime.h").write_text(TOOLKIT)
    (root / "include/cuda_fp16.h").touch()
    (root / "include/cusolverDn.h").touch()
    library = root / "lib" / CUSOLVERMP.soname
    library.parent.mkdir()
    headers = [f"-I{root}/include", f"-I{nccl}"]
    source = HERE / "cusolvermp_stand_in.c"
    command = ["cc", "-shared", "-fPIC", "-O1", "-Wall", *headers, source, "-lm", "-o", library]
    subprocess.run(command, check=True, timeout=120)
    return library


def test_one_to_four_ranks_on_the_stand_in(stand_in):
    env = {CUSOLVERMP.variable: str(stand_in), "GLOO_SOCKET_IFNAME": "lo"}
    env["CUDA_VISIBLE_DEVICES"] = ""

    job = multirank.run([CASES, "stand-in"], 4, backend="nccl", env=env).check()

    assert job.stdout.count("finished\n") == 4
    assert all(f"passed layouts on {ranks}" in job.stdout for ranks in (1, 2, 3, 4))


@pytest.mark.gpu
def test_one_rank_on_the_real_library():
    env = {"NCCL_DEBUG": "WARN", "CUSOLVERMP_LOG_LEVEL": "1"}
    if (WHEELS / "both").is_dir():  # after any copy that the user has put on the path
        paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), HERE.parents[1]]
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [*paths, WHEELS / "both"]))

    with sole_use_of_gpu():
        job = multirank.run([CASES, "real"], 1, launcher="alone", env=env, timeout=240)

    print(job.stdout)
    assert job.check().stdout.endswith("finished\n")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_default_is_polar_express(dtype):
    expected = triples_for("polar_express", dtype)
    assert triples_for("default", dtype) == expected
    assert triples_for(pm.Schedule.named("default"), dtype) == expected


@pytest.mark.parametrize(
    ("name", "in_fp32", "in_bf16"),
    [("jordan", 1, 1), ("quintic", 1, 1.003), ("polar_express", 1.01, 1.03), ("cans", 1.01, 1.03)],
)
def test_safety_factors_are_as_documented(name, in_fp32, in_bf16):
    for dtype, factor in ((torch.float32, in_fp32), (torch.bfloat16, in_bf16)):
        expected = np.array(PUBLISHED[name]) / factor ** np.array([1, 3, 5])
        np.testing.assert_allclose(triples_for(name, dtype), expected)


def test_a_cubic_becomes_a_triple_and_a_quintic_form_is_found():
    schedule = pm.Schedule(pm.Schedule.named("accurate").steps, (((1.5, -0.5),),))
    assert triples_for(schedule, torch.float32) == ((1.5, -0.5, 0.0),)


@pytest.mark.parametrize("step", [(1.875, -1.25, 0.375), (1.5, -0.5, 0.0)])
def test_a_converging_schedule_runs_unchanged_in_bf16(step):
    assert triples_for([step] * 12, torch.bfloat16) == (step,) * 12


def test_a_promised_tolerance_is_kept_or_refused():
    promised = pm.Schedule(PUBLISHED["quintic"], tolerance=0.16)
    assert triples_for(promised, torch.float32) == PUBLISHED["quintic"]
    with pytest.raises(ValueError, match=r"rounding in torch.bfloat16 .* pass a float32 matrix"):
        triples_for(promised, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(ValueError, match=f"not {dtype}; convert"):
        triples_for("default", dtype)


@pytest.mark.parametrize("blocking", ["0", "1"])
def test_doctor_reads_the_back_ends_probe(stand_in, monkeypatch, blocking):
    if importlib.util.find_spec("nvidia") is None:
        pytest.skip("needs NCCL's wheel")
    monkeypatch.setenv(CUSOLVERMP.variable, str(stand_in))
    monkeypatch.setenv("NCCL_COMM_BLOCKING", blocking)
    monkeypatch.setattr("polarmesh.comm.backends.probes._probe_nccl", lambda: Probe(True))
    context = SimpleNamespace(torch_works=True, findings={"nccl": SimpleNamespace(failure=None)})

    finding, answer = nvidia.check_cusolvermp(context), probe.probe()

    assert answer.usable == (finding.status == "ok") == (blocking == "1")
    assert (finding.version, finding.fix or "") == ("0.8.0", answer.fix)
    assert answer.reason in finding.detail
