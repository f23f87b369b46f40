"""Fixtures that put a made-up machine in place of the real one."""

import pytest
from monitor import nvml_stand_in
from monitor.sysfs_tree import Tree

VISIBILITY = (
    "CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER ROCR_VISIBLE_DEVICES HIP_VISIBLE_DEVICES "
    "GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK ZE_FLAT_DEVICE_HIERARCHY ONEAPI_DEVICE_SELECTOR"
)


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    """An empty sysfs, so that no test here sees the real machine's sensors."""
    for name in VISIBILITY.split():
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("POLARMESH_SYSROOT", str(tmp_path / "root"))
    return Tree(tmp_path / "root")


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    """NVML without a GPU, until the test adds to `cards`."""
    return nvml_stand_in.install([], monkeypatch.setattr)


@pytest.fixture
def gpu(nvml):
    nvml.cards += nvml_stand_in.gpus(1)
    return nvml.cards[0]
