"""`polarmesh train`."""

import contextlib
import dataclasses
import shlex
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from polarmesh.cli.output import JsonFlag, console, print_json
from polarmesh.train.settings import (
    DEVICES,
    OFFLOADS,
    OPTIMIZERS,
    PRESETS,
    RULES,
    STATE_BITS,
    Request,
)

if TYPE_CHECKING:
    from polarmesh.train.run import Summary, Update

_LOG_LINES = 10


def train(
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            readable=False,
            help="The text to train on.",
            show_default="Python's standard library",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="Steps in the whole run.", show_default="the preset's"),
    ] = None,
    optimizer: Annotated[
        str | None,
        typer.Option(metavar="|".join(OPTIMIZERS), help="The optimizer.", show_default="muon"),
    ] = None,
    preset: Annotated[
        str | None,
        typer.Option(metavar="|".join(PRESETS), help="The model's size.", show_default="tiny"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            readable=False,
            help="Where checkpoint.pt and the report go. Another run's are never replaced.",
            show_default="a new runs/train-NNN",
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Continue the run in --out, or the last one under runs/."),
    ] = False,
    batch_size: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Sequences a step, over all ranks.", show_default="the preset's"
        ),
    ] = None,
    lr: Annotated[
        float | None, typer.Option(help="Peak learning rate.", show_default="the preset's")
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="Seeds the weights and the batches.", show_default="0"),
    ] = None,
    rule: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help=f"The update rule: {', '.join(RULES)}.", show_default="muon"
        ),
    ] = None,
    cautious_decay: Annotated[
        bool,
        typer.Option(
            "--cautious-decay", help="Decay only the weights that the update moves towards 0."
        ),
    ] = False,
    state_bits: Annotated[
        int | None,
        typer.Option(
            metavar="|".join(map(str, STATE_BITS)),
            help="Bits for each value of the optimizer's state.",
            show_default="32",
        ),
    ] = None,
    shard_state: Annotated[
        bool | None,
        typer.Option(help="Divide the optimizer's state among the ranks.", show_default="no"),
    ] = None,
    offload: Annotated[
        str | None,
        typer.Option(
            metavar="|".join(OFFLOADS),
            help="Keep the optimizer's state in host memory, or the gradients too.",
            show_default="neither",
        ),
    ] = None,
    max_grad_norm: Annotated[
        float | None,
        typer.Option(
            metavar="NORM", help="Clip the gradients to this norm; inf for none.", show_default="1"
        ),
    ] = None,
    qk_clip: Annotated[
        float | None,
        typer.Option(
            metavar="THRESHOLD",
            help="Keep attention logits near or below this, such as 100.",
            show_default="no clipping",
        ),
    ] = None,
    save_every: Annotated[
        float, typer.Option(metavar="SECONDS", help="Time between checkpoints.")
    ] = Request.save_every,
    device: Annotated[
        str, typer.Option(metavar="|".join(DEVICES), help="Where to train.")
    ] = "auto",
    backend: Annotated[
        str, typer.Option(metavar="auto|nccl|mpi|gloo", help="How the ranks communicate.")
    ] = "auto",
    timeout: Annotated[
        float,
        typer.Option(metavar="SECONDS", help="How long to wait for a rank that does not answer."),
    ] = Request.timeout,
    sample: Annotated[
        bool, typer.Option(help="Record the hardware, and write a page about the run.")
    ] = True,
    as_json: JsonFlag = False,
) -> None:
    """Train a byte-level GPT with Muon, alone or under torchrun, mpiexec or srun."""
    request = Request(
        text=text,
        steps=steps,
        optimizer=optimizer,
        preset=preset,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        rule=rule,
        cautious_decay=cautious_decay or None,
        state_bits=state_bits,
        shard_state=shard_state,
        offload=offload,
        max_grad_norm=max_grad_norm,
        qk_clip=qk_clip,
        out=out,
        resume=resume,
        save_every=save_every,
        device=device,
        timeout=timeout,
        sample=sample,
    )
    from polarmesh.train import run

    with run.connect(backend, device, timeout) as comm:
        prints = comm.rank == 0
        with _progress(shown=prints) as report:
            summary = run.train(request, comm, report)
        if prints:
            try:
                _print(summary, as_json=as_json)
            except OSError:
                if summary.stopped_by != "SIGHUP":  # after which the terminal is usually gone
                    raise
        # A launcher ends every rank once one fails, so none leaves before rank 0 has printed.
        comm.barrier()
    if summary.stopped_by is not None:
        raise typer.Exit(128 + signal.Signals[summary.stopped_by])


