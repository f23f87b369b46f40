"""What every command shares when it prints."""

import json
import math
from collections.abc import Mapping
from typing import Annotated

import typer
from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead.")]


def console(*, stderr: bool = False) -> Console:
    """A console that prints users' text as it is, never as markup or emoji codes."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(result: Mapping[str, object]) -> None:
    """Print one strict JSON object: NaN and infinity become null."""
    print(json.dumps(_finite(result), indent=2), flush=True)


def _finite(value: object) -> object:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value
