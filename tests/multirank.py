"""Run a Python script or module on several real processes.

    job = multirank.run([script, "--flag"], ranks=2, backend="gloo")
    job = multirank.run(["-m", "polarmesh", "train"], ranks=2, launcher="mpiexec")
    job.check()         # fails the test, with every rank's output, unless all ended well
    job.stdout          # all ranks' standard output

The script opens its communicator with `pm.init(multirank.backend())`.

Launchers: "env" starts each rank directly with torchrun's variables, which is quickest and lets no
launcher end the survivors of a fault; "srun" does the same with Slurm's variables; "torchrun" and
"mpiexec" are the real programs; "alone" is one plain process.

On Linux without a GPU, `run` forks its processes from a Python that has imported torch already: see
fork_server.py. Pass `fresh=True` to test what a new interpreter imports or loads. A `Job` is fresh
unless told otherwise, since its `processes` would be only the stand-ins of the forked ones.
"""

import atexit
import contextlib
import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_TESTS = Path(__file__).resolve().parent
_BACKEND_VARIABLE = "POLARMESH_TEST_BACKEND"
_LAUNCHER_PREFIXES = ("SLURM_", "PMI_", "OMPI_COMM_", "TORCHELASTIC_", "MASTER_")
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
# Variables that are read as Python starts or torch is imported, which is too early for a fork.
_START_UP_PREFIXES = ("PYTHON", "LD_", "MALLOC_", "OMP_", "MKL_", "ATEN_", "TORCH_", "TRITON_")
# The fork server's objects are never collected, which Triton 3.9's bindings report at exit.
_LEAK_REPORT = re.compile(r"^(nanobind: | - leaked | - \.\.\. skipped |See \S+nanobind).*\n", re.M)


def backend() -> str:
    """Inside a rank: the back end that the job was started for."""
    return os.environ.get(_BACKEND_VARIABLE, "auto")


@dataclass(frozen=True)
class Result:
    """What a job left. The lists have one entry a rank, or one in all under a real launcher."""

    command: list[str]
    returncodes: list[int]
    stdouts: list[str]
    stderrs: list[str]
    timed_out: bool

    @property
    def returncode(self) -> int:
        return next((code for code in self.returncodes if code), 0)

    @property
    def stdout(self) -> str:
        return "".join(self.stdouts)

    @property
    def stderr(self) -> str:
        return "".join(self.stderrs)

    def check(self) -> "Result":
        if self.timed_out or self.returncode:
            raise AssertionError(str(self))
        return self

    def __str__(self) -> str:
        lines = [" ".join(self.command), *(["TIMED OUT"] if self.timed_out else [])]
        for index, code in enumerate(self.returncodes):
            lines += [f"--- process {index}: status {code}; stdout", self.stdouts[index][-6000:]]
            lines += [f"--- process {index}: stderr", self.stderrs[index][-12000:]]
        return "\n".join(lines)


class Job:
    """A running job. Leaving the `with` block kills whatever is left of it."""

    def __init__(
        self,
        args: Sequence[str | Path],
        ranks: int,
        *,
        backend: str = "auto",
        launcher: str | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | Path | None = None,
        fresh: bool = True,
    ) -> None:
        launcher = launcher or ("mpiexec" if backend == "mpi" else "env")
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-", ignore_cleanup_errors=True)
        self._descendants: set[psutil.Process] = set()
        self._port = socket.socket()
        # Bound but not listening: no other job is given the port, yet rank 0 can still bind it.
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        self.port = self._port.getsockname()[1]
        if sys.platform != "linux":
            self._port.close()

        shared = _environment(backend) | dict(env or {})
        args = [str(arg) for arg in args]
        self._forks = not fresh and _can_fork(args, launcher, shared)
        python = _forked_python(ranks) if self._forks else [sys.executable]
        share_gpu = backend == "nccl" and ranks > 1
        self._command = _command(python, args, ranks, launcher, self.port, share_gpu)
        self.processes: list[subprocess.Popen[bytes]] = []
        for index in range(ranks if launcher in ("env", "srun") else 1):
            with self._log(index, "out").open("wb") as out, self._log(index, "err").open("wb") as e:
                process = subprocess.Popen(
                    self._command,
                    env=_rank_variables(launcher, index, ranks, self.port) | shared,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=e,
                    start_new_session=True,
                )
            self.processes.append(process)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, *exception: object) -> None:
        self._kill()
        self._port.close()
        self._folder.cleanup()

    def wait_for_output(self, text: str, count: int = 1, timeout: float = 120.0) -> None:
        """Block until `text` has appeared `count` times on the ranks' standard output."""
        deadline = time.monotonic() + timeout
        while True:
            over = time.monotonic() > deadline or not self._running(None)
            if "".join(self._read("out")).count(text) >= count:
                return
            if over:
                raise AssertionError(f"{text!r} did not appear {count} times\n{self.wait(0)}")
            time.sleep(0.05)

    def interrupt(self, *, only: Sequence[int] | None = None) -> None:
        """Press Ctrl-C: signal the process groups that a terminal would, or those in `only`."""
        self._note_descendants()
        for process in self.processes if only is None else [self.processes[k] for k in only]:
            os.killpg(process.pid, signal.SIGINT)

    def wait(self, timeout: float = 120.0, *, only: Sequence[int] | None = None) -> Result:
        """Wait for every process, or for those in `only`, then kill the rest."""
        deadline = time.monotonic() + timeout
        next_look = 0.0
        while self._running(only) and time.monotonic() < deadline:
            if time.monotonic() > next_look:  # listing every process is slow
                self._note_descendants()
                next_look = time.monotonic() + 0.5
            time.sleep(0.02)
        timed_out = self._running(only)
        self._kill()
        codes = [process.returncode for process in self.processes]
        return Result(self._command, codes, self._read("out"), self._read("err"), timed_out)

    def _running(self, only: Sequence[int] | None) -> bool:
        indices = range(len(self.processes)) if only is None else only
        return any(self.processes[index].poll() is None for index in indices)

    def _note_descendants(self) -> None:
        # Launchers put their ranks in sessions of their own, out of reach of a group signal.
        for process in self.processes:
            if process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    self._descendants.update(psutil.Process(process.pid).children(recursive=True))

    def _kill(self) -> None:
        self._note_descendants()
        for process in self.processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        for descendant in self._descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()

    def _log(self, index: int, stream: str) -> Path:
        return Path(self._folder.name, f"{index}.{stream}")

    def _read(self, stream: str) -> list[str]:
        indices = range(len(self.processes))
        texts = [self._log(index, stream).read_text(errors="replace") for index in indices]
        return [_LEAK_REPORT.sub("", text) for text in texts] if self._forks else texts


