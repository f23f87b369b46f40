"""The search order and every kind of failure, on small libraries built for the purpose."""

import ctypes.util
import pickle
import shlex
import sys

import pytest

import polarmesh
from polarmesh.native import fixes, loader, wheels
from polarmesh.native.libraries import CUSOLVERMP, NCCL

NCCL_IN_WHEEL = "nvidia/nccl/lib/libnccl.so.2"
CUSOLVERMP_IN_WHEEL = "nvidia/cu13/lib/libcusolverMp.so.0"


def preloading(path, mode="ctypes.RTLD_LOCAL"):
    return f"ctypes.CDLL({str(path)!r}, {mode})"


def test_variable_beats_loaded_copy_which_beats_wheel_which_beats_system(build, load, tmp_path):
    named = build.nccl(tmp_path / "named/libnccl.so.2", (2, 20, 1))
    loaded = build.nccl(tmp_path / "loaded/libnccl.so.2", (2, 21, 2))
    wheel = build.nccl(tmp_path / "site" / NCCL_IN_WHEEL, (2, 22, 3))
    system = build.nccl(tmp_path / "system/libnccl.so.2", (2, 23, 4))
    env = {"LD_LIBRARY_PATH": system.parent}
    site, before = tmp_path / "site", preloading(loaded)

    results = [
        load("NCCL", site, env=env | {NCCL.variable: named}, before=before),
        load("NCCL", site, env=env, before=before),
        load("NCCL", site, env=env),
        load("NCCL", env=env),
    ]

    assert [(r["path"], r["version"], r["found_via"]) for r in results] == [
        (str(named), [2, 20, 1], NCCL.variable),
        (str(loaded), [2, 21, 2], "already loaded"),
        (str(wheel), [2, 22, 3], "wheel"),
        (str(system), [2, 23, 4], "system"),
    ]
    assert str(wheel) not in results[1]["mapped"]


@pytest.mark.parametrize("sound", [True, False])
def test_pathfinder_finds_condas_copy(build, load, tmp_path, sound):
    pytest.importorskip("cuda.pathfinder", minversion="1.5.1")
    # Unlike NCCL, cuSolverMp is in no site-packages here, where cuda-pathfinder would look first.
    build.nccl(tmp_path / "site" / NCCL_IN_WHEEL)
    lib = tmp_path / "conda/lib"
    for name in ("cublas.so.13", "cublasLt.so.13", "cudart.so.13", "cusolver.so.12"):
        build.library(lib / f"lib{name}")
    for name in ("cusparse.so.12", "nvJitLink.so.13", "nvrtc.so.13"):
        build.library(lib / f"lib{name}")
    real = build.cusolvermp(lib / "libcusolverMp.so.0.8.1.0")
    (lib / CUSOLVERMP.soname).symlink_to(real.name)
    if not sound:
        real.write_text("not a library")

    env = {"CONDA_PREFIX": lib.parent}
    result = load("CUSOLVERMP", tmp_path / "site", env=env, pathfinder=True)

    if sound:
        assert result["failure"] is None, result["message"]
        assert (result["found_via"], result["version"]) == ("cuda-pathfinder (conda)", [0, 8, 1])
    else:
        assert result["failure"] == "unloadable"
        assert str(lib) in result["reason"]


def test_empty_variable_counts_as_unset(build, load, tmp_path):
    build.nccl(tmp_path / NCCL_IN_WHEEL)
    assert load("NCCL", tmp_path, env={NCCL.variable: ""})["found_via"] == "wheel"


@pytest.mark.parametrize(("name", "why"), [("gone.so", "no such file"), ("nvidia", "not a file")])
def test_bad_variable_never_falls_back(build, load, tmp_path, name, why):
    wheel = build.nccl(tmp_path / NCCL_IN_WHEEL)

    result = load("NCCL", tmp_path, env={NCCL.variable: tmp_path / name})

    assert result["failure"] == "unloadable"
    assert why in result["reason"]
    assert result["fix"].startswith(f"unset {NCCL.variable}")
    assert str(wheel) not in result["mapped"]


def test_named_copy_calls_its_own_functions_beside_a_global_one(build, load, tmp_path):
    source = "int inner(void) { int code; ncclGetVersion(&code); return code; }"
    torchs = build.nccl(tmp_path / "torch/libnccl.so.2", (2, 28, 9))
    named = build.nccl(tmp_path / "named/libnccl.so.2", (2, 30, 1), source=source)

    before = preloading(torchs, "ctypes.RTLD_GLOBAL")
    result = load("NCCL", env={NCCL.variable: named}, before=before, after="library.cdll.inner()")

    assert result["after"] == 23001


