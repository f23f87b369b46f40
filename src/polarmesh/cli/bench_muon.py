"""`polarmesh bench ortho` and `polarmesh bench step`."""

import dataclasses
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from polarmesh.cli.output import JsonFlag, console, print_json

if TYPE_CHECKING:
    from polarmesh.bench.muon.run import Report

Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda|mps", help="Where to run.")]
Backend = Annotated[str, typer.Option(metavar="auto|triton|torch", help="polarmesh's path.")]
Rounds = Annotated[int, typer.Option(metavar="N", help="Timings of each contender.")]


def ortho(
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNTxROWSxCOLS",
            help="A batch of matrices; may be repeated.",
            show_default="batches that suit the device",
        ),
    ] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    rounds: Rounds = 9,
    as_json: JsonFlag = False,
) -> None:
    """Time orthogonalize beside torch.optim.Muon's iteration and gram-newton-schulz's."""
    from polarmesh.bench.muon.run import bench_ortho

    _show(bench_ortho(shape or [], device, backend, rounds), as_json)


def step(
    models: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME",
            help="The matrices of a model: small, gpt2, llama-1b, experts, width-1000, width-771 "
            "or width-384. May be repeated.",
            show_default="gpt2 and llama-1b on a GPU, else small",
        ),
    ] = None,
    device: Device = "auto",
    backend: Backend = "auto",
    rounds: Rounds = 9,
    as_json: JsonFlag = False,
    dtype: Annotated[
        str, typer.Option(metavar="float32|bfloat16", help="Of the weights and gradients.")
    ] = "float32",
) -> None:
    """Time Muon.step beside torch.optim.Muon's and gram-newton-schulz's."""
    from polarmesh.bench.muon.run import bench_step

    _show(bench_step(models or [], device, backend, rounds, dtype), as_json)


def _show(report: "Report", as_json: bool) -> None:
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    out = console()
    out.print(f"{report.device}, torch {report.torch}, {report.backend} path")
    for case, rows in groupby(report.rows, lambda row: row.case):
        table = Table(case, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading in ("ms", "ratio", "TFLOP/s", "peak MiB", "rounding", "to polar"):
            table.add_column(heading, justify="right")
        failures = []
        for row in rows:
            if row.failure:
                failures.append(f"{row.name} failed: {row.failure}")
                continue
            table.add_row(
                row.name,
                f"{row.milliseconds:.3f}",
                f"{row.ratio:.2f}",
                f"{row.tflops:.3g}",
                "-" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:,.0f}",
                f"{row.rounding_error:.4f}",
                f"{row.polar_error:.3f}",
            )
        out.print(table, *failures, sep="\n")
    out.print(
        f"Medians of {report.rounds} rounds on Gaussian input. The ratio is the time over "
        "polarmesh's. The errors are relative: to the same polynomials in float64, and to the "
        "exact polar factor."
    )
