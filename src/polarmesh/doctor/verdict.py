"""What the findings mean for the user: whether Muon runs here, and which advice applies."""

from collections.abc import Mapping
from dataclasses import replace

from polarmesh.doctor.findings import Finding, Status
from polarmesh.monitor.notices import Notices
from polarmesh.monitor.sources.machine import Machine, entries, read_text
from polarmesh.native.failures import Failure

VERDICT_NEEDS = frozenset({"torch", "triton", "driver"})
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"


def verdict(findings: Mapping[str, Finding]) -> tuple[Status, str]:
    """One sentence on Muon on this machine, from the checks in `VERDICT_NEEDS`."""
    triton, driver = findings["triton"], findings["driver"]
    if findings["torch"].status is Status.BROKEN:
        return Status.BROKEN, "Muon cannot run here; see torch below."
    if driver.status in (Status.BROKEN, Status.WARNING):
        return driver.status, "Muon runs on the CPU, and cannot use the GPU; see driver below."
    if triton.data is None:
        return Status.BROKEN, 'Muon may run only with backend="torch"; see Triton below.'
    device = triton.data["device"]
    if triton.data["kernels"]:
        if triton.status is Status.OK:
            return Status.OK, f"Muon runs on {device}, with its Triton kernels."
        return triton.status, f"Muon runs on {device}, with most of its kernels; see Triton below."
    runs = f"Muon runs on {device}, with torch's operations"
    if triton.status is not Status.UNAVAILABLE:
        return Status.WARNING, f"{runs} and not its faster kernels; see Triton below."
    if driver.fix:
        return Status.WARNING, f"{runs}; to use NVIDIA's GPUs, see driver below."
    return Status.OK, f"{runs}."


def without_useless_advice(name: str, finding: Finding, earlier: Mapping[str, Finding]) -> Finding:
    """A part that is absent needs no fix where it could do nothing."""
    if finding.status is not Status.UNAVAILABLE:
        return finding
    if name in ("nccl", "cusolvermp") and earlier["driver"].status is not Status.OK:
        return replace(finding, fix=None)
    lacks_driver = name == "nvml" or (name, finding.failure) == ("driver", Failure.NO_DRIVER.value)
    if lacks_driver and earlier.get("driver", finding).version is None and not _has_nvidia_gpu():
        return replace(finding, fix=None)
    return finding


def _has_nvidia_gpu() -> bool:
    """Looks on the bus, which a container sees even when it was started without the GPUs."""
    return any(
        read_text(device / "vendor") == _NVIDIA
        and read_text(device / "class").startswith(_DISPLAY_CONTROLLER)
        for device in entries(Machine(Notices()).sys / "bus/pci/devices", ".+")
    )
