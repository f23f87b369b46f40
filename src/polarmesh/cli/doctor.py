"""`polarmesh doctor`."""

import collections
import socket
import time
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from polarmesh import __version__
from polarmesh.cli.output import JsonFlag, console, print_json
from polarmesh.doctor import Finding, Status, run_checks, title
from polarmesh.doctor.collective import TOGETHER_LIMIT
from polarmesh.doctor.verdict import VERDICT_NEEDS, verdict
from polarmesh.launch import Launch

_STYLES = {
    Status.OK: "green",
    Status.WARNING: "yellow",
    Status.UNAVAILABLE: "dim",
    Status.BROKEN: "bold red",
}
_COLUMN = 13
_TIME_TO_PRINT = 10.0


def doctor(
    backend: Annotated[
        str | None,
        typer.Option(
            help="Check the ranks on auto, nccl, mpi or gloo. Under a launcher the default is auto."
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(help="Seconds that each check may take; twice that after the all-reduce."),
    ] = 60.0,
    json: JsonFlag = False,
) -> None:
    """Say whether Muon runs here. Check torch, the GPU libraries and MPI, and give the fixes.

    Under a launcher, also check each rank, the links between them and Muon's shared steps.
    The status is 1 if anything is broken.
    """
    out, err = console(), console(stderr=True)
    printer = _ReportPrinter(out)

    def show(launch: Launch, name: str, finding: Finding) -> None:
        if launch.rank == 0 and not json:
            printer.add(name, finding)
        elif launch.rank and finding.status is Status.BROKEN:
            # Rank 0 hears of it only if the ranks can still talk.
            _print(err, name, finding, f"rank {launch.rank} on {socket.gethostname()}: ")

    result = run_checks(backend=backend, timeout=timeout, on_finding=show)
    if result.launch.rank:
        # A status of 1, or an early end, would have the launcher kill rank 0 before it has printed.
        if not result.leaving_ends_the_job:
            return
        # Cut short by the launcher once rank 0 has failed.
        time.sleep(TOGETHER_LIMIT * timeout + _TIME_TO_PRINT)
        raise typer.Exit(1)
    if json:
        print_json(result.to_json())
    else:
        counts = collections.Counter(finding.status for finding in result.findings.values())
        out.print("\n" + ", ".join(f"{counts[status]} {status}" for status in Status))
    if not result.ok:
        raise typer.Exit(1)


class _ReportPrinter:
    """Prints the version, the verdict, and then each finding as soon as it can."""

    def __init__(self, out: Console) -> None:
        self._out = out
        self._findings: dict[str, Finding] = {}
        self._printed = 0

    def add(self, name: str, finding: Finding) -> None:
        if not self._findings:
            self._out.print(Text(f"polarmesh {__version__}"))
        self._findings[name] = finding
        if not self._findings.keys() >= VERDICT_NEEDS:
            return
        if not self._printed:
            status, sentence = verdict(self._findings)
            self._out.print(Text(f"{sentence}\n", _STYLES[status]), soft_wrap=True)
        for waiting in list(self._findings.items())[self._printed :]:
            _print(self._out, *waiting)
        self._printed = len(self._findings)


def _print(out: Console, name: str, finding: Finding, prefix: str = "") -> None:
    lines = finding.detail.splitlines() or [""]
    if finding.version:
        lines[0] = f"{finding.version}: {lines[0]}"
    if finding.path:
        lines.append(
            f"file: {finding.path}" + (f" ({finding.found_via})" * bool(finding.found_via))
        )
    if finding.status is not Status.UNAVAILABLE:  # the JSON has them all
        lines += [f"tried: {place}" for place in finding.tried]
    lines += [f"fix: {fix}" for fix in (finding.fix or "").splitlines()]

    body = ("\n" + " " * 2 * _COLUMN).join(lines)
    # A path need not be UTF-8, nor the terminal.
    body = body.encode(out.encoding, "backslashreplace").decode(out.encoding)
    status = (finding.status.ljust(_COLUMN), _STYLES[finding.status])
    # Never wrapped, so that a command can be copied.
    out.print(Text.assemble(prefix, title(name).ljust(_COLUMN), status, body), soft_wrap=True)
