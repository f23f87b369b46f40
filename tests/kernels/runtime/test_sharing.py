import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from polarmesh.kernels.runtime import sharing

# It works until its standard input closes.
FIRST = """
import sys, tempfile
from polarmesh.kernels.runtime.sharing import after_the_first
tempfile.tempdir = sys.argv[1]
with after_the_first("cache", "kernel"):
    print("working", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sharing, "LONGEST_WAIT", 3600.0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FIRST, tmp_path], text=True, **pipes) as process:
        assert process.stdout.readline() == "working\n"
        yield process


def enter(cache="cache", work="kernel", inside=lambda: None):
    with sharing.after_the_first(cache, work):
        inside()
        return True


@pytest.mark.parametrize("ending", ["finishes", "is killed"])
def test_the_others_wait_for_the_first_and_then_enter_together(first, ending):
    together = threading.Barrier(3)
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(enter, inside=lambda: together.wait(60)) for _ in range(3)]
        done, _ = wait(others, 1.0)
        early = len(done) + together.n_waiting
        first.stdin.close() if ending == "finishes" else first.kill()
    assert not early
    assert all(other.result() for other in others)


def test_nobody_waits_for_other_work_nor_for_ever(first, monkeypatch):
    assert enter(work="another kernel")
    assert enter(cache="another cache")
    monkeypatch.setattr(sharing, "LONGEST_WAIT", 0.1)
    assert enter()


def test_the_work_is_done_where_no_lock_can_be_made_and_its_errors_get_out(tmp_path, monkeypatch):
    (file := tmp_path / "not a folder").touch()
    for folder in file, tmp_path:
        monkeypatch.setattr(tempfile, "tempdir", str(folder))
        assert enter()
        with pytest.raises(FileNotFoundError):
            enter(inside=(tmp_path / "gcc").stat)


@pytest.mark.gpu
def test_ranks_compile_each_kernel_once_between_them(tmp_path):
    import first_step

    _, compiled, kernels = first_step.measure("small", 3, str(tmp_path))
    assert 0 < compiled <= kernels
