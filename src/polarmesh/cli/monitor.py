"""`polarmesh monitor`."""

import contextlib
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from polarmesh.monitor.metrics import CATEGORIES
from polarmesh.monitor.sampling.options import DEFAULT_INTERVAL

# Everything from the program's name on is the program's, also without `--`.
SETTINGS = {"allow_interspersed_args": False}


def monitor(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="After --, the program and its arguments."),
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where each rank adds a file. None is overwritten.")
    ],
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between samples.")
    ] = DEFAULT_INTERVAL,
    mode: Annotated[
        str,
        typer.Option(
            metavar="whole_node|per_rank",
            help="Sample each device once, or on every rank that sees it.",
        ),
    ] = "whole_node",
    category: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"One of {', '.join(CATEGORIES)}; may be repeated.",
            show_default="all",
        ),
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print nothing but warnings.")] = False,
    prometheus: Annotated[
        str | None,
        typer.Option(
            metavar="[HOST:]PORT",
            help="Serve each host's newest readings there; without HOST, on loopback.",
        ),
    ] = None,
) -> None:
    """Sample the hardware while a program runs, alone or as each rank of a launcher.

    Signals are passed on, and the status is the program's.
    """
    from polarmesh.monitor.sampling.command import CannotRunError, Command
    from polarmesh.monitor.sampling.coordination.locks import LockCoordinator
    from polarmesh.monitor.sampling.sampler import Sampler

    warnings.showwarning = lambda message, *_: _say(f"warning: {message}")
    try:
        program = Command(command)
        coordinator = LockCoordinator(out, program.signalled)
        sampler = Sampler(
            coordinator,
            mode,
            interval,
            out,
            categories=category or None,
            title=shlex.join(command),
            prometheus=prometheus,
        )
        sampler.start()
        with program.catching_signals():
            try:
                # As an exception, a failure ends this rank without waiting for the others.
                if status := program.run():
                    raise typer.Exit(status)
            finally:
                sampler.stop()
                if coordinator.rank == 0 and not quiet and sampler.file is not None:
                    _say(f"recorded; to see it, run: polarmesh report {shlex.quote(str(out))}")
    except CannotRunError as error:
        _say(f"error: {error}")
        raise typer.Exit(error.status) from error


def _say(text: str) -> None:
    # Standard error may be a pipe or a terminal that has gone, and the status must still get out.
    with contextlib.suppress(OSError):
        print(f"polarmesh: {text}", file=sys.stderr, flush=True)
