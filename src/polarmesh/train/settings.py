"""What a training run is: size presets, the user's request, and the settings they resolve to."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

OPTIMIZERS = ("muon", "adamw")
MATRIX_RULES = ("muon", "normuon", "muown", "dion2", "dion3")
RULES = (*MATRIX_RULES, "adamw", "lion")
STATE_BITS = (32, 16, 8)
OFFLOADS = ("state", "all")
DEVICES = ("auto", "cpu", "cuda", "mps")
_FIXED_OPTIONS = (
    *("preset", "optimizer", "batch_size", "lr", "seed"),
    *("rule", "cautious_decay", "state_bits", "max_grad_norm", "qk_clip"),
)


@dataclass(frozen=True)
class Preset:
    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    steps: int
    warmup_steps: int
    muon_lr: float
    adamw_lr: float

    def lr_for(self, rule: str) -> float:
        if rule in MATRIX_RULES:
            return self.muon_lr
        return self.adamw_lr / 4 if rule == "lion" else self.adamw_lr


PRESETS = {  # layers, heads, width, context, batch size, steps, warm-up steps
    "tiny": Preset(3, 4, 128, 64, 16, 500, 30, muon_lr=1e-2, adamw_lr=3e-3),
    "small": Preset(6, 6, 384, 256, 32, 1000, 60, muon_lr=4e-3, adamw_lr=1.5e-3),
    "medium": Preset(8, 8, 512, 512, 32, 1000, 80, muon_lr=3e-3, adamw_lr=1e-3),
    "gpt2": Preset(12, 12, 768, 1024, 16, 1000, 100, muon_lr=2e-3, adamw_lr=6e-4),
}


@dataclass(frozen=True)
class Settings:
    """Everything but the text that decides a run's course.

    A checkpoint stores these and not just the preset's name, so it outlives a retuned preset.
    The defaults are what a checkpoint of version 1 means, so they must not change.
    """

    preset: str
    layers: int
    heads: int
    width: int
    context: int
    batch_size: int
    optimizer: str
    lr: float
    warmup_steps: int
    weight_decay: float
    seed: int
    rule: str
    cautious_decay: bool = False
    state_bits: int = 32
    shard_state: bool = False
    max_grad_norm: float = 1.0
    qk_clip: float = math.inf

    def lr_at(self, step: int) -> float:
        """Linear warm-up, then inverse square root decay; `step` counts from 1.

        The run's length plays no part, so an extended run equals one that was longer all along.
        """
        return self.lr * min(step / self.warmup_steps, math.sqrt(self.warmup_steps / step))


@dataclass(frozen=True)
class Request:
    """The command's options. None means the default or, on resuming, the checkpoint's value."""

    text: Path | None = None
    steps: int | None = None
    optimizer: str | None = None
    preset: str | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int | None = None
    rule: str | None = None
    cautious_decay: bool | None = None
    state_bits: int | None = None
    shard_state: bool | None = None
    offload: str | None = None
    max_grad_norm: float | None = None
    qk_clip: float | None = None
    out: Path | None = None
    resume: bool = False
    save_every: float = 300.0
    device: str = "auto"
    sample: bool = True
    timeout: float = 600.0

    def __post_init__(self) -> None:
        _check_choice("--optimizer", self.optimizer, OPTIMIZERS)
        _check_choice("--preset", self.preset, tuple(PRESETS))
        _check_choice("--device", self.device, DEVICES)
        _check_choice("--rule", self.rule, RULES)
        _check_choice("--state-bits", self.state_bits, STATE_BITS)
        _check_choice("--offload", self.offload, OFFLOADS)
        _check_limit("--max-grad-norm", self.max_grad_norm, 1)
        _check_limit("--qk-clip", self.qk_clip, 100)
        _check_range("--steps", self.steps, 1, 10**9)
        _check_range("--batch-size", self.batch_size, 1, 2**16)
        _check_range("--seed", self.seed, 0, 2**32 - 1)
        if self.lr is not None and not 0 < self.lr <= 1e6:
            raise ValueError(f"--lr is {self.lr}; give a small positive number, such as 0.003")
        if not self.save_every >= 0:
            raise ValueError(f"--save-every is {self.save_every}; give 0 or more seconds")
        if not 0 < self.timeout < math.inf:
            raise ValueError(f"--timeout is {self.timeout}; give a positive number of seconds")
        if self.optimizer == "adamw":
            self._check_fits_torchs_adamw("use --rule adamw in its place")

    def new_settings(self) -> Settings:
        name = self.preset or "tiny"
        preset = PRESETS[name]
        optimizer = self.optimizer or "muon"
        rule = self.rule or optimizer
        return Settings(
            preset=name,
            layers=preset.layers,
            heads=preset.heads,
            width=preset.width,
            context=preset.context,
            batch_size=self.batch_size or preset.batch_size,
            optimizer=optimizer,
            lr=self.lr or preset.lr_for(rule),
            warmup_steps=preset.warmup_steps,
            weight_decay=0.1,
            seed=self.seed or 0,
            rule=rule,
            cautious_decay=self.cautious_decay or Settings.cautious_decay,
            state_bits=self.state_bits or Settings.state_bits,
            shard_state=self.shard_state or Settings.shard_state,
            max_grad_norm=self.max_grad_norm or Settings.max_grad_norm,
            qk_clip=self.qk_clip or Settings.qk_clip,
        )

    def resumed_settings(self, saved: Settings, checkpoint: Path) -> Settings:
        """Refuse an option that would make it another run. Where the state lives may change."""
        for name in _FIXED_OPTIONS:
            given, stored = getattr(self, name), getattr(saved, name)
            if given is not None and given != stored:
                flag = "--" + name.replace("_", "-")
                conflict = f"is {given}, but {checkpoint} was trained with {stored}"
                if given is True:
                    conflict = f"is given, but {checkpoint} was trained without it"
                raise ValueError(
                    f"{flag} {conflict}; leave {flag} out, or start a new run without --resume"
                )
        if saved.optimizer == "adamw":
            self._check_fits_torchs_adamw(f"{checkpoint} was trained with that, so leave it out")
        return saved if self.shard_state is None else replace(saved, shard_state=self.shard_state)

    def _check_fits_torchs_adamw(self, fix: str) -> None:
        if self.rule not in (None, "adamw"):
            raise ValueError(
                f"--rule {self.rule} and --optimizer adamw contradict each other; give one of them"
            )
        wanted = {
            "--cautious-decay": self.cautious_decay,
            "--state-bits": self.state_bits not in (None, 32),
            "--shard-state": self.shard_state,
            "--offload": self.offload,
        }
        if flag := next((flag for flag, given in wanted.items() if given), None):
            raise ValueError(f"--optimizer adamw is torch's own, which has no {flag}; {fix}")


def _check_limit(flag: str, value: float | None, usual: int) -> None:
    if value is not None and not value > 0:
        raise ValueError(
            f"{flag} is {value}; give a positive number, such as {usual}, or inf for no clipping"
        )


def _check_range(flag: str, value: int | None, lowest: int, highest: int) -> None:
    if value is not None and not lowest <= value <= highest:
        raise ValueError(f"{flag} is {value}; give a whole number from {lowest} to {highest}")


def _check_choice(flag: str, value: object, choices: tuple[object, ...]) -> None:
    if value is not None and value not in choices:
        raise ValueError(f"{flag} is {value!r}; choose one of {', '.join(map(str, choices))}")
