import pytest
from monitor.sysfs_tree import Tree

from polarmesh.doctor.findings import Finding, Status
from polarmesh.doctor.verdict import verdict, without_useless_advice

OK, WARNING, UNAVAILABLE, BROKEN = Status
NO_DRIVER = Finding(UNAVAILABLE, "", failure="no_driver", fix="install the driver")


def triton(status, device="H100", kernels=False):
    return Finding(status, "", data={"device": device, "kernels": kernels})


@pytest.mark.parametrize(
    ("kernels", "driver", "status", "said"),
    [
        (triton(OK, kernels=True), Finding(OK, ""), OK, "on H100, with its Triton kernels."),
        (triton(WARNING, kernels=True), Finding(OK, ""), WARNING, "most of its kernels"),
        (triton(WARNING), Finding(OK, ""), WARNING, "on H100, with torch's operations and not"),
        (triton(UNAVAILABLE, "the CPU"), Finding(UNAVAILABLE, ""), OK, "on the CPU, with torch's"),
        (triton(UNAVAILABLE, "the CPU"), NO_DRIVER, WARNING, "see driver"),
        (triton(UNAVAILABLE, "the CPU"), Finding(WARNING, ""), WARNING, "cannot use the GPU"),
        (triton(WARNING), Finding(BROKEN, ""), BROKEN, "cannot use the GPU"),
        (Finding(BROKEN, "", failure="crashed"), Finding(OK, ""), BROKEN, 'backend="torch"'),
    ],
)
def test_the_verdict_says_where_and_how_muon_runs(kernels, driver, status, said):
    found, sentence = verdict({"torch": Finding(OK, ""), "triton": kernels, "driver": driver})
    assert found is status
    assert said in sentence


@pytest.mark.parametrize(
    ("vendor", "kind", "advised"),
    [("0x10de", "0x030200", True), ("0x10de", "0x060400", False), ("0x1002", "0x030000", False)],
    ids=["NVIDIA's GPU", "NVIDIA's bridge", "AMD's GPU"],
)
def test_a_driver_is_advised_only_for_its_gpu(tmp_path, monkeypatch, vendor, kind, advised):
    Tree(tmp_path).fill("bus/pci/devices/0000:01:00.0", {"vendor": vendor, "class": kind})
    monkeypatch.setenv("POLARMESH_SYSROOT", str(tmp_path))
    driver = without_useless_advice("driver", NO_DRIVER, {})
    nvml = without_useless_advice("nvml", Finding(UNAVAILABLE, "", fix="x"), {"driver": driver})
    assert bool(driver.fix) == bool(nvml.fix) == advised


@pytest.mark.parametrize("name", ["nccl", "cusolvermp"])
@pytest.mark.parametrize("driver", Status)
def test_a_library_is_advised_only_where_torch_can_use_the_gpu(name, driver):
    earlier = {"driver": Finding(driver, "")}
    absent, broken = (Finding(status, "", fix="install it") for status in (UNAVAILABLE, BROKEN))
    assert bool(without_useless_advice(name, absent, earlier).fix) == (driver is OK)
    assert without_useless_advice(name, broken, earlier) == broken
