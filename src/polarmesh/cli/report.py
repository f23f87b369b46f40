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
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Write a row for each sample."),
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Write a trace for Perfetto."),
    ] = None,
) -> None:
    """Show what a recorded job cost, and which device or rank held it back."""
    from polarmesh.monitor.notices import printable
    from polarmesh.monitor.report import page

    choice = _choice(run)
    files = {"--html": html, "--yaml": yaml, "--csv": csv, "--trace": trace}
    _check_distinct({"the input": source, **files})
    if html is not None:
        page.check_installed()
    # Files first: a reader that leaves early, such as `head`, must not cost them.
    notes = _export(source, choice, csv, trace) if csv or trace else []
    # The figures need a device's samples in memory, which the exports alone must not.
    if html or yaml or as_json or not (csv or trace):
        _summarize(source, choice, html, yaml, as_json)
        notes = []
    for line in [*notes, *(f"wrote {file}" for file in files.values() if file is not None)]:
        print(f"polarmesh: {printable(line)}", file=sys.stderr)


def _export(source: Path, choice: "Choice", csv: Path | None, trace: Path | None) -> list[str]:
    from polarmesh.monitor import loading
    from polarmesh.monitor.analysis.notes import on_recording
    from polarmesh.monitor.export.csv_file import write_csv
    from polarmesh.monitor.export.trace import write_trace

    stream = loading.stream(source, choice)
    if csv is not None:
        write_csv(stream, csv)
    if trace is not None:
        write_trace(stream, trace)
    return [f"note: {note}" for note in on_recording(stream.outline)]


def _summarize(
    source: Path, choice: "Choice", html: Path | None, yaml: Path | None, as_json: bool
) -> None:
    from polarmesh.monitor import loading, summary
    from polarmesh.monitor.hws import dump
    from polarmesh.monitor.report import page

    recording = loading.load(source, choice)
    figures = summary.summarize(recording)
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
