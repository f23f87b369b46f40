"""`polarmesh report`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from polarmesh.cli.output import JsonFlag, print_json

if TYPE_CHECKING:
    from polarmesh.monitor.recording.runs import Choice


def report(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="DIR_OR_YAML",
            readable=False,
            help="A recording's directory, one rank's file, or a YAML file from hws.",
        ),
    ],
    html: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Write a page that works offline."),
    ] = None,
    yaml: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Write the samples in hws's layout."),
    ] = None,
    run: Annotated[
        str, typer.Option(metavar="N|latest|all", help="Which run, where there are several.")
    ] = "latest",
    as_json: JsonFlag = False,
) -> None:
    """Show what a recorded job cost, and which device held it back."""
    from polarmesh.monitor import loading, summary
    from polarmesh.monitor.hws import dump
    from polarmesh.monitor.report import page, tables

    choice = _choice(run)
    _check_distinct({"the input": source, "--html": html, "--yaml": yaml})
    if html is not None:
        page.check_installed()
    recording = loading.load(source, choice)
    figures = summary.summarize(recording)
    # Files first: a reader that leaves early, such as `head`, must not cost them.
    if html is not None:
        page.write_page(recording, html, figures)
    if yaml is not None:
        several = len({rank.info.rank for rank in recording.ranks}) > 1
        (dump.dump_yaml_global if several else dump.dump_yaml)(recording, yaml)
    if as_json:
        print_json(figures.to_dict())
    else:
        encoding = sys.stdout.encoding
        print(str(figures).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    for file in (html, yaml):
        if file is not None:
            print(f"polarmesh: wrote {tables.printable(str(file))}", file=sys.stderr)


def _choice(run: str) -> "Choice":
    if run.isdecimal():
        return int(run)
    if run not in ("latest", "all"):
        raise ValueError(f"--run is {run!r}; give a run's number, latest or all")
    return "all" if run == "all" else "latest"


def _check_distinct(paths: dict[str, Path | None]) -> None:
    roles: dict[Path, str] = {}
    for role, path in paths.items():
        if path is not None and roles.setdefault(path.resolve(), role) != role:
            raise ValueError(
                f"{role} would replace {roles[path.resolve()]}, {path}; name another file"
            )
