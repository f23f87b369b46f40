"""Small real libraries, built with the system compiler, and fresh processes to load them in."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import polarmesh
from polarmesh.native.libraries import CUSOLVERMP, NCCL

_LOAD = """
import ctypes, json, sys
request = json.loads(sys.argv[1])
import elftools.elf.elffile
from polarmesh.native import libraries, loader
if request["pathfinder"]:
    import cuda.pathfinder
exec(request["before"])
sys.path[:] = request["sys_path"] + [p for p in sys.path if not p.endswith("-packages")]
spec = getattr(libraries, request["library"])
try:
    library = loader.load(spec, cuda_major=request["cuda_major"])
    result = {key: value for key, value in vars(library).items() if key != "cdll"}
    result |= {"failure": None, "after": eval(request["after"])}
except loader.LibraryError as error:
    result = vars(error) | {"message": str(error)}
result["mapped"] = sorted({line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")})
print(json.dumps(result))
"""

# Without these the machine's own CUDA would be found, and the tests would differ between machines.
_STEERING = ("POLARMESH_", "CUDA_", "CONDA_", "NCCL_HOME", "LD_")


class Builder:
    """Compiles stand-ins for NVIDIA's libraries."""

    def library(self, path, functions=(), *, source="", soname=None, links=(), flags=()):
        path.parent.mkdir(parents=True, exist_ok=True)
        source += "".join(f"\nint {name}(void) {{ return 0; }}" for name in functions)
        command = ["cc", "-shared", "-fPIC", "-w", "-o", path, "-x", "c", "-", "-x", "none"]
        command += [f"-Wl,-soname,{soname or path.name}", "-Wl,--no-as-needed", *links, *flags]
        subprocess.run(command, input=source, text=True, check=True, timeout=120)
        return path

    def nccl(self, path, version=(2, 27, 3), cuda=13, *, without=(), banner=True, **options):
        major, minor, patch = version
        code = major * (10000 if version >= (2, 9) else 1000) + minor * 100 + patch
        source = f"int ncclGetVersion(int *code) {{ *code = {code}; return 0; }}\n"
        if banner:
            source += (
                f'const char banner[] = "NCCL version {major}.{minor}.{patch}+cuda{cuda}.0";\n'
            )
        source += options.pop("source", "")
        functions = set(NCCL.symbols) - {"ncclGetVersion", *without}
        return self.library(path, functions, source=source, soname=NCCL.soname, **options)

    def cusolvermp(self, path, **options):
        return self.library(path, CUSOLVERMP.symbols, soname=CUSOLVERMP.soname, **options)

    def driver(self, folder, cuda_version=13000, status=0):
        source = f"int cuDriverGetVersion(int *v) {{ *v = {cuda_version}; return {status}; }}"
        return self.library(folder / "libcuda.so.1", source=source)


@pytest.fixture
def build():
    if sys.platform != "linux" or shutil.which("cc") is None:
        pytest.skip("needs Linux and a C compiler")
    return Builder()


@pytest.fixture
def load():
    """Load a library in a new process, which sees only the wheels in `sys_path`."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    pytest.importorskip("elftools")

    def run(library, *sys_path, cuda_major=13, env=(), before="", after="None", pathfinder=False):
        request = {"library": library, "sys_path": list(map(str, sys_path)), "after": after}
        request |= {"cuda_major": cuda_major, "before": before, "pathfinder": pathfinder}
        environment = {k: v for k, v in os.environ.items() if not k.startswith(_STEERING)}
        inherited = [str(Path(polarmesh.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, inherited))
        environment |= {name: str(value) for name, value in dict(env).items()}
        done = subprocess.run(
            [sys.executable, "-c", _LOAD, json.dumps(request)],
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run
