import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

COMPILE = """
import subprocess, sys, triton
from ahead_of_time import compile_call
from polarmesh.kernels.runtime import link
kernel = compile_call(link.transfer_call(link.transfer_table([], 1.0), 16), 90)
with open(sys.argv[1], "wb") as file:
    file.write(kernel.asm["cubin"])
subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-res-usage", sys.argv[1]], check=True)
print(f"WARPS:{kernel.metadata.num_warps} CLOCKS:{kernel.asm['ptx'].count('%globaltimer')}")
"""


def test_targets_get_repeats_of_their_sources_and_nothing_else_changes(kernel_device, monkeypatch):
    with monkeypatch.context() as patch:
        from polarmesh.kernels.runtime import link

        clock = itertools.count(step=100)
        if kernel_device == "cpu":  # the interpreter has no clock
            patch.setattr(link, "globaltimer", lambda: next(clock))
        patch.setattr(link, "_WORDS", 32)
        sizes = [(5, 5), (100, 7), (40, 150), (333, 100)]
        sources = [torch.arange(1, 1 + n, device=kernel_device) for _, n in sizes]
        targets = [torch.full((n + 1,), -1, device=kernel_device) for n, _ in sizes]
        copies = [
            link.Copy(target.data_ptr(), len(target) - 1, source.data_ptr(), len(source), ~2)
            for target, source in zip(targets, sources, strict=True)
        ]
        link.transfer_call(link.transfer_table(copies, 1e-6).to(kernel_device), 3)()
    for target, source in zip(targets, sources, strict=True):
        assert target.tolist() == [*(source & ~2).repeat(20)[: len(target) - 1].tolist(), -1]
    assert next(clock) == (3 * 1100 if kernel_device == "cpu" else 0)


def test_a_program_takes_all_of_a_multiprocessors_registers(tmp_path):
    paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", COMPILE, tmp_path / "cubin"],
        capture_output=True,
        text=True,
        timeout=300,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    assert done.returncode == 0, done.stderr
    used = {name: int(count) for name, count in re.findall(r"([A-Z]+):(\d+)", done.stdout)}
    # A thread gets its registers in eights.
    assert 32 * used["WARPS"] * 8 * -(-used["REG"] // 8) == 65536
    assert (used["STACK"], used["CLOCKS"]) == (0, 2)
