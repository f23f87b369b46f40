"""What the optimizer decided for each parameter, as plain data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import overload

from polarmesh.comm.agreement import name_ranks


@dataclass(frozen=True)
class PlanRow:
    """What updates one parameter, as which matrices, where and why."""

    name: str
    shape: tuple[int, ...]
    algorithm: str
    """The rule's name."""
    matrices: tuple[tuple[int, int], ...]
    """The (outputs, inputs) of each matrix that Muon orthogonalises."""
    reason: str
    owner: int | None = None
    """The rank that orthogonalises its first matrix; None if no one rank does."""
    owners: tuple[int | None, ...] = ()
    """For a parameter that ranks share, each matrix's owner; None on the Gram path."""
    role: str | None = None
    """What it does in the model, such as "attention"; None if `for_model` did not route it."""
    guess: bool = False
    """Whether the evidence for its role or its matrices was weak."""
    state_bytes: int = 0
    """The size of its state on this rank."""
    lr: float = 0.0
    """Its learning rate at present, with `lr_scale` and without the factor of `adjust_lr_fn`."""
    weight_decay: float = 0.0
    """0 under a rule that does not decay."""


@dataclass(frozen=True, repr=False)
class Plan(Sequence[PlanRow]):
    """A row for each parameter. It prints as a table."""

    rows: tuple[PlanRow, ...]
    state_bytes: Mapping[int, int] = field(default_factory=dict, hash=False)
    """The size of the state on each rank, once every trainable parameter has stepped."""
    device_bytes: int = 0
    """Of this rank's state and gradients that stay on the parameters' device."""
    host_bytes: int = 0
    """Of those that `offload` keeps in host memory."""

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[PlanRow]:
        return iter(self.rows)

    @overload
    def __getitem__(self, index: int | str) -> PlanRow: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[PlanRow]: ...
    def __getitem__(self, index: int | str | slice) -> PlanRow | Sequence[PlanRow]:
        """A row by position or by the parameter's name."""
        if isinstance(index, str):
            return {row.name: row for row in self.rows}[index]
        return self.rows[index]

    def __repr__(self) -> str:
        lines = [
            ("name", "shape", "algorithm", "role", "lr", "decay", "matrices", "owner", "reason")
        ]
        for row in self.rows:
            counts = Counter(row.matrices).items()
            matrices = ", ".join(f"{count} of {_sides(shape)}" for shape, count in counts)
            what = row.name, _sides(row.shape), row.algorithm, row.role or ""
            how = f"{row.lr:.3g}", f"{row.weight_decay:.3g}", matrices, _owners(row.owners)
            lines.append((*what, *how, row.reason + " (a guess)" * row.guess))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        table.append(_state_line(self.state_bytes))
        if self.host_bytes:
            places = f"{self.device_bytes:,} on the device, {self.host_bytes:,} on the host"
            table.append(f"this rank's state and gradients, in bytes: {places}")
        return "\n".join(table)


def _state_line(state_bytes: Mapping[int, int]) -> str:
    if len(state_bytes) < 2:
        return f"state: {sum(state_bytes.values()):,} bytes"
    if len(state_bytes) > 8:
        least, most = min(state_bytes.values()), max(state_bytes.values())
        return f"state: {least:,} to {most:,} bytes on each of {len(state_bytes)} ranks"
    return f"state, in bytes: {'; '.join(f'{n:,} on rank {r}' for r, n in state_bytes.items())}"


def _owners(owners: Sequence[int | None]) -> str:
    ranks = sorted({owner for owner in owners if owner is not None})
    names = [name_ranks(ranks).partition(" ")[2]] if ranks else []
    return ", ".join(names + ["all (Gram)"] * (None in owners)) or "all"


def _sides(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"
