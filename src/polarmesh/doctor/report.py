"""Run the checks, each shielded from the crashes and hangs of those before it."""

import math
import os
import platform
import socket
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import polarmesh
from polarmesh.doctor.checks import CHECKS
from polarmesh.doctor.collective import TOGETHER, lost_the_ranks, time_limit
from polarmesh.doctor.findings import CheckContext, Finding, Status
from polarmesh.doctor.isolation import Child, ChildLostError
from polarmesh.doctor.verdict import without_useless_advice
from polarmesh.launch import Launch, detect_any

BACKENDS = ("auto", "nccl", "mpi", "gloo")
_LONGEST_TIMEOUT = 86400.0


@dataclass(frozen=True)
class DoctorReport:
    """The findings of all checks, by their JSON names."""

    launch: Launch
    findings: dict[str, Finding]

    @property
    def ok(self) -> bool:
        return all(finding.status is not Status.BROKEN for finding in self.findings.values())

    @property
    def world_size(self) -> int:
        """The number of ranks as they counted themselves, since not every launcher tells."""
        data = self.findings["all_reduce"].data if "all_reduce" in self.findings else None
        return len(data["ranks"]) if data else self.launch.size

    @property
    def leaving_ends_the_job(self) -> bool:
        """Whether mpiexec would kill the other ranks on seeing this one leave MPI unfinalised."""
        if not self.launch.under_mpiexec:
            return False
        lost = lost_the_ranks(self.findings)
        if self.launch.launcher == "openmpi":  # it also minds a rank that never started MPI
            return lost or self.findings["all_reduce"].status is Status.UNAVAILABLE
        return lost and self.findings["mpiexec"].status is Status.OK

    def to_json(self) -> dict[str, object]:
        return {
            "ok": self.ok,
            "polarmesh": polarmesh.__version__,
            "python": platform.python_version(),
            "executable": sys.executable,
            "platform": platform.platform(),
            "host": socket.gethostname(),
            "launcher": self.launch.launcher,
            "world_size": self.world_size,
            "checks": {name: asdict(finding) for name, finding in self.findings.items()},
        }


def run_checks(
    *,
    backend: str | None = None,
    timeout: float = 60.0,
    on_finding: Callable[[Launch, str, Finding], None] = lambda launch, name, finding: None,
) -> DoctorReport:
    """Run every check, giving each `timeout` seconds, and pass each finding on as it comes.

    Those of several ranks run under a launcher, or when `backend` names one to try. After the
    all-reduce, they get twice as long.
    """
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"the back end must be one of {', '.join(BACKENDS)}, not {backend!r}")
    if math.isnan(timeout) or not 0 < timeout <= _LONGEST_TIMEOUT:
        raise ValueError(f"the timeout must be above 0 and at most 86400 seconds, not {timeout}")

    launch, launcher_finding = _launcher()
    context = CheckContext(launch, backend or "auto", timeout)
    names = [name for name in CHECKS if name not in TOGETHER or launch.launcher or backend]

    def record(name: str, finding: Finding) -> None:
        if name == "all_reduce" and finding.failure and launch.under_mpiexec:
            mpiexec = context.findings["mpiexec"]
            if mpiexec.status is Status.WARNING:  # the likeliest cause
                finding = replace(finding, fix=mpiexec.fix)
        finding = without_useless_advice(name, finding, context.findings)
        context.findings[name] = finding
        on_finding(launch, name, finding)

    record("launcher", launcher_finding)
    # One child runs them all, so that torch is imported once. A new one takes over if it is lost.
    while pending := [name for name in names if name not in context.findings]:
        with Child(pending, context) as child:
            for name in pending:
                try:
                    record(name, child.next_finding(time_limit(name, timeout)))
                except ChildLostError as lost:
                    record(name, _lost(name, lost, timeout))
                    break
    return DoctorReport(launch, context.findings)


def _launcher() -> tuple[Launch, Finding]:
    try:
        launch = detect_any(os.environ)
    except ValueError as error:
        cause, _, fix = str(error).partition(". ")
        return Launch(), Finding(Status.BROKEN, cause, fix=fix or None)
    if launch.launcher is None:
        return launch, Finding(Status.OK, "none: rank 0 of 1")
    place = f"rank {launch.rank} of {launch.size}, with {launch.local_size} on this host"
    if launch.launcher == "pmi":
        place = f"rank {launch.rank}; MPI will tell how many there are"
    return launch, Finding(Status.OK, f"{launch.launcher}: {place}")


def _lost(name: str, lost: ChildLostError, timeout: float) -> Finding:
    fix = CHECKS[name].remedy()
    if lost.timed_out:
        fix = f"if this machine is only slow, pass --timeout {timeout * 5:g}; otherwise: {fix}"
    failure = "timed_out" if lost.timed_out else "crashed"
    return Finding(Status.BROKEN, str(lost), failure=failure, fix=fix)
