"""The `polarmesh` command: parsing and printing only.

Commands import torch inside their bodies, so that `--help` is quick and `doctor` survives a
broken install.
"""

import sys
from typing import Annotated

import typer

from polarmesh import __version__
from polarmesh.cli import (
    bench_comm,
    bench_ddp,
    bench_muon,
    bench_sampler,
    doctor,
    monitor,
    report,
    train,
)
from polarmesh.errors import PolarmeshError

bench = typer.Typer(help="Time polarmesh beside its peers.", no_args_is_help=True)
bench.command("ortho")(bench_muon.ortho)
bench.command("step")(bench_muon.step)
bench.command("comm")(bench_comm.comm)
bench.command("ddp")(bench_ddp.ddp)
bench.command("sampler")(bench_sampler.sampler)

app = typer.Typer(
    help="Muon training for PyTorch, from a laptop to a cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(train.train)
app.command("doctor")(doctor.doctor)
app.command("monitor", context_settings=monitor.SETTINGS)(monitor.monitor)
app.command("report")(report.report)
app.add_typer(bench, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"polarmesh {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    """Run the command line; bad input ends in one message and status 1."""
    try:
        app(prog_name="polarmesh")
    except (PolarmeshError, ValueError, OSError) as error:
        print(f"polarmesh: error: {error}", file=sys.stderr)
        sys.exit(1)
