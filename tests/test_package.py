"""The built wheel, unpacked and used outside the checkout."""

import configparser
import email
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import polarmesh

CHECKOUT = Path(__file__).resolve().parents[1]
INFO = f"polarmesh-{polarmesh.__version__}.dist-info"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, as an index's would be, so both are shown to be whole."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("dist")
    build = [sys.executable, "-m", "hatchling", "build", "--directory", folder, "--target"]
    subprocess.run([*build, "sdist"], cwd=CHECKOUT, check=True, timeout=300)
    (archive,) = folder.glob("*.tar.gz")
    subprocess.run(["tar", "xf", archive], cwd=folder, check=True, timeout=300)
    source = folder / archive.name.removesuffix(".tar.gz")
    subprocess.run([*build, "wheel"], cwd=source, check=True, timeout=300)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def unpacked(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture
def python(unpacked, tmp_path):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(unpacked), "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_wheel_is_pure_python_with_its_types_and_licence(wheel, unpacked):
    assert wheel.name == f"polarmesh-{polarmesh.__version__}-py3-none-any.whl"
    assert {path.name for path in unpacked.iterdir()} == {"polarmesh", INFO}
    assert (unpacked / "polarmesh/py.typed").is_file()
    assert (unpacked / INFO / "licenses/LICENSE").read_text() == (CHECKOUT / "LICENSE").read_text()
    with zipfile.ZipFile(wheel) as archive:
        assert not [name for name in archive.namelist() if archive.read(name)[:4] == b"\x7fELF"]


def test_wheel_has_every_module(unpacked):
    def modules(root):
        return {path.relative_to(root) for path in (root / "polarmesh").rglob("*.py")}

    assert modules(unpacked) == modules(CHECKOUT / "src")


def test_cuda_packages_and_mpi_are_never_required(unpacked):
    metadata = email.message_from_string((unpacked / INFO / "METADATA").read_text())
    requirements = [Requirement(line) for line in metadata.get_all("Requires-Dist")]

    def required(platform, extra=""):
        environment = {"sys_platform": platform, "extra": extra}
        return {r.name for r in requirements if not r.marker or r.marker.evaluate(environment)}

    pure_python = {"cuda-pathfinder", "nvidia-ml-py"}
    prefixes = ("nvidia", "cuda", "mpi", "triton")
    assert {name for name in required("linux") if name.startswith(prefixes)} == pure_python
    assert required("linux", "mpi") - required("linux") == {"mpi4py"}
    for extra in ("nccl-cu12", "nccl-cu13", "cusolvermp-cu12", "cusolvermp-cu13"):
        assert required("linux", extra) - required("linux") == {f"nvidia-{extra}"}
        assert required("darwin", extra) == required("darwin")


@pytest.mark.parametrize("module", ["polarmesh", "polarmesh.cli", "polarmesh.native.loader"])
def test_import_loads_no_torch_triton_mpi_or_native_library(python, unpacked, module):
    script = f"""
import json, os, sys, {module}
maps = open("/proc/self/maps").read() if os.path.exists("/proc/self/maps") else ""
print(json.dumps([polarmesh.__file__, list(sys.modules), maps]))
"""
    file, modules, maps = json.loads(python("-c", script))

    assert Path(file).is_relative_to(unpacked)
    assert not {"torch", "numpy", "triton", "mpi4py", "pynvml", "cuda.pathfinder"} & set(modules)
    for library in ("libtorch", "libnccl", "libcuda", "libcusolver", "libnvidia", "libmpi."):
        assert library not in maps


def test_every_export_resolves_and_an_optimizer_steps(python):
    script = """
import torch, polarmesh as pm
for name in pm.__all__:
    getattr(pm, name)
weight = torch.nn.Parameter(torch.zeros(8, 16))
weight.grad = torch.eye(8, 16)
pm.Muon([weight], lr=0.1).step()
print(weight.detach().diagonal().max().item())
"""
    assert float(python("-c", script)) < 0


def test_console_script_runs_doctor(python, unpacked):
    entry_points = configparser.ConfigParser()
    entry_points.read(unpacked / INFO / "entry_points.txt")
    module, function = entry_points["console_scripts"]["polarmesh"].split(":")

    output = python("-c", f"from {module} import {function}; {function}()", "doctor", "--json")

    assert json.loads(output)["checks"]["gloo"]["status"] == "ok"


PAGES = sorted([CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")])
EXAMPLES = {
    page.name: examples
    for page in PAGES
    if (examples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_in_the_docs_run(python, page):
    script = f"for example in {EXAMPLES[page]!r}:\n    exec(example, {{}})\nprint('finished')"
    assert python("-c", script).endswith("finished\n")
