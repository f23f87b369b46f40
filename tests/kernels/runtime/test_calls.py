import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

from polarmesh.kernels.runtime import calls  # noqa: E402


def test_kernels_compile_side_by_side_and_each_gets_its_own_launcher(monkeypatch):
    """The stand-in loads as Triton 3.6 does: into one module, from which it then reads."""
    compiling, loading = threading.Barrier(2), threading.Barrier(2)
    module = SimpleNamespace()

    class Kernel:
        params, cache_key, launcher = (), "", None

        def is_gluon(self):
            return False

        def warmup(self, **_):
            compiling.wait(60)
            return self

        def __getitem__(self, grid):
            module.launch = self
            with contextlib.suppress(threading.BrokenBarrierError):
                loading.wait(0.5)
            self.launcher = module.launch

    monkeypatch.setattr(calls, "_COMPILED", set())
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock())
    kernels = [Kernel(), Kernel()]
    launches = [calls.KernelCall(kernel, 1, {}) for kernel in kernels]
    calls.compile_together([launches], torch.device("cuda", 0))
    assert [kernel.launcher for kernel in kernels] == kernels
