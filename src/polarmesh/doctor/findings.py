"""What a check is told, and what it answers."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from polarmesh.errors import PolarmeshError
from polarmesh.launch import Launch

_PROBLEMS_SHOWN = 8


class Status(enum.StrEnum):
    """How a check ended."""

    OK = "ok"
    WARNING = "warning"  # it works, but probably not as the user intends
    UNAVAILABLE = "unavailable"  # optional, and absent or of no use on this machine
    BROKEN = "broken"  # required and absent, or installed and failing


@dataclass(frozen=True)
class Finding:
    """One check's answer. The fields are the keys of the command's JSON."""

    status: Status
    detail: str
    version: str | None = None
    path: str | None = None
    found_via: str | None = None
    failure: str | None = None  # the loader's kind of failure, or "crashed" or "timed_out"
    fix: str | None = None
    tried: tuple[str, ...] = ()
    data: dict[str, Any] | None = None  # what a check of several ranks measured

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Finding":
        restored = {"status": Status(fields["status"]), "tried": tuple(fields["tried"])}
        return cls(**{**fields, **restored})


@dataclass(frozen=True)
class CheckContext:
    """What every check is given: the command's options, and the findings so far."""

    launch: Launch
    backend: str  # for the checks of several ranks
    timeout: float  # for one check
    findings: dict[str, Finding] = field(default_factory=dict)  # of the checks so far

    @property
    def torch_works(self) -> bool:
        return "torch" in self.findings and self.findings["torch"].status is not Status.BROKEN


NOT_WITHOUT_TORCH = Finding(Status.UNAVAILABLE, "not checked, because torch does not work")


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, PolarmeshError) else f"{type(error).__name__}: {error}"


def shortened(lines: Sequence[str]) -> list[str]:
    """The first few, since a large job may have thousands."""
    surplus = len(lines) - _PROBLEMS_SHOWN
    return [*lines[:_PROBLEMS_SHOWN], *([f"and {surplus} more"] if surplus > 0 else [])]
