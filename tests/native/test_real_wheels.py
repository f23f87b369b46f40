"""The loader against NVIDIA's real wheels, which `make wheels` fetches into build/wheels."""

import ctypes.util
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from cusolvermp_turns import sole_use_of_gpu

from polarmesh.native import elf, loader
from polarmesh.native.libraries import CUSOLVERMP, NCCL, NCCL_RELEASE_WITH

WHEELS = (Path(__file__).parents[2] / "build/wheels").resolve()
NCCL_IN_WHEEL = "nvidia/nccl/lib/libnccl.so.2"


def wheel_set(name):
    if sys.platform != "linux" or not (WHEELS / name / "nvidia").is_dir():
        pytest.skip("needs Linux and `make wheels`")
    return WHEELS / name


@pytest.fixture
def installed_nccl():
    """The folder and the version of the environment's NCCL for CUDA 13."""
    try:
        wheel = metadata.distribution("nvidia-nccl-cu13")
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-nccl-cu13")
    return Path(wheel.locate_file("")).resolve(), [int(n) for n in wheel.version.split(".")[:3]]


def stand_in_for_cuda(build, root, users):
    """Empty libraries with the symbols that `users` take from the driver and the CUDA toolkit.

    The toolkit's go into a wheel's layout under `root`. Returns the driver's folder.
    """
    from elftools.elf.elffile import ELFFile

    symbols = {}
    for user in users:
        for soname in elf.read(user).needed:
            if soname.startswith(("libcu", "libnv")) and "mp" not in soname:
                symbols.setdefault(soname, set())
        with user.open("rb") as stream:
            file = ELFFile(stream)
            needs = file.get_section_by_name(".gnu.version_r")
            versions = file.get_section_by_name(".gnu.version")
            for index, symbol in enumerate(file.get_section_by_name(".dynsym").iter_symbols()):
                if symbol["st_shndx"] != "SHN_UNDEF":
                    continue
                need = needs.get_version(versions.get_symbol(index)["ndx"])
                if need and need[0].name in symbols:
                    symbols[need[0].name].add(symbol.name)
                elif not need and symbol.name.startswith("cu"):
                    symbols["libcuda.so.1"].add(symbol.name)
    driver = root / "driver/libcuda.so.1"
    build.library(driver, symbols.pop(driver.name) | {"cuDriverGetVersion"})
    for soname, functions in symbols.items():
        path = root / "nvidia" / soname.split(".")[0].removeprefix("lib") / "lib" / soname
        build.library(path, functions, flags=["-Wl,--default-symver"])
    return driver.parent


def test_nccl_for_cuda_13(load, installed_nccl):
    root, version = installed_nccl
    result = load("NCCL", root)
    assert result["path"] == str(root / NCCL_IN_WHEEL)
    assert (result["version"], result["cuda_major"]) == (version, 13)


@pytest.mark.parametrize("cuda_major", [12, 13])
def test_nccl_of_torchs_major_is_chosen_though_both_have_one_path(load, installed_nccl, cuda_major):
    roots = {12: wheel_set("cu12"), 13: installed_nccl[0]}
    other = roots[25 - cuda_major]

    result = load("NCCL", other, roots[cuda_major], cuda_major=cuda_major)

    assert result["path"] == str(roots[cuda_major] / NCCL_IN_WHEEL)
    assert str(other / NCCL_IN_WHEEL) not in result["mapped"]


def test_nccl_of_the_wrong_major(load):
    result = load("NCCL", wheel_set("cu12"), cuda_major=13)
    assert result["failure"] == "wrong_cuda_major"
    assert "built for CUDA 12" in result["reason"]
    assert "nvidia-nccl-cu13" in result["fix"]


def test_named_nccl_works_beside_a_global_one(load, installed_nccl):
    before = f"ctypes.CDLL({str(installed_nccl[0] / NCCL_IN_WHEEL)!r}, ctypes.RTLD_GLOBAL)"
    env = {NCCL.variable: wheel_set("cu12") / NCCL_IN_WHEEL}
    after = "[library.cdll.ncclGroupStart(), library.cdll.ncclGroupEnd()]"

    result = load("NCCL", cuda_major=12, env=env, before=before, after=after)

    assert (result["version"], result["after"]) == ([2, 28, 9], [0, 0])


