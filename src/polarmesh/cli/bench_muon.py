"""`polarmesh bench ortho` and `polarmesh bench step`."""

import dataclasses
from collections.abc import Callable
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table

from polarmesh.cli.output import JsonFlag, console, print_json

if TYPE_CHECKING:
    from polarmesh.bench.muon.report import Report, Row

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
            help="The matrices of a model: small, gpt2, llama-1b, llama-8b, experts, "
            "small-experts, width-1000, width-771 or width-384; or your own, as in "
            "48x768x768+24x3072x768. May be repeated.",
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
    ranks: Annotated[
        int | None,
        typer.Option(
            metavar="P",
            help="Time the busiest rank of P, on a simulated network. Under a launcher, time its "
            "real ranks.",
        ),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="fsdp|replicas|flat",
            help="How the ranks hold the weights.",
            show_default="fsdp",
        ),
    ] = None,
    link_gb_s: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="The simulated link's speed in each direction.",
            show_default="each collective is a local copy",
        ),
    ] = None,
    link_sms: Annotated[
        int, typer.Option(metavar="N", help="Multiprocessors that a transfer on that link holds.")
    ] = 16,
    variant: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE,...",
            help="Also time polarmesh with these keywords of Muon. May be repeated.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Run this contender; * is a wildcard. May be repeated."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave this contender out; otherwise like --only."),
    ] = None,
) -> None:
    """Time Muon.step beside fused AdamW's and the other Muons' that are installed."""
    from polarmesh.bench.muon.optimizers import Choice
    from polarmesh.bench.muon.run import bench_step

    choice = Choice(variant or (), only or (), skip or ())
    if (ranks, layout, link_gb_s) == (None, None, None):
        _show(bench_step(models or [], device, backend, rounds, dtype, choice), as_json)
        return
    from polarmesh.bench.muon.ranks import Cluster, bench_ranks

    cluster = Cluster(ranks, "fsdp" if layout is None else layout, link_gb_s, link_sms)
    if report := bench_ranks(models or [], cluster, choice, device, backend, rounds, dtype):
        _show(report, as_json)


# Each column's heading, value and format. One without any value is left out.
_Column = tuple[str, Callable[["Row"], float | None], str]
_TIMES: list[_Column] = [("ms", lambda row: row.milliseconds, ".3f")]
_STEP_TIMES: list[_Column] = [
    ("idle ms", lambda row: row.milliseconds, ".3f"),
    ("host ms", lambda row: row.host_milliseconds, ".3f"),
    ("queued ms", lambda row: row.queued_milliseconds, ".3f"),
]
_OTHERS: list[_Column] = [
    ("ratio", lambda row: row.queued_ratio or row.ratio, ".2f"),
    ("link MiB", lambda row: row.transfer_bytes and row.transfer_bytes / 2**20, ",.1f"),
    ("link ms", lambda row: row.transfer_milliseconds, ".3f"),
    ("TFLOP/s", lambda row: row.tflops, ".3g"),
    ("peak MiB", lambda row: row.peak_bytes and row.peak_bytes / 2**20, ",.0f"),
    ("rounding", lambda row: row.rounding_error, ".4f"),
    ("to polar", lambda row: row.polar_error, ".3f"),
]


def _show(report: "Report", as_json: bool) -> None:
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    out = console()
    out.print(f"{report.device}, torch {report.torch}, {report.backend} path")
    if report.network:
        out.print(_describe_ranks(report))
    is_step = any(row.host_milliseconds for row in report.rows)
    for case, group in groupby(report.rows, lambda row: row.case):
        rows = list(group)
        table = _table(case, [row for row in rows if not row.failure], is_step)
        # Wider than the terminal rather than with its numbers cut short.
        table.width = out.measure(table, options=out.options.update_width(1000)).maximum
        out.print(table, crop=False)
        for row in rows:
            for remark in _remarks(row):
                out.print(f"{row.name}{remark}", soft_wrap=True)
    out.print(_legend(report, is_step))


def _table(case: str, rows: list["Row"], is_step: bool) -> Table:
    rank = next((f", rank {row.rank}" for row in rows if row.rank is not None), "")
    table = Table(case + rank, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    columns = (_STEP_TIMES if is_step else _TIMES) + _OTHERS
    columns = [column for column in columns if any(column[1](row) is not None for row in rows)]
    for heading, _, _ in columns:
        table.add_column(heading, justify="right")
    for row in rows:
        values = ((value_of(row), style) for _, value_of, style in columns)
        table.add_row(row.name, *("-" if v is None else format(v, style) for v, style in values))
    return table


def _remarks(row: "Row") -> list[str]:
    remarks = [
        row.failure and f" failed: {row.failure}",
        row.warning and f": {row.warning}",
        row.runs_ahead is False and ": step() did not return before the queued work ended",
        row.dion_ratio and f": dion at its fastest takes {row.dion_ratio:.2f} times as long",
    ]
    return [remark for remark in remarks if isinstance(remark, str)]


def _describe_ranks(report: "Report") -> str:
    job = f"{report.ranks} ranks, {report.layout}"
    if report.network != "simulated":
        return f"The slowest of {job}, on {report.network}."
    link = "each collective is a local copy"
    if report.link_gb_s:
        link = f"links of {report.link_gb_s:g} GB/s"
    if report.link_measured_gb_s:
        link += f", which reached {report.link_measured_gb_s:.0f} GB/s on the idle GPU"
    return f"The busiest of {job}. The network is simulated: {link}."


def _legend(report: "Report", is_step: bool) -> str:
    sentences = [f"Medians of {report.rounds} rounds on Gaussian input."]
    if is_step:
        sentences.append("Idle is from an idle device to the end, and host until step() returns.")
    if any(row.queued_milliseconds for row in report.rows):
        sentences.append("Queued is what the step adds to a busy GPU's queue.")
        sentences.append("The ratio is the queued time over polarmesh's.")
    else:
        sentences.append("The ratio is the time over polarmesh's.")
    if not report.network:
        sentences.append(
            "The errors are relative: to the same polynomials in float64, and to the exact polar "
            "factor."
        )
    return " ".join(sentences)
