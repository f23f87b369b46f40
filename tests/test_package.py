"""The built wheel, installed and used outside the checkout."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import multirank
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


def needed_by(distribution, extras=frozenset(), seen=None):
    """The names of all that pip would install beside a distribution."""
    seen = set() if seen is None else seen
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or any(
            needed.marker.evaluate({"extra": extra}) for extra in ("", *extras)
        )
        if applies and (key := (needed.name, frozenset(needed.extras))) not in seen:
            seen.add(key)
            needed_by(metadata.distribution(needed.name), needed.extras, seen)
    return {name for name, _ in seen}


@pytest.fixture(scope="module")
def bare_venv(wheel, unpacked, tmp_path_factory):
    """The wheel and its required dependencies. Those are linked, since torch is slow to copy."""
    root = tmp_path_factory.mktemp("venv")
    venv.create(root, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", root / "bin/python", "--quiet", "install"]
    subprocess.run([*pip, "--no-index", "--no-deps", wheel], check=True, timeout=300)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": root}))
    for name in needed_by(metadata.Distribution.at(unpacked / INFO)):
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return root


@pytest.fixture
def installed(bare_venv, tmp_path):
    """Runs one of that venv's programs, which must end with `status`."""

    def run(program, *arguments, status=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            [bare_venv / "bin" / program, *arguments],
            cwd=tmp_path,
            env=environment | {"OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


def test_wheel_is_under_1_mb(wheel):
    assert wheel.stat().st_size < 1_000_000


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
    requirements = [Requirement(r) for r in metadata.Distribution.at(unpacked / INFO).requires]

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
def test_import_loads_no_torch_triton_mpi_or_native_library(unpacked, tmp_path, module):
    script = f"""
import json, os, sys, {module}
maps = open("/proc/self/maps").read() if os.path.exists("/proc/self/maps") else ""
print(json.dumps([polarmesh.__file__, list(sys.modules), maps]))
"""
    # In this environment, where all that must not be loaded is installed.
    options = {"env": {"PYTHONPATH": str(unpacked)}, "cwd": tmp_path, "fresh": True}
    job = multirank.run(["-c", script], 1, launcher="alone", **options).check()
    file, modules, maps = json.loads(job.stdout)

    assert Path(file).is_relative_to(unpacked)
    assert not {"torch", "numpy", "triton", "mpi4py", "pynvml", "cuda.pathfinder"} & set(modules)
    for library in ("libtorch", "libnccl", "libcuda", "libcusolver", "libnvidia", "libmpi."):
        assert library not in maps


def test_every_export_resolves_and_an_optimizer_steps(installed):
    script = """
import torch, polarmesh as pm
for name in pm.__all__:
    getattr(pm, name)
weight = torch.nn.Parameter(torch.zeros(8, 16))
weight.grad = torch.eye(8, 16)
pm.Muon([weight], lr=0.1).step()
print(weight.detach().diagonal().max().item())
"""
    assert float(installed("python", "-c", script).stdout) < 0


def test_doctor_needs_no_extra_and_says_how_to_get_mpi(installed):
    checks = json.loads(installed("polarmesh", "doctor", "--json").stdout)["checks"]

    assert checks["gloo"]["status"] == "ok"
    assert checks["mpi"]["status"] == "unavailable"
    assert re.search(r"pip install .*mpi4py", checks["mpi"]["fix"])


def test_train_needs_no_extra_and_report_says_how_to_get_its_own(installed):
    run = installed("polarmesh", "train", "--steps", "5", "--out", "run", "--json")
    summary = json.loads(run.stdout)
    assert summary["validation_loss"] < summary["first_validation_loss"]

    refusal = installed("polarmesh", "report", "run", "--html", "page.html", status=1)
    assert re.search(r"needs plotly and Jinja2.*pip install", refusal.stderr)


PAGES = sorted([CHECKOUT / "README.md", *(CHECKOUT / "docs").glob("*.md")])
EXAMPLES = {
    page.name: examples
    for page in PAGES
    if (examples := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_in_the_docs_run(unpacked, tmp_path, page):
    script = f"""
import sys
sys.path.insert(0, {str(unpacked)!r})
for example in {EXAMPLES[page]!r}:
    exec(example, {{}})
print(sys.modules["polarmesh"].__file__)
"""
    job = multirank.run(["-c", script], 1, launcher="alone", cwd=tmp_path, timeout=400).check()
    assert Path(job.stdout.splitlines()[-1]).is_relative_to(unpacked)
