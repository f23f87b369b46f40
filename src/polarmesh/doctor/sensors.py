"""What a sampler would record here."""

import warnings

from polarmesh.doctor.findings import CheckContext, Finding, Status
from polarmesh.native import fixes


def check_sensors(context: CheckContext) -> Finding:
    """Take two samples, and tell for each device how many metrics came and whether energy did."""
    if context.findings["nvml"].failure in ("crashed", "timed_out"):
        return Finding(Status.UNAVAILABLE, "not checked, because NVML does not work")
    from polarmesh.monitor.metrics import ENERGY, POWER
    from polarmesh.monitor.sampling.sampler import Sampler

    with warnings.catch_warnings(record=True, action="always") as caught, Sampler() as sampler:
        pass
    lines = []
    for device in sampler.recording().ranks[0].devices:
        names = device.samples().columns
        energy = "an energy counter" if ENERGY in names else "power" if POWER in names else None
        lines.append(
            f"{device.info.fixed.get('name', device.info.identification)}: {len(names)} metrics, "
            + (f"with {energy}" if energy else "without energy")
        )
    faults = [str(each.message) for each in caught if each.category is RuntimeWarning]
    return Finding(Status.WARNING if faults else Status.OK, "\n".join([*lines, *faults]))


def remedy() -> str:
    """Returns the fix if the check raises, which a sensor's failure never makes it do."""
    return fixes.reinstall("psutil")
