import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from polarmesh.kernels.runtime import probe

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def outcomes():
    script = Path(__file__).with_name("probe_cases.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)  # so Triton printed nothing there


@pytest.mark.parametrize(
    ("install", "cause", "fix"),
    [
        ("no headers", "has no Python.h", "install Python's headers"),
        ("no compiler", "no C compiler", "install gcc"),
        ("unknown GPU", "'sm_85' is not defined", "know this GPU"),
    ],
)
def test_a_triton_that_cannot_build_is_passed_over_with_one_warning(outcomes, install, cause, fix):
    found = outcomes[install]
    assert found["answers"] == [False, False]
    (warning,) = found["warnings"]
    assert cause in warning
    assert fix in warning
    assert found["status"] == "warning"
    assert fix in found["fix"]


def test_a_healthy_triton_loads_one_kernel_and_says_nothing(outcomes):
    found = outcomes["healthy"]
    assert (found["answers"], found["warnings"]) == ([True, True], [])
    assert (found["status"], found["loaded"]) == ("ok", 1)


@pytest.mark.gpu
def test_the_trial_kernel_builds_on_the_gpu_even_during_a_capture():
    from polarmesh.kernels.runtime import trial

    x = torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        trial.build(torch.device("cuda"))
        x += 1
    graph.replay()
    assert x.item() == 1
    assert probe.probe().usable
