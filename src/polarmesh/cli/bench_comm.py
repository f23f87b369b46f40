"""`polarmesh bench comm`."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer

from polarmesh.cli.output import JsonFlag, console, print_json
from polarmesh.errors import CommunicationError

if TYPE_CHECKING:
    from polarmesh.bench.comm import CommReport

# Each column's heading, unit and width. Fixed widths, because launchers hide the terminal's.
_COLUMNS = (
    ("size", "(B)", 10),
    ("count", "(elements)", 11),
    ("type", "", 9),
    ("redop", "", 6),
    ("library", "", 10),
    ("time", "(us)", 10),
    ("host", "(us)", 10),
    ("algbw", "(GB/s)", 8),
    ("busbw", "(GB/s)", 8),
    ("#wrong", "", 7),
    ("ratio", "", 6),
)


def comm(
    backend: Annotated[
        str, typer.Option(metavar="auto|nccl|mpi|gloo", help="The back end to time.")
    ] = "auto",
    collective: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="all_reduce, reduce, broadcast, all_gather, reduce_scatter, all_to_all, "
            "sendrecv or barrier; may be repeated.",
            show_default="all",
        ),
    ] = None,
    min_bytes: Annotated[str, typer.Option(metavar="SIZE", help="The smallest message.")] = "4K",
    max_bytes: Annotated[str, typer.Option(metavar="SIZE", help="The largest message.")] = "16M",
    factor: Annotated[int, typer.Option(metavar="N", help="From one size to the next.")] = 16,
    dtype: Annotated[str, typer.Option(metavar="NAME", help="The elements' type.")] = "float32",
    rounds: Annotated[int, typer.Option(metavar="N", help="Timings of each library.")] = 18,
    check: Annotated[
        bool, typer.Option(help="Time polarmesh with its comparison of calls across ranks.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time every collective beside raw torch.distributed and mpi4py, and check its values."""
    from polarmesh.bench import comm

    smallest, largest = comm.parse_size(min_bytes), comm.parse_size(max_bytes)
    sizes = comm.sweep(smallest, largest, factor)
    report = comm.run(backend, collective or [], sizes, dtype, rounds, check)
    if report is None:
        return
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        console().print("\n".join(_table(report)), soft_wrap=True)
    if report.world_size == 1:
        console(stderr=True).print(
            "polarmesh: warning: on one rank nothing travels, so this is the cost of a call; run "
            "torchrun --nproc-per-node 2 -m polarmesh bench comm",
            soft_wrap=True,
        )
    if wrong := [row for row in report.rows if row.wrong]:
        first = wrong[0]
        raise CommunicationError(
            f"{first.library}'s {first.collective} of {first.size_bytes} bytes gave "
            f"{first.wrong} wrong values"
        )


def _table(report: "CommReport") -> list[str]:
    def line(*cells: object) -> str:
        widths = (width for _, _, width in _COLUMNS)
        return "".join(f" {c!s:>{w - 1}}" for c, w in zip(cells, widths, strict=True)).rstrip()

    lines = [
        f"{report.backend}, world size {report.world_size}, {report.device}, check={report.check}; "
        f"medians of {report.rounds} rounds"
    ]
    for name in dict.fromkeys(row.collective for row in report.rows):
        lines += ["", name, *(line(*(column[part] for column in _COLUMNS)) for part in (0, 1))]
        lines += [
            line(
                *(row.size_bytes, row.count, row.dtype, row.op or "none", row.library),
                *(f"{row.time_us:.1f}", f"{row.host_us:.1f}"),
                *(f"{row.algbw_gbps:.2f}", f"{row.busbw_gbps:.2f}"),
                *(row.wrong, "" if row.ratio is None else f"{row.ratio:.2f}"),
            )
            for row in report.rows
            if row.collective == name
        ]
    return [*lines, "", "The ratio is polarmesh's time over that row's."]
