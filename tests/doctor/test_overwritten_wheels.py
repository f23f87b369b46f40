import base64
import hashlib
import site
import sys
from importlib import metadata
from pathlib import Path

import pytest

from polarmesh.doctor.findings import CheckContext
from polarmesh.doctor.overwrites import check_wheels
from polarmesh.launch import Launch
from polarmesh.native import fixes, wheels

LIBRARY = "nvidia/nccl/lib/libnccl.so.2"
REAL_CU12 = Path(__file__).resolve().parents[2] / "build/wheels/cu12"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """An environment's site-packages, for a torch that is built for CUDA 13."""
    monkeypatch.setattr(wheels, "roots", lambda: [tmp_path])
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(tmp_path)])
    monkeypatch.setattr(wheels, "torch_cuda_major", lambda: 13)
    monkeypatch.setattr(wheels, "torch_pin", lambda package: None)
    return tmp_path


def unpack(root, name, content, path=LIBRARY):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_bytes(content)
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    (root / f"{name}.dist-info").mkdir()
    (root / f"{name}.dist-info/RECORD").write_text(f"{path},sha256={digest},{len(content)}\n")


def check():
    return check_wheels(CheckContext(Launch(), "auto", 60.0))


@pytest.mark.parametrize("content", [b"twelve", b"12 again"])  # the second has cu13's size
def test_later_wheel_overwrote_the_earlier(root, content):
    unpack(root, "nvidia_nccl_cu13-2.29.7", b"thirteen")
    unpack(root, "nvidia_nccl_cu12-2.28.9", content)

    found = check()

    assert found.status == "warning"
    assert "nvidia-nccl-cu12 2.28.9 has overwritten nvidia-nccl-cu13 2.29.7" in found.detail
    commands = fixes.uninstall("nvidia-nccl-cu12"), fixes.reinstall("nvidia-nccl-cu13==2.29.7")
    assert found.fix == " && ".join(commands)


def test_the_wheel_to_keep_is_torchs(root, monkeypatch):
    monkeypatch.setattr(wheels, "torch_cuda_major", lambda: 12)
    monkeypatch.setattr(wheels, "torch_pin", lambda package: "==2.27.5")
    unpack(root, "nvidia_nccl_cu12-2.28.9", b"twelve")
    unpack(root, "nvidia_nccl_cu13-2.29.7", b"thirteen")
    assert check().fix.endswith(fixes.reinstall("nvidia-nccl-cu12==2.27.5"))


def test_uninstalling_one_took_the_others_file(root):
    unpack(root, "nvidia_nccl_cu13-2.29.7", b"thirteen")
    (root / LIBRARY).unlink()
    found = check()
    assert (found.status, found.fix) == ("broken", fixes.reinstall("nvidia-nccl-cu13==2.29.7"))


def test_both_majors_at_their_own_paths_are_fine(root):
    unpack(root, "nvidia_cusolvermp_cu12-0.8.0", b"12", "nvidia/cu12/lib/libcusolverMp.so.0")
    unpack(root, "nvidia_cusolvermp_cu13-0.8.0", b"13", "nvidia/cu13/lib/libcusolverMp.so.0")
    assert check().status == "ok"


def test_real_wheels_in_one_target_folder(install):
    if sys.platform != "linux" or not (REAL_CU12 / "nvidia").is_dir():
        pytest.skip("needs Linux and `make wheels`")
    cu13 = Path(metadata.distribution("nvidia-nccl-cu13").locate_file(""))
    for source in (cu13, REAL_CU12):
        (record,) = source.glob("nvidia_nccl_*.dist-info")
        (install.root / record.name).symlink_to(record)
    (install.root / "nvidia").symlink_to(REAL_CU12 / "nvidia")
    install.without_torch()

    found = install.doctor()["cuda_wheels"]

    assert "nvidia-nccl-cu12 2.28.9 has overwritten nvidia-nccl-cu13" in found["detail"]
    assert found["fix"].startswith(f"take {install.root} off the Python path")
