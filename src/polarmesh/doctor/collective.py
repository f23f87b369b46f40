"""An all-reduce with a known answer, what the other ranks found, and the way into `cluster`."""

import pkgutil
import socket
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import polarmesh
from polarmesh.doctor.findings import (
    NOT_WITHOUT_TORCH,
    CheckContext,
    Finding,
    Status,
    describe,
    shortened,
)
from polarmesh.errors import CommunicationError

if TYPE_CHECKING:
    from polarmesh.comm import Communicator

# The checks that the ranks make together.
TOGETHER = ("all_reduce", "compute", "links", "muon_replicas", "muon_dtensors", "sharded")
# For all but the first, in timeouts: one for a check's own work, and one for a wait at its end.
TOGETHER_LIMIT = 2

_ELEMENTS = 1 << 18  # 1 MiB, which is past every library's path for small messages
_MUST_AGREE = ("torch", "nccl", "mpi")


def time_limit(name: str, timeout: float) -> float:
    return timeout * TOGETHER_LIMIT if name in TOGETHER[1:] else timeout


def check_all_reduce(context: CheckContext) -> Finding:
    if not context.torch_works:
        return NOT_WITHOUT_TORCH
    try:
        from polarmesh.comm.control import gather_json

        with _open(context.backend, context) as comm:
            wrong = count_wrong(comm)
            reports = gather_json(comm, _report(context, wrong))
            found = summarize(comm.backend, reports)
    except Exception as error:  # whatever a library raises, the ranks are now out of step
        detail, fix = _cause_and_fix(error, remedy())
        return Finding(Status.BROKEN, detail, failure="no_communication", fix=fix)
    passed_over = (
        context.backend == "auto" and comm.backend != "nccl" and comm.device.type == "cuda"
    )
    if passed_over and found.status is Status.OK:
        detail = f"{found.detail}\nNCCL, which is faster, needs a whole GPU for each rank"
        fix = "start one rank for each GPU; --backend nccl says what stands in the way"
        return replace(found, status=Status.WARNING, detail=detail, fix=fix)
    return found


def check_together(function: str, context: CheckContext) -> Finding:
    """Run a check of `polarmesh.doctor.cluster`, unless an earlier one has lost the ranks."""
    if not context.torch_works:
        return NOT_WITHOUT_TORCH
    if lost_the_ranks(context.findings):
        return Finding(Status.UNAVAILABLE, "not checked, because the ranks lost each other")
    # Just before the parent would give up on this process.
    deadline, failures = time.monotonic() + 0.9 * TOGETHER_LIMIT * context.timeout, None
    try:
        from polarmesh.doctor.cluster.failures import Failures

        check = pkgutil.resolve_name(f"polarmesh.doctor.cluster.{function}")
        with _open(context.backend, context, check=None) as comm:
            failures = Failures(comm)
            found: Finding = check(comm)
    except Exception as error:  # as above
        detail, fix = _cause_and_fix(error, remedy())
        if failures is not None:
            others = failures.share(error, deadline - time.monotonic())
            detail = "\n".join([detail, *shortened(others)])
        return Finding(Status.BROKEN, detail, failure="no_communication", fix=fix)
    return found


def lost_the_ranks(findings: Mapping[str, Finding]) -> bool:
    return any(findings[name].failure for name in TOGETHER if name in findings)


def try_alone(backend: str, found: Finding, context: CheckContext, fix: str) -> Finding:
    """Add the back end's probe to `found` and, without a launcher, a job of one rank."""
    from polarmesh.comm import probe

    if not (answer := probe(backend)).usable:
        return replace(found, status=Status.BROKEN, detail=answer.reason, fix=answer.fix or None)
    if context.launch.launcher or context.findings["launcher"].status is Status.BROKEN:
        return found
    try:
        with _open(backend, context) as comm:
            if wrong := count_wrong(comm):
                raise CommunicationError(f"an all-reduce on one rank gave {wrong} wrong values")
    except Exception as error:  # the version and the file are still worth showing
        detail, fix = _cause_and_fix(error, fix)
        return replace(found, status=Status.BROKEN, detail=detail, fix=fix)
    return replace(found, detail=f"{found.detail}; an all-reduce on one rank is right")


def count_wrong(comm: "Communicator") -> int:
    """Sum integers that differ by rank and by position; return how many came out wrong here."""
    import torch

    pattern = torch.arange(_ELEMENTS, dtype=torch.int32, device=comm.device) % 251
    values = pattern + (comm.rank + 1)
    comm.all_reduce(values)
    expected = pattern * comm.size + comm.size * (comm.size + 1) // 2
    return int((values != expected).sum())


def summarize(backend: str, reports: list[dict[str, Any]]) -> Finding:
    """Judge the ranks' reports. Rank 0's own problems are in its other findings."""
    errors, warnings, fixes = [], [], []
    for rank, report in enumerate(reports):
        who = f"rank {rank} on {report['host']}"
        if report["wrong"]:
            errors.append(f"{who} got {report['wrong']} of {_ELEMENTS} values wrong")
            fixes.append(remedy())
        for name, (detail, fix) in report["broken"].items():
            if reports[0]["broken"].get(name) != [detail, fix]:
                errors.append(f"{who}: {name}: {detail}")
                fixes.append(f"on {report['host']}: {fix or 'run polarmesh doctor'}")
        for name, version in report["versions"].items():
            first = reports[0]["versions"].get(name)
            if version and first and version != first:
                warnings.append(f"{who} has {name} {version}, and rank 0 has {first}")
                fixes.append("install the same versions on every host")

    hosts = len({report["host"] for report in reports})
    outcome = "wrong" if any(report["wrong"] for report in reports) else "right"
    summary = f"{outcome} over {backend}; ranks: {len(reports)}, hosts: {hosts}"
    status = Status.BROKEN if errors else Status.WARNING if warnings else Status.OK
    detail = "\n".join([summary, *shortened(errors + warnings)])
    fix = "\n".join(shortened(list(dict.fromkeys(fixes)))) or None
    return Finding(status, detail, fix=fix, data={"backend": backend, "ranks": reports})


def remedy() -> str:
    return (
        "read the other ranks' errors; see that the hosts reach each other, on the interface that "
        "NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names; NCCL_DEBUG=INFO shows NCCL's own log"
    )


def _cause_and_fix(error: Exception, otherwise: str) -> tuple[str, str]:
    """polarmesh's own errors end with their fix."""
    cause, _, fix = describe(error).partition("\nFix: ")
    return cause, fix or otherwise


def _open(backend: str, context: CheckContext, check: bool | None = True) -> "Communicator":
    from polarmesh import comm

    mpi = sys.modules.get("mpi4py.MPI")  # the MPI check loads it without starting it
    if mpi and (backend == "mpi" or context.launch.under_mpiexec) and not mpi.Is_initialized():
        mpi.Init_thread()
    # Shorter than the check's own, so that the back end gets to say what it was waiting for.
    return comm.init(backend=backend, timeout=context.timeout * 0.7, check=check)


def _report(context: CheckContext, wrong: int) -> dict[str, Any]:
    findings = context.findings
    versions = {name: findings[name].version for name in _MUST_AGREE}
    return {
        "host": socket.gethostname(),
        "wrong": wrong,
        "versions": {"polarmesh": polarmesh.__version__, **versions},
        "broken": {
            name: [finding.detail, finding.fix]
            for name, finding in findings.items()
            if finding.status is Status.BROKEN
        },
    }
