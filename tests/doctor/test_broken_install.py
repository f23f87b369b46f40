"""Whatever is broken, `doctor` ends, reports it, and still checks the rest."""

import os
import shlex
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

import polarmesh

BROKEN_TORCHES = {
    "raises": ("raise OSError('libcudnn.so.9: cannot open')", None, "libcudnn.so.9"),
    "exits": ("raise SystemExit(3)", None, "SystemExit"),
    "vanishes": ("import os; os._exit(0)", "crashed", "with status 0"),
    "segfaults": ("import ctypes; ctypes.string_at(0)", "crashed", "SIGSEGV"),
    "is empty": ("", None, "AttributeError"),
}


@pytest.mark.parametrize("kind", BROKEN_TORCHES)
def test_torch_that(install, kind):
    source, failure, cause = BROKEN_TORCHES[kind]
    install.write("torch/__init__.py", source)

    run = install.doctor()

    assert (run.status, run.report["ok"]) == (1, False)
    assert (run["torch"]["status"], run["torch"]["failure"]) == ("broken", failure)
    assert cause in run["torch"]["detail"]
    assert "--force-reinstall" in run["torch"]["fix"]
    broken = [name for name, found in run.report["checks"].items() if found["status"] == "broken"]
    assert broken == ["torch"]
    assert "mpiexec" in run.report["checks"]


def test_torch_that_hangs_is_ended(install):
    pid = install.root / "pid"
    source = f"import os, time; open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(900)"
    install.write("torch/__init__.py", source)

    run = install.doctor("--timeout", "4")

    assert run["torch"]["failure"] == "timed_out"
    assert "--timeout 20" in run["torch"]["fix"]
    assert not psutil.pid_exists(int(pid.read_text()))


def test_ctrl_c_ends_the_child_too(install):
    pid = install.root / "pid"
    install.write(
        "torch/__init__.py",
        "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        f"open({str(pid)!r}, 'w').write(str(os.getpid())); time.sleep(900)",
    )
    command = [sys.executable, "-m", "polarmesh", "doctor", "--timeout", "300"]
    with subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": install.python_path},
        stdout=subprocess.DEVNULL,
        # A shell's background jobs ignore Ctrl-C, and their children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) != 0
    assert not psutil.pid_exists(int(pid.read_text()))


def test_torch_broken_by_its_nccl_gets_nccl_reinstalled(install):
    message = "libtorch_cuda.so: undefined symbol: ncclCommShrink"
    install.write("torch/__init__.py", f"raise ImportError({message!r})")
    assert "nvidia-nccl-cu1" in install.doctor()["torch"]["fix"]


def test_script_that_hides_torch(install):
    script = install.write("torch.py", "")
    assert install.doctor()["torch"]["fix"].startswith(f"rename {script}")


def test_noise_on_standard_output_stays_out_of_the_json(install):
    source = "import os; os.write(1, b'{\\xff no newline'); raise ImportError('after the noise')"
    install.write("torch/__init__.py", source)
    assert "after the noise" in install.doctor()["torch"]["detail"]


def test_library_that_aborts_when_loaded(install):
    from polarmesh.native.libraries import NCCL

    source = "".join(f"int {name}() {{ return 0; }}\n" for name in NCCL.symbols)
    source += '__attribute__((constructor)) void start() { write(2, "no luck\\n", 8); abort(); }'
    library = install.compile("libnccl.so.2", "#include <stdlib.h>\n#include <unistd.h>\n" + source)

    run = install.doctor(env={NCCL.variable: library})

    assert run["nccl"]["failure"] == "crashed"
    assert "SIGABRT" in run["nccl"]["detail"]
    assert "no luck" in run["nccl"]["detail"]
    assert run["nccl"]["fix"] == f"unset {NCCL.variable}"
    assert (run["cusolvermp"]["status"], run["gloo"]["status"]) == ("unavailable", "ok")


def test_triton_that_does_not_import(install):
    install.write("triton/__init__.py", "raise ImportError('libtriton.so: bad')")
    found = install.doctor()["triton"]
    assert found["status"] == "broken"
    assert "libtriton.so: bad" in found["detail"]


DRIVER = """
int cuDriverGetVersion(int *version) {{ *version = 12080; return 0; }}
int cuInit(int flags) {{ return {status}; }}
int cuGetErrorName(int status, const char **name) {{ *name = "CUDA_ERROR_OF_THE_TEST"; return 0; }}
"""


@pytest.mark.parametrize(
    ("status", "verdict", "detail"),
    [(0, "ok", "12.8"), (100, "unavailable", "no GPU"), (803, "broken", "CUDA_ERROR_OF_THE_TEST")],
)
def test_driver(install, status, verdict, detail):
    install.without_torch()
    path = install.compile("libcuda.so.1", DRIVER.format(status=status))

    found = install.doctor(env={"LD_LIBRARY_PATH": install.root})["driver"]

    assert (found["status"], found["version"], found["path"]) == (verdict, "12.8", str(path))
    assert detail in found["detail"]


def test_driver_that_this_torch_cannot_use(install):
    install.compile("libcuda.so.1", DRIVER.format(status=0).replace("12080", "11080"))

    found = install.doctor(env={"LD_LIBRARY_PATH": install.root})["driver"]

    assert found["status"] == ("broken" if torch.version.cuda else "warning")
    assert "install a build of torch for CUDA 11" in found["fix"]


def test_contradictory_launcher_variables(install):
    install.without_torch()
    found = install.doctor(env={"RANK": "4", "WORLD_SIZE": "2"})["launcher"]
    assert found["status"] == "broken"
    assert "RANK=4" in found["detail"]
    assert found["fix"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_text_keeps_users_paths_and_whole_commands(install):
    install.without_torch()
    path = "/no/[bold]such[/bold] :smile: \udcff/" + "long " * 30 + "é.so"
    env = {"POLARMESH_NCCL_LIBRARY": path, "COLUMNS": "40", "PYTHONIOENCODING": "ascii"}

    run = install.doctor(env=env, text=True)

    assert run.status == 1
    assert path.encode("ascii", "backslashreplace").decode() in run.stdout
    assert f"fix: {shlex.quote(sys.executable)} -m pip install --force-reinstall" in run.stdout
    assert run.stdout.endswith("2 broken\n")
    opening = f"polarmesh {polarmesh.__version__}\nMuon cannot run here; see torch below.\n\n"
    assert run.stdout.startswith(f"{opening}launcher")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--backend", "ucx"], "auto, nccl, mpi, gloo"),
        (["--timeout", "0"], "above 0"),
        (["--timeout", "nan"], "above 0"),
    ],
)
def test_bad_arguments(install, arguments, message):
    run = install.doctor(*arguments)
    assert (run.status, run.stdout) == (1, "")
    assert message in run.stderr


def test_the_version_needs_no_torch(install):
    install.write("torch/__init__.py", "import os; os._exit(7)")
    done = subprocess.run(
        [sys.executable, "-m", "polarmesh", "--version"],
        env=os.environ | {"PYTHONPATH": install.python_path},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout) == (0, f"polarmesh {polarmesh.__version__}\n")
