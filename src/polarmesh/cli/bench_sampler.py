"""`polarmesh bench sampler`."""

import dataclasses
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from polarmesh.cli.output import JsonFlag, console, print_json
from polarmesh.monitor.sampling.options import DEFAULT_INTERVAL


def sampler(
    preset: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A model size of `polarmesh train`; may be repeated.",
            show_default="small and gpt2 on a GPU, none on a CPU",
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="How long to train each model. A third of it is spent asleep.")
    ] = 60.0,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time between samples.")
    ] = DEFAULT_INTERVAL,
    category: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="What to sample; may be repeated.", show_default="all"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the share of a core that sampling takes, and how much it slows training."""
    from polarmesh.bench import sampler

    report = sampler.run(preset or [], seconds, interval, category or [])
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    out = console()
    out.print(
        f"Sampling {', '.join(report.sampled)} every {1e3 * report.interval:g} ms takes "
        f"{report.core_percent:.2f}% of a core, over {report.samples} samples."
    )
    if report.rows:
        table = Table("model", box=box.SIMPLE_HEAD, pad_edge=False)
        for heading in ("pairs", "paused", "sampled", "slowdown", "95% within"):
            table.add_column(heading, justify="right")
        for row in report.rows:
            times = (f"{ms:.3f}" for ms in (row.paused_ms, row.sampled_ms))
            percents = f"{row.slowdown_percent:+.2f}%", f"{row.margin_percent:.2f}%"
            table.add_row(row.preset, str(row.pairs), *times, *percents)
        out.print(f"Milliseconds a training step on {report.device}", table)
