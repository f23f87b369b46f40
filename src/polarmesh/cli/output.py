"""What every command shares when it prints."""

import json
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
    finite = json.loads(json.dumps(dict(result)), parse_constant=lambda name: None)
    print(json.dumps(finite, indent=2), flush=True)
