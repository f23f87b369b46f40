import ctypes.util
import os
from importlib import metadata

import pytest
import torch

import polarmesh
from polarmesh import comm
from polarmesh.kernels.runtime.probe import probe as probe_triton

CHECKS = "launcher torch triton driver nccl cusolvermp nvml sensors cuda_wheels gloo mpi mpiexec"
FIELDS = "status detail version path found_via failure fix tried data"
TOP = "ok polarmesh python executable platform host launcher world_size checks"


def test_nothing_is_broken(healthy):
    assert (healthy.status, healthy.report["ok"]) == (0, True), healthy.stdout


def test_json_keys(healthy):
    report = healthy.report
    assert list(report) == TOP.split()
    assert list(report["checks"]) == CHECKS.split()
    assert all(list(finding) == FIELDS.split() for finding in report["checks"].values())
    assert (report["launcher"], report["world_size"]) == (None, 1)
    assert report["polarmesh"] == polarmesh.__version__


def test_torch_is_the_one_in_use(healthy):
    found = healthy["torch"]
    assert (found["version"], found["path"]) == (torch.__version__, torch.__file__)


@pytest.mark.parametrize("backend", ["nccl", "mpi", "gloo"])
def test_agrees_with_the_probe_that_auto_reads(healthy, backend):
    found = healthy[backend]
    assert (found["status"] == "ok") == comm.probe(backend).usable
    assert (found["status"] == "ok") == ("all-reduce on one rank is right" in found["detail"])


def test_agrees_with_tritons_probe(healthy):
    triton = probe_triton()
    assert (healthy["triton"]["status"] == "ok") == triton.usable
    assert healthy["triton"]["version"] == triton.version


def test_nccl_is_described_even_without_a_gpu(healthy):
    try:
        wheel = metadata.distribution("nvidia-nccl-cu13")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-nccl-cu13")
    assert healthy["nccl"]["version"] == wheel.version
    assert os.path.samefile(
        healthy["nccl"]["path"], wheel.locate_file("nvidia/nccl/lib/libnccl.so.2")
    )


def test_mpi_and_its_own_mpiexec(healthy):
    pytest.importorskip("mpi4py")
    assert "libmpi" in healthy["mpi"]["path"]
    assert healthy["mpiexec"]["status"] == "ok"
    assert healthy["mpiexec"]["version"] == healthy["mpi"]["version"]


def test_nvidias_libraries_are_advised_only_beside_a_gpu(healthy):
    advised = [name for name in ("triton", "nccl", "cusolvermp") if healthy[name]["fix"]]
    assert torch.cuda.is_available() or not advised


def test_no_driver_is_no_fault(healthy):
    expected = "ok" if ctypes.util.find_library("cuda") else "unavailable"
    assert healthy["driver"]["status"] == healthy["nvml"]["status"] == expected


@pytest.mark.gpu
def test_on_a_gpu(healthy):
    for name in ("triton", "driver", "nccl", "nvml", "cuda_wheels"):
        assert healthy[name]["status"] == "ok", healthy[name]
    assert healthy["nccl"]["found_via"] == "already loaded"
    assert torch.cuda.get_device_name() in healthy["driver"]["detail"]


@pytest.mark.gpu
def test_hidden_gpus_are_explained(install):
    run = install.doctor(env={"CUDA_VISIBLE_DEVICES": ""})
    assert run.status == 0, run.stdout
    assert "CUDA_VISIBLE_DEVICES=''" in run["driver"]["detail"]
    assert run["nccl"]["status"] == "unavailable"
