"""Probes a made-up GPU with the real Triton and compilers, and prints what came of each install.

It is a program of its own because a process cannot both interpret and compile kernels.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from polarmesh.doctor.findings import CheckContext, Finding, Status
from polarmesh.doctor.pytorch import check_triton
from polarmesh.kernels.runtime import probe
from polarmesh.launch import Launch


def outcome(index):
    """Each install has a device of its own, since answers and kernels are kept for each."""
    device = torch.device("cuda", index)
    probe._probe.cache_clear()
    with (
        mock.patch("torch.cuda.current_device", return_value=index),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        answers = [probe.prefers_kernels(device) for _ in range(2)]
        context = CheckContext(
            Launch(local_rank=index), "auto", 60.0, {"torch": Finding(Status.OK, "")}
        )
        finding = check_triton(context)
    said = [str(each.message) for each in caught if each.category is RuntimeWarning]
    return {"answers": answers, "warnings": said, "status": finding.status, "fix": finding.fix}


def with_driver(index, capability):
    driver = mock.Mock()
    driver.get_current_device.return_value = index
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.utils.get_device_properties.return_value = {"max_shared_mem": 2**16}
    driver.utils.load_binary.return_value = 1, 1, 0, 0, 1024
    triton.runtime.driver.set_active(driver)
    return outcome(index) | {"loaded": driver.utils.load_binary.call_count}


def without_headers(folder):
    empty = ["gcc", "-shared", "-x", "c", os.devnull, "-o", folder / "libcuda.so.1"]
    subprocess.run(empty, check=True)
    with (
        mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=str(folder)),
        mock.patch("sysconfig.get_paths", return_value={"include": str(folder)}),
        mock.patch("triton.backends.nvidia.driver.CudaDriver.is_active", return_value=True),
    ):
        return outcome(0)


def without_compiler(folder):
    with mock.patch.dict(os.environ, CC=str(folder / "cc")):
        return outcome(1)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder),
        mock.patch.object(tempfile, "tempdir", folder),
        mock.patch("torch.version.cuda", "13.0"),
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        mock.patch("torch.cuda.device", return_value=contextlib.nullcontext()),
        mock.patch("torch.cuda.device_count", return_value=4),
        mock.patch("torch.cuda.get_device_name", return_value="A100"),
    ):
        outcomes = {
            "no headers": without_headers(Path(folder)),
            "no compiler": without_compiler(Path(folder)),
            "unknown GPU": with_driver(2, 85),
            "healthy": with_driver(3, 80),
        }
    json.dump(outcomes, sys.stdout)