def test_table_of_nccl_releases_agrees_with_the_real_ones(installed_nccl):
    pytest.importorskip("elftools")
    root, version = installed_nccl
    for folder, release in ((wheel_set("cu12"), (2, 28, 9)), (root, tuple(version))):
        exported = elf.read(folder / NCCL_IN_WHEEL).exported
        expected = {name for name, since in NCCL_RELEASE_WITH.items() if since <= release}
        assert exported & NCCL_RELEASE_WITH.keys() == expected


def test_cusolvermp_that_needs_a_newer_nccl(load):
    result = load("CUSOLVERMP", wheel_set("cu12"), cuda_major=12)
    assert result["failure"] == "needs_newer_nccl"
    for fact in ("ncclCommQueryProperties", "2.28.9", "2.29.2"):
        assert fact in result["reason"]
    assert "nvidia-cusolvermp-cu12==0.8.*" in result["fix"]


def test_cusolvermp_of_the_wrong_major(load):
    result = load("CUSOLVERMP", wheel_set("cu13"), cuda_major=12)
    assert result["failure"] == "wrong_cuda_major"


def test_cusolvermp_without_a_driver(load, installed_nccl):
    result = load("CUSOLVERMP", wheel_set("both"), installed_nccl[0])
    # Where there is a driver, the installed toolkit is beside NCCL.
    assert result["failure"] == (None if ctypes.util.find_library("cuda") else "no_driver")


@pytest.mark.parametrize(
    ("name", "nccl_set", "cuda_major", "version"),
    [
        ("both", "cu12", 12, [0, 8, 0]),
        ("both", None, 13, [0, 8, 0]),
        ("cu13", "nccl13", 13, [0, 9, 1]),
    ],
)
def test_cusolvermp_opens_with_its_dependencies_in_other_folders(
    build, load, installed_nccl, tmp_path, name, nccl_set, cuda_major, version
):
    root = wheel_set(name)
    path = root / f"nvidia/cu{cuda_major}/lib" / CUSOLVERMP.soname
    driver = stand_in_for_cuda(build, tmp_path, [path, *root.glob("nvidia/cublasmp/*/lib/*")])
    nccl = wheel_set(nccl_set) if nccl_set else installed_nccl[0]

    env = {"LD_LIBRARY_PATH": driver}
    result = load("CUSOLVERMP", root, tmp_path, nccl, cuda_major=cuda_major, env=env)

    assert result["failure"] is None, result["message"]
    assert (result["path"], result["version"]) == (str(path), version)
    assert result["cuda_major"] == cuda_major
    assert [file for file in result["mapped"] if "libnccl" in file] == [str(nccl / NCCL_IN_WHEEL)]


@pytest.mark.gpu
def test_nccl_is_the_one_that_torch_loaded():
    import torch

    library = loader.load(NCCL)
    assert library.found_via == "already loaded"
    assert library.version == torch.cuda.nccl.version()[:3]


@pytest.mark.gpu
def test_cusolvermp_loads_beside_torch_and_reports_the_version_in_its_files():
    script = """
import ctypes, sys, torch
sys.path.insert(0, sys.argv[1])
from polarmesh.native import libraries, loader
library = loader.load(libraries.CUSOLVERMP)
create, stream = library.cdll.cusolverMpCreate, torch.cuda.Stream()
handle, code = ctypes.c_void_p(), ctypes.c_int()
assert not create(ctypes.byref(handle), 0, ctypes.c_void_p(stream.cuda_stream))
assert not library.cdll.cusolverMpGetVersion(handle, ctypes.byref(code))
assert not library.cdll.cusolverMpDestroy(handle)
print(library.version, code.value)
"""
    command = [sys.executable, "-c", script, wheel_set("both")]
    with sole_use_of_gpu():
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.stdout.strip() == "(0, 8, 0) 800", done.stderr