def run(
    args: Sequence[str | Path],
    ranks: int,
    *,
    backend: str = "auto",
    launcher: str | None = None,
    timeout: float = 180.0,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    fresh: bool = False,
) -> Result:
    """Run `python *args` on `ranks` processes: under mpiexec for "mpi", else started directly."""
    with Job(args, ranks, backend=backend, launcher=launcher, env=env, cwd=cwd, fresh=fresh) as job:
        return job.wait(timeout)


def python() -> list[str]:
    """The quickest command that acts as Python, for a launcher that a test starts itself."""
    return _forked_python(2) if _can_fork(["-c"], "env", _environment("auto")) else [sys.executable]


def _forked_python(ranks: int) -> list[str]:
    servers = ",".join(_fork_server(index) for index in range(min(ranks, 2)))
    return [sys.executable, "-I", "-S", str(_TESTS / "fork_client.py"), servers]


@functools.cache
def mpiexec() -> list[str] | None:
    """The mpiexec beside this Python, else on PATH, with the flags that it needs; or None."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    program = os.environ.get("POLARMESH_TEST_MPIEXEC") or shutil.which("mpiexec", path=search)
    if program is None:
        return None
    version = subprocess.run([program, "--version"], capture_output=True, text=True, timeout=60)
    if "HYDRA" in version.stdout:
        return [program]
    return [program, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def _environment(backend: str) -> dict[str, str]:
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in _LAUNCHER_VARIABLES and not name.startswith(_LAUNCHER_PREFIXES)
    }
    inherited = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
    env["PYTHONPATH"] = os.pathsep.join([str(_TESTS), *map(os.path.abspath, inherited)])
    env |= {_BACKEND_VARIABLE: backend, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    env |= {"PYTHONFAULTHANDLER": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    env.setdefault("OMPI_MCA_btl_tcp_if_include", LOOPBACK)
    return env


def _start_up_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_START_UP_PREFIXES)}


_SERVER_ENVIRONMENT = _environment("auto")


def _can_fork(args: list[str], launcher: str, env: Mapping[str, str]) -> bool:
    return (
        sys.platform == "linux"
        and not os.path.exists("/dev/nvidiactl")  # CUDA does not survive a fork
        and (args[0] in ("-c", "-m") or not args[0].startswith("-"))
        and (launcher != "mpiexec" or len(mpiexec() or ()) == 1)  # MPICH's, not Open MPI's
        and _start_up_variables(env) == _start_up_variables(_SERVER_ENVIRONMENT)
    )


@functools.cache
def _fork_server(index: int) -> str:
    """Start a server that lasts as long as this process, and return its socket's path."""
    folder = tempfile.mkdtemp(prefix="forks-")
    path = os.path.join(folder, str(index))
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(path)
        listener.listen()
        server = subprocess.Popen(
            [sys.executable, _TESTS / "fork_server.py", str(listener.fileno())],
            env=_SERVER_ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    atexit.register(server.communicate)
    return path


def _command(
    python: list[str], args: list[str], ranks: int, launcher: str, port: int, share_gpu: bool
) -> list[str]:
    torchrun = [*python, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    if share_gpu:
        # NCCL accepts several ranks on one GPU only if it believes them to be on different hosts.
        name_host = "NCCL_HOSTID=rank-${RANK:-${OMPI_COMM_WORLD_RANK:-${PMI_RANK:-$SLURM_PROCID}}}"
        python = ["sh", "-c", f'{name_host} exec "$0" "$@"', *python]
    if launcher in ("env", "srun", "alone"):
        return [*python, *args]
    if launcher == "torchrun":
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        return [*torchrun, *address, "--no-python", *python, *args]
    if launcher == "mpiexec":
        program = mpiexec()
        if program is None:
            import pytest

            pytest.skip("needs mpiexec")
        return [*program, "-n", str(ranks), *python, *args]
    raise ValueError(f"unknown launcher {launcher!r}")


def _rank_variables(launcher: str, rank: int, ranks: int, port: int) -> dict[str, str]:
    values: dict[str, object] = {}
    if launcher == "env":
        values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    if launcher == "srun":
        values = {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NTASKS": ranks}
        values |= {"SLURM_JOB_ID": port, "SLURM_STEP_ID": 0, "SLURM_NODEID": 0}
        values |= {"SLURM_STEP_TASKS_PER_NODE": ranks, "MASTER_PORT": port}
    return {name: str(value) for name, value in values.items()}