def test_not_installed_lists_every_place_and_the_package(load, tmp_path):
    if ctypes.util.find_library("cusolverMp"):
        pytest.skip("the system has a cuSolverMp")
    (tmp_path / "nvidia").mkdir()

    result = load("CUSOLVERMP", tmp_path, cuda_major=12, pathfinder=True)

    assert result["failure"] == "not_installed"
    places = [place.split(":")[0].split(" (")[0] for place in result["tried"]]
    assert places == [CUSOLVERMP.variable, "already loaded", "wheel", "cuda-pathfinder", "system"]
    assert str(tmp_path / "nvidia") in result["message"]
    assert shlex.split(result["fix"])[-1] == "nvidia-cusolvermp-cu12==0.8.*"


DAMAGE = {
    "empty": (lambda data: b"", "not a shared library"),
    "text": (lambda data: b"<html>404</html>" * 20, "not a shared library"),
    "truncated": (lambda data: data[:5000], "cut short"),  # opening this one is a SIGBUS
    "foreign": (lambda data: data[:18] + b"\x16\x00" + data[20:], "another processor"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_file_is_unloadable(build, load, tmp_path, kind):
    damage, why = DAMAGE[kind]
    path = build.nccl(tmp_path / NCCL_IN_WHEEL)
    path.write_bytes(damage(path.read_bytes()))

    result = load("NCCL", tmp_path)

    assert result["failure"] == "unloadable"
    assert why in result["reason"]


def test_some_other_library_is_not_called_too_old(build, load, tmp_path):
    other = build.library(tmp_path / "libother.so", ["other"])
    result = load("NCCL", env={NCCL.variable: other})
    assert result["failure"] == "unloadable"
    assert "not NCCL" in result["reason"]


@pytest.mark.parametrize("where", ["wheel", "system"])
def test_missing_dependency_is_named(build, load, tmp_path, where):
    gone = build.library(tmp_path / "libgone.so.1")
    path = build.nccl(tmp_path / NCCL_IN_WHEEL, links=[gone])
    gone.unlink()

    if where == "wheel":
        result = load("NCCL", tmp_path)
    else:
        result = load("NCCL", env={"LD_LIBRARY_PATH": path.parent})

    assert result["failure"] == "unloadable"
    assert "needs libgone.so.1" in result["reason"]


@pytest.mark.parametrize("version", [(2, 17, 1), (2, 8, 4)])
@pytest.mark.parametrize("banner", [True, False])
def test_too_old(build, load, tmp_path, version, banner):
    build.nccl(tmp_path / NCCL_IN_WHEEL, version, banner=banner)
    result = load("NCCL", tmp_path)
    assert result["failure"] == "too_old"
    assert "it is {}.{}.{}, and polarmesh needs 2.18".format(*version) in result["reason"]


@pytest.mark.parametrize("loaded", [True, False])
def test_missing_symbol_is_named(build, load, tmp_path, loaded):
    path = build.nccl(tmp_path / NCCL_IN_WHEEL, without=["ncclCommSplit"])
    result = load("NCCL", tmp_path, before=preloading(path) if loaded else "")
    assert result["failure"] == "too_old"
    assert "lacks ncclCommSplit" in result["reason"]


def test_unsuitable_wheels_are_passed_over_unopened(build, load, tmp_path):
    old = build.nccl(tmp_path / "old" / NCCL_IN_WHEEL, (2, 17, 1))
    other = build.nccl(tmp_path / "cu12" / NCCL_IN_WHEEL, cuda=12)
    good = build.nccl(tmp_path / "good" / NCCL_IN_WHEEL)

    result = load("NCCL", *(tmp_path / name for name in ("old", "cu12", "good")))

    assert result["path"] == str(good)
    assert not {str(old), str(other)} & set(result["mapped"])


def test_no_second_copy_is_opened_beside_an_unsuitable_loaded_one(build, load, tmp_path):
    old = build.nccl(tmp_path / "old nccl/libnccl.so.2", (2, 17, 1))
    wheel = build.nccl(tmp_path / NCCL_IN_WHEEL)

    result = load("NCCL", tmp_path, before=preloading(old))

    assert result["failure"] == "too_old"
    assert f"take '{old.parent}' out of LD_LIBRARY_PATH" in result["fix"]
    assert str(wheel) not in result["mapped"]


@pytest.mark.parametrize(
    ("built_for", "torch_major", "driver", "failure"),
    [(12, 13, 13000, None), (13, 12, 13000, None), (13, 12, 12080, "wrong_cuda_major")],
)
def test_torchs_own_nccl_of_another_major_is_used_if_the_driver_runs_it(
    build, load, tmp_path, built_for, torch_major, driver, failure
):
    path = build.nccl(tmp_path / NCCL_IN_WHEEL, cuda=built_for)
    env = {"LD_LIBRARY_PATH": build.driver(tmp_path, driver).parent}
    result = load("NCCL", tmp_path, cuda_major=torch_major, env=env, before=preloading(path))
    assert result["failure"] == failure


def test_cuda_major_and_fix_follow_the_installed_torch(build, load, tmp_path):
    build.nccl(tmp_path / NCCL_IN_WHEEL, cuda=13)
    (tmp_path / "torch-2.11.0.dist-info").mkdir()
    (tmp_path / "torch-2.11.0.dist-info/METADATA").write_text(
        "Name: torch\nVersion: 2.11.0\n"
        'Requires-Dist: nvidia-nccl-cu12==2.28.9; platform_system == "Linux"\n'
    )

    result = load("NCCL", tmp_path, cuda_major=None)

    assert result["failure"] == "wrong_cuda_major"
    assert result["fix"] == fixes.install("nvidia-nccl-cu12==2.28.9")


def test_fix_forces_pip_when_the_file_is_gone_but_its_record_is_not(load, tmp_path):
    (tmp_path / "nvidia_nccl_cu13-2.29.7.dist-info").mkdir()
    result = load("NCCL", tmp_path)
    if result["failure"] is None:
        pytest.skip("the system has an NCCL")
    assert result["fix"] == fixes.reinstall("nvidia-nccl-cu13>=2.18")


def test_cuda_major_is_that_of_the_imported_torch():
    import torch

    expected = int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None
    assert wheels.torch_cuda_major() == expected


def test_dependency_in_another_folder_that_needs_a_newer_nccl(build, load, tmp_path):
    nccl = build.nccl(tmp_path / "a" / NCCL_IN_WHEEL, (2, 28, 9))
    cublasmp = build.library(
        tmp_path / "b/nvidia/cublasmp/cu13/lib/libcublasmp.so.0",
        source="int ncclPutSignal(void); int use(void) { return ncclPutSignal(); }",
        links=[nccl],
    )
    build.cusolvermp(tmp_path / "c" / CUSOLVERMP_IN_WHEEL, links=[cublasmp])

    result = load("CUSOLVERMP", *(tmp_path / name for name in "abc"), before=preloading(nccl))

    assert result["failure"] == "needs_newer_nccl"
    for fact in ("libcublasmp.so.0 calls ncclPutSignal", "2.28.9", "2.29.2"):
        assert fact in result["reason"]
    assert "nvidia-cusolvermp-cu13==0.8.*" in result["fix"]


def test_system_copy_that_needs_a_newer_nccl(build, load, tmp_path):
    nccl = build.nccl(tmp_path / NCCL_IN_WHEEL, (2, 28, 9))
    source = "int ncclSignal(void); int use(void) { return ncclSignal(); }"
    path = build.cusolvermp(tmp_path / "lib" / CUSOLVERMP.soname, source=source, links=[nccl])

    env = {"LD_LIBRARY_PATH": path.parent}
    result = load("CUSOLVERMP", tmp_path, env=env, before=preloading(nccl))

    assert result["failure"] == "needs_newer_nccl"


def test_cusolvermp_is_refused_when_it_would_use_another_nccl_than_ours(build, load, tmp_path):
    torchs = build.nccl(tmp_path / NCCL_IN_WHEEL)
    named = build.nccl(tmp_path / "it's mine/libnccl.so.2")
    build.cusolvermp(tmp_path / CUSOLVERMP_IN_WHEEL, links=[torchs])
    env = {NCCL.variable: named}

    refused = load("CUSOLVERMP", tmp_path, env=env, before=preloading(torchs))
    shared = load("CUSOLVERMP", tmp_path, env=env)

    assert refused["failure"] == "unloadable"
    assert shlex.split(refused["fix"].partition("export ")[2]) == [f"LD_PRELOAD={named}"]
    assert shared["failure"] is None
    assert str(torchs) not in shared["mapped"]


def test_stub_driver_is_not_taken_for_a_driver(build, load, tmp_path):
    build.nccl(tmp_path / NCCL_IN_WHEEL)
    stub = build.driver(tmp_path / "stubs", status=34)
    build.cusolvermp(tmp_path / CUSOLVERMP_IN_WHEEL, links=[stub])

    result = load("CUSOLVERMP", tmp_path, env={"LD_LIBRARY_PATH": stub.parent})

    assert result["failure"] == "unloadable"
    assert "stub" in result["reason"]


def test_loads_without_pyelftools(build, load, tmp_path):
    build.nccl(tmp_path / NCCL_IN_WHEEL)
    result = load("NCCL", tmp_path, before="sys.modules['elftools.elf.elffile'] = None")
    assert result["version"] == [2, 27, 3]


def test_other_platforms_get_the_usual_error(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        with pytest.raises(polarmesh.BackendUnavailableError, match="Linux only") as caught:
            loader.load(NCCL)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.failure, str(copy)) == ("unsupported_platform", str(caught.value))


def test_commands_survive_the_shell(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my envs/it's $HOME/python")
    words = shlex.split(fixes.install("nvidia-nccl-cu13>=2.18"))
    assert sys.executable in words
    assert words[-1] == "nvidia-nccl-cu13>=2.18"


def test_commands_use_uv_where_there_is_no_pip(monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(fixes.shutil, "which", lambda name: f"/bin/{name}")
    expected = ["uv", "pip", "uninstall", "--python", sys.executable, "a"]
    assert shlex.split(fixes.uninstall("a")) == expected