@contextlib.contextmanager
def _progress(*, shown: bool) -> Iterator[Callable[["Update"], None]]:
    """A bar on a terminal and a few plain lines in a log, both on standard error."""
    log = console(stderr=True)
    bar = Progress(
        TextColumn("training"),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=log,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    logged: set[int] = set()

    def draw(update: "Update") -> None:
        if update.loss is None:
            bar.add_task("", total=update.steps, completed=update.step)
            bar.start()
        else:
            bar.update(
                bar.task_ids[0], completed=update.step, description=f"loss {update.loss:.3f}"
            )

    def write(update: "Update") -> None:
        line = update.step * _LOG_LINES // update.steps
        if shown and update.loss is not None and line not in logged:
            logged.add(line)
            with contextlib.suppress(OSError):  # a closed terminal must not cost the run
                log.print(f"step {update.step}/{update.steps}  loss {update.loss:.3f}")

    try:
        yield draw if shown and log.is_interactive else write
    finally:
        if bar.live.is_started:
            with contextlib.suppress(OSError):
                bar.stop()


def _print(summary: "Summary", *, as_json: bool) -> None:
    if as_json:
        print_json(dataclasses.asdict(summary))
    else:
        for name, value in _rows(summary).items():
            console().print(f"{name:<17}{_printable(value)}", soft_wrap=True)
    notes = [f"note: {note}" for note in summary.sampling_notes]
    notes += [f"warning: {warning}" for warning in summary.warnings]
    if summary.stopped_by is not None:
        notes.append(
            f"stopped by {summary.stopped_by} and saved at step {summary.step}; continue with: "
            f"polarmesh train --resume --out {shlex.quote(str(Path(summary.checkpoint).parent))}"
        )
    for note in notes:
        console(stderr=True).print(f"polarmesh: {_printable(note)}", soft_wrap=True)


def _rows(run: "Summary") -> dict[str, str]:
    source = run.text or "Python's standard library"
    ranks = f"{run.world_size} ranks over {run.backend}" if run.world_size > 1 else "1 rank"
    resumed = f", resumed at {run.resumed_from_step:,}" if run.resumed_from_step else ""
    speed = "no steps were left"
    if run.tokens_per_second is not None:
        speed = f"{run.tokens_per_second:,.0f} tokens/s, {run.seconds:.1f} s in all"
    return {
        "Text": f"{source}, {run.text_bytes:,} bytes",
        "Model": f"{run.preset} GPT, {run.parameters:,} parameters",
        **_optimizer_rows(run),
        "Device": f"{run.device}, {run.precision}, {ranks}",
        "Steps": f"{run.step:,} of {run.steps:,}{resumed}",
        "Training loss": f"{run.first_loss:.3f} -> {run.final_loss:.3f}",
        "Validation loss": f"{run.first_validation_loss:.3f} -> {run.validation_loss:.3f}",
        "Speed": speed,
        **_energy_row(run),
        "Checkpoint": run.checkpoint,
        **_report_row(run),
    }


def _optimizer_rows(run: "Summary") -> dict[str, str]:
    from polarmesh.optim.rules import BUILT_IN

    words = [BUILT_IN[run.rule].__name__]
    words += [f"{run.ortho_backend} path"] if run.ortho_backend else []
    words += [f"lr {run.lr:g}"]
    words += ["cautious decay"] if run.cautious_decay else []
    words += [f"QK-clip at {run.qk_clip:g}"] if run.qk_clip else []
    state = f"{run.state_bytes / 2**20:,.1f} MiB in {run.state_bits} bits"
    if run.offload:
        state += ", in host memory" + " with the gradients" * (run.offload == "all")
    if run.world_size > 1:
        state += ", on the fullest rank" if run.shard_state else ", on each rank"
    return {"Optimizer": ", ".join(words), "Optimizer state": state}


def _energy_row(run: "Summary") -> dict[str, str]:
    from polarmesh.monitor.notices import listing
    from polarmesh.monitor.report.tables import joules

    if run.energy_joules is None:
        return {} if run.recording is None else {"Energy": "not measured"}
    per_token = "" if run.joules_per_token is None else f"{run.joules_per_token:.3g} J/token, "
    origin = f"{run.energy_source}: {listing(run.energy_devices, most=4)}"
    return {"Energy": f"{per_token}{joules(run.energy_joules)} in all ({origin})"}


def _report_row(run: "Summary") -> dict[str, str]:
    from polarmesh.monitor.report import page

    if run.recording is None:
        return {}
    if run.report is not None:
        return {"Report": run.report}
    command = shlex.join(["polarmesh", "report", run.recording, "--html", "report.html"])
    install = "" if page.is_installed() else f"{page.INSTALL_COMMAND} && "
    return {"Report": f"for the page, run: {install}{command}"}


def _printable(text: str) -> str:
    """A path may hold control characters, or bytes that are not text: show them as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
