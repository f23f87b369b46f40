"""A training run from start to end: step, watch the loss, save, and sum up."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from polarmesh.comm import Communicator, init
from polarmesh.comm.control import control_device, gather_json
from polarmesh.errors import PolarmeshError
from polarmesh.ortho import resolve_backend
from polarmesh.train import checkpoint, meter
from polarmesh.train.interrupts import STOP_SIGNALS, StopRequest
from polarmesh.train.model import VOCABULARY, uses_bf16
from polarmesh.train.settings import MATRIX_RULES, Request
from polarmesh.train.setup import RunError, Setup, set_up, shared_errors
from polarmesh.train.trainer import Trainer

# Guessing every byte alike scores ln 256. A loss of three times that means that the run is lost,
# and with Muon's bounded updates it may never get as far as NaN.
_DIVERGED_LOSS = 3 * math.log(VOCABULARY)
# Held-out loss gets more room, since learning a short text by heart raises it too.
_DIVERGED_VALIDATION_LOSS = 100.0
# Reading a loss waits for the GPU, so there it is read for several steps at once.
_GPU_STEPS_PER_READING = 10
_CURVES = ("loss", "gradient norm", "largest attention logit")
_VALIDATION_CURVE = "validation loss"


@dataclass(frozen=True)
class Summary:
    """How a run went. The fields are the keys of `--json`: add to them, change none."""

    first_loss: float
    final_loss: float
    first_validation_loss: float
    validation_loss: float
    tokens_per_second: float | None
    seconds: float
    step: int
    steps: int
    resumed_from_step: int | None
    stopped_by: str | None
    world_size: int
    backend: str
    device: str
    precision: str
    optimizer: str
    ortho_backend: str | None
    preset: str
    parameters: int
    batch_size: int
    context: int
    lr: float
    seed: int
    text: str | None
    text_bytes: int
    checkpoint: str
    warnings: list[str]
    joules_per_token: float | None
    energy_joules: float | None
    energy_source: str | None
    energy_devices: list[str]
    recording: str | None
    report: str | None
    sampling_notes: list[str]
    rule: str
    cautious_decay: bool
    state_bits: int
    shard_state: bool
    max_grad_norm: float | None
    qk_clip: float | None
    state_bytes: int
    offload: str | None


@dataclass(frozen=True)
class Update:
    """Where a run stands. `loss` is None before its first step."""

    step: int
    steps: int
    loss: float | None


def connect(backend: str, device: str, timeout: float) -> Communicator:
    return init(backend, timeout, device="cpu" if device in ("cpu", "mps") else None)


def train(
    request: Request, comm: Communicator, report: Callable[[Update], None] = lambda update: None
) -> Summary:
    """Carry out `request` on all the ranks of `comm`. Each gets the same losses or RunError."""
    with contextlib.ExitStack() as stack:
        setup = set_up(request, comm, stack)
        try:
            trainer = Trainer(setup.settings, setup.windows, comm, setup.device, setup.offload)
            stack.enter_context(trainer.averager)
            has_work = setup.resumed is None or setup.resumed.step < setup.steps
            title = f"polarmesh train: {setup.settings.preset} GPT, {setup.settings.rule}"
            if setup.resumed is not None and request.sample and comm.rank == 0:
                directory = setup.checkpoint_path.parent
                title = meter.resumed_title(title, directory, setup.resumed.step)
            hardware = meter.Meter(
                comm, setup.checkpoint_path, title, enabled=request.sample and has_work
            )
            stack.enter_context(hardware)
            return _Run(setup, trainer, comm, hardware, request).complete(report)
        except torch.OutOfMemoryError as error:
            raise PolarmeshError(
                f"the {setup.settings.preset} model ran out of memory on {setup.device}; "
                "free the device, or choose a smaller --preset or --batch-size"
            ) from error


class _Run:
    def __init__(
        self,
        setup: Setup,
        trainer: Trainer,
        comm: Communicator,
        hardware: meter.Meter,
        request: Request,
    ) -> None:
        self._setup, self._trainer, self._comm, self._meter = setup, trainer, comm, hardware
        self._stop, self._save_every = StopRequest(), request.save_every
        self._plots = request.sample
        self._stopped_by: str | None = None
        self._seconds = 0.0
        self._timed_steps, self._timed_seconds = 0, 0.0
        saved = setup.resumed
        if saved is None:
            self._step = 0
            self._first_loss = self._final_loss = math.nan
            self._first_validation_loss = self._validation_loss()
        else:
            trainer.model.load_state_dict(saved.model)
            trainer.optimizer.load_state_dict(saved.optimizer)
            self._step = saved.step
            self._first_loss, self._final_loss = saved.first_loss, saved.final_loss
            self._first_validation_loss = saved.first_validation_loss
        self._start_step = self._saved_step = self._step
        self._saved_at = time.monotonic()

    def complete(self, report: Callable[[Update], None]) -> Summary:
        steps = self._setup.steps
        report(Update(self._step, steps, None))
        with self._stop:
            while self._step < steps and self._stopped_by is None:
                save_is_due = self._advance()
                # A stopped run saves before all else: whoever sent the signal may soon kill it.
                if self._stopped_by is not None or (save_is_due and self._step < steps):
                    self._save()
                # Ctrl-C also ends a `| tee`, and writing to its pipe would end us too early.
                if not self._stop.signal_number:
                    report(Update(self._step, steps, self._final_loss))
            validation_loss = self._validation_loss()
            self._meter.add_values(self._step, {_VALIDATION_CURVE: validation_loss})
            if self._step > self._saved_step:
                self._save()
            cost = self._meter.finish(*self._timed(), validation_loss)
        return self._summary(validation_loss, cost)

    def _advance(self) -> bool:
        """Take the steps up to the next reading of the loss; returns whether it is time to save."""
        warming_up = self._step == self._start_step
        stride = 1 if warming_up or self._setup.device.type == "cpu" else _GPU_STEPS_PER_READING
        last = min((self._step // stride + 1) * stride, self._setup.steps)
        steps = range(self._step + 1, last + 1)

        self._meter.enter(meter.FIRST_STEP if warming_up else meter.TRAINING)
        began = time.perf_counter()
        readings = [self._trainer.step(step, self._plots and step == last) for step in steps]
        _, grad_norm, max_logit = readings[-1]
        plotted = [] if max_logit is None else [grad_norm, max_logit]
        read = torch.stack([*(each.loss for each in readings), *plotted]).cpu()
        parts, curves = read.tensor_split([len(steps)])
        # The requests travel with the losses, so that all ranks stop or save at the same step.
        requests = [self._stop.signal_number == number for number in STOP_SIGNALS]
        requests.append(time.monotonic() - self._saved_at >= self._save_every)
        totals = self._sum(torch.cat([parts, torch.tensor(requests, dtype=parts.dtype)]))
        losses, (*signalled, save_is_due) = totals[: len(steps)], totals[len(steps) :]
        seconds = time.perf_counter() - began

        for step, loss in zip(steps, losses, strict=True):
            if not math.isfinite(loss):
                raise self._diverged(step, "the loss or its gradient is not finite")
            if loss > _DIVERGED_LOSS:
                raise self._diverged(step, f"the loss reached {loss:.4g}")
        if self._step == 0:
            self._first_loss = losses[0]
        self._step, self._final_loss = last, losses[-1]
        if plotted:
            values = zip(_CURVES, [losses[-1], *curves.tolist()], strict=True)
            self._meter.add_values(last, dict(values))
        if steps.start == 1:  # only now, so that the page has the loss's chart first
            self._meter.add_values(0, {_VALIDATION_CURVE: self._first_validation_loss})
        self._seconds += seconds
        if not warming_up:  # the first step compiles kernels and allocates
            self._timed_steps += len(steps)
            self._timed_seconds += seconds
        for number, ranks in zip(STOP_SIGNALS, signalled, strict=True):
            if ranks and last < self._setup.steps:
                self._stopped_by = number.name
                self._meter.add_event(number.name)
        return bool(save_is_due)

    def _sum(self, parts: Tensor) -> list[float]:
        if self._comm.size > 1:
            parts = parts.to(control_device(self._comm))
            self._comm.all_reduce(parts)
        return parts.tolist()

    def _validation_loss(self) -> float:
        self._meter.enter(meter.VALIDATION)
        (loss,) = self._sum(self._trainer.validation_loss().reshape(1))
        if not loss <= _DIVERGED_VALIDATION_LOSS:
            raise self._diverged(self._step, f"the validation loss is {loss:.4g}")
        return loss

    def _diverged(self, step: int, symptom: str) -> RunError:
        kept = "nothing was saved"
        if self._saved_step:
            kept = f"{self._setup.checkpoint_path} still holds step {self._saved_step}"
        return RunError(
            f"training diverged at step {step}: {symptom}, and {kept}; "
            f"start a new run with an --lr well below {self._setup.settings.lr:g}"
        )

    def _save(self) -> None:
        setup = self._setup
        self._meter.enter(meter.CHECKPOINT)
        self._comm.barrier()  # raises if a failed collective has left garbage in the weights
        if not all(weight.isfinite().all() for weight in self._trainer.model.parameters()):
            raise self._diverged(self._step, "a weight is not finite")
        optimizer = self._trainer.optimizer_state()
        with shared_errors(self._comm):
            if self._comm.rank == 0:
                state = checkpoint.Checkpoint(
                    settings=setup.settings,
                    text_path=None if setup.text.path is None else str(setup.text.path.absolute()),
                    text_sha256=setup.text.sha256,
                    step=self._step,
                    steps=setup.steps,
                    first_loss=self._first_loss,
                    final_loss=self._final_loss,
                    first_validation_loss=self._first_validation_loss,
                    model=self._trainer.model.state_dict(),
                    optimizer=optimizer,
                )
                checkpoint.save(state, setup.checkpoint_path)
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _timed(self) -> tuple[str, int, float]:
        """The phase that speed and cost are taken from, with its tokens and seconds."""
        phase, steps, seconds = meter.TRAINING, self._timed_steps, self._timed_seconds
        if not steps:
            phase, steps, seconds = meter.FIRST_STEP, self._step - self._start_step, self._seconds
        settings = self._setup.settings
        return phase, steps * settings.batch_size * settings.context, seconds

    def _summary(self, validation_loss: float, cost: meter.Cost) -> Summary:
        setup, settings, device = self._setup, self._setup.settings, self._setup.device
        _, tokens, seconds = self._timed()
        orthogonalizes = settings.rule in MATRIX_RULES
        return Summary(
            first_loss=self._first_loss,
            final_loss=self._final_loss,
            first_validation_loss=self._first_validation_loss,
            validation_loss=validation_loss,
            tokens_per_second=tokens / seconds if tokens else None,
            seconds=self._seconds,
            step=self._step,
            steps=setup.steps,
            resumed_from_step=self._start_step or None,
            stopped_by=self._stopped_by,
            world_size=self._comm.size,
            backend=self._comm.backend,
            device=device.type,
            precision="bf16" if uses_bf16(device) else "fp32",
            optimizer=settings.optimizer,
            ortho_backend=resolve_backend("auto", device) if orthogonalizes else None,
            preset=settings.preset,
            parameters=sum(p.numel() for p in self._trainer.model.parameters()),
            batch_size=settings.batch_size,
            context=settings.context,
            lr=settings.lr,
            seed=settings.seed,
            text=None if setup.text.path is None else str(setup.text.path),
            text_bytes=len(setup.text.data),
            checkpoint=str(setup.checkpoint_path),
            warnings=self._warnings(validation_loss),
            rule=settings.rule,
            cautious_decay=settings.cautious_decay,
            state_bits=settings.state_bits,
            shard_state=settings.shard_state,
            max_grad_norm=settings.max_grad_norm if settings.max_grad_norm < math.inf else None,
            qk_clip=settings.qk_clip if settings.qk_clip < math.inf else None,
            state_bytes=self._trainer.state_bytes(),
            offload=setup.offload,
            **asdict(cost),
        )

    def _warnings(self, validation_loss: float) -> list[str]:
        text, warnings = self._setup.text, []
        if b"\0" in text.data:
            warnings.append(
                f"{text.name} holds NUL bytes, so it may be binary or UTF-16 without a byte order "
                "mark; if it is text, save it as UTF-8"
            )
        if validation_loss > self._first_validation_loss:
            warnings.append(
                "the validation loss rose; use a longer text, fewer --steps or a lower --lr"
            )
        if self._comm.size > 1 and len(set(gather_json(self._comm, self._trainer.checksum()))) > 1:
            warnings.append(
                "the ranks' weights have drifted apart, and the checkpoint has rank 0's; "
                "give every rank the same kind of processor, torch version and thread count"
            )
        return warnings
