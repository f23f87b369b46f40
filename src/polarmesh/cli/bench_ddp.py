"""`polarmesh bench ddp`."""

import dataclasses
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from polarmesh.cli.output import JsonFlag, console, print_json


def ddp(
    backend: Annotated[
        str, typer.Option(metavar="auto|nccl|gloo", help="The back end of both sides.")
    ] = "auto",
    preset: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A model size of `polarmesh train`; may be repeated.",
            show_default="two that suit the device",
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(metavar="N", help="Timings of each variant.")] = 30,
    as_json: JsonFlag = False,
) -> None:
    """Time a training step with GradientAverager and with DistributedDataParallel."""
    from polarmesh.bench import ddp

    report = ddp.run(backend, preset or [], rounds)
    if report is None:
        return
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        table = Table("model", box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in ("parameters", "polarmesh", "DDP", "DDP, bucket views", "ratio"):
            table.add_column(heading, justify="right")
        for row in report.rows:
            times = (f"{ms:.2f}" for ms in (row.polarmesh_ms, row.ddp_ms, row.ddp_bucket_view_ms))
            table.add_row(row.preset, f"{row.parameters:,}", *times, f"{row.ratio:.2f}")
        console().print(
            f"Milliseconds a step, medians of {report.rounds}; world size {report.world_size}, "
            f"{report.backend}, {report.device}",
            table,
            "The ratio is polarmesh's time over the quicker DDP's.",
        )
    if report.world_size == 1:
        console(stderr=True).print(
            "polarmesh: warning: one rank has nothing to average; run "
            "torchrun --nproc-per-node 2 -m polarmesh bench ddp",
            soft_wrap=True,
        )
