import gc
import importlib.util
import os
import signal
from typing import NamedTuple

import interpreter
import pytest
import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = HAS_TRITON and not torch.cuda.is_available()

if INTERPRETED:
    interpreter.start()

# A shell's background jobs ignore Ctrl-C, and nohup a hang-up. Tests must not inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Files with tests that take a minute or so. They go first, or one worker would end alone.
LONGEST = (
    "optim/distributed/test_step.py",
    "ortho/sharded/test_api.py",
    "bench/test_muon.py",
    "test_two_hosts.py",
    "test_soak.py",
    "kernels/test_compile.py",
)


class Path(NamedTuple):
    backend: str
    device: str

    @property
    def rounding(self):
        """A bound on the relative error of a small matrix's result: fp32's, or fp16's."""
        return 2e-4 if self == ("torch", "cpu") else 1.5e-2


@pytest.fixture
def kernel_device(monkeypatch):
    """Where the kernels run: on the GPU if there is one, else in Triton's interpreter."""
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    if INTERPRETED:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture(params=["torch-cpu", "triton", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
def path(request, monkeypatch):
    """Every way of computing: one contract holds for all."""
    torch.manual_seed(0)
    # The same on every processor; bf16 has tests of its own.
    monkeypatch.setattr("polarmesh.ortho.planning.precision.cpu_has_fast_bf16", lambda: False)
    if request.param == "triton":
        return Path("triton", request.getfixturevalue("kernel_device"))
    return Path(*request.param.split("-"))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.as_posix().endswith(LONGEST))
    if torch.cuda.is_available():
        return
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With POLARMESH_TEST_STRICT=1, only the lack of a GPU or of namespaces may skip a test."""
    report = yield
    may_lack = item.get_closest_marker("gpu") or item.get_closest_marker("namespaces")
    excused = may_lack or hasattr(report, "wasxfail")
    if report.skipped and not excused and os.environ.get("POLARMESH_TEST_STRICT") == "1":
        report.outcome = "failed"
        report.longrepr = f"skipped in strict mode: {report.longrepr[2]}"
    return report
