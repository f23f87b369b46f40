"""The public API is what current.json says, and keeps all that a release has promised."""

import inspect
import json
import pkgutil
from pathlib import Path

import pytest
from api import surface

HERE = Path(__file__).parent


def is_optional(parameter):
    return "=" in parameter or parameter.startswith("*")


def accepts_every_call(new, old):
    """Whether each call that fits the signature `old` fits `new`, and means the same."""

    def positional(words):
        return words[: next((i for i, word in enumerate(words) if word[0] == "*"), len(words))]

    return (
        positional(new)[: len(positional(old))] == positional(old)
        and set(old) - {"*"} <= set(new)
        and all(map(is_optional, set(new) - set(old)))
    )


def broken_promises(new, old):
    def kept(section, now, then):
        if section == "signatures":
            return accepts_every_call(now, then)
        newly_required = section == "options" and not all(map(is_optional, set(now) - set(then)))
        return set(then) <= set(now) and not newly_required

    return [
        f"{section} of {name}: {then} became {new[section].get(name)}"
        for section, names in old.items()
        for name, then in names.items()
        if name not in new[section] or not kept(section, new[section][name], then)
    ]


def test_the_api_is_the_pinned_one():
    assert surface.describe() == json.loads((HERE / "current.json").read_text()), surface.__doc__


@pytest.mark.parametrize("release", ["released", "released/c2c2e43"])
def test_programs_written_for_a_release_still_fit(release):
    released = json.loads((HERE / release / "api.json").read_text())
    # CHANGELOG.md has this change, with its upgrade step.
    muon = released["signatures"]["Muon"]
    muon[muon.index("schedule='default'")] = "schedule='fast'"
    assert broken_promises(surface.describe(), released) == []


@pytest.mark.parametrize(
    "path",
    [
        "polarmesh.optim.muon:Muon",
        "polarmesh.optim.cut:Cut",
        "polarmesh.optim.groups:_Group",
        "polarmesh.optim.learning_rates:SharedRates",
        "polarmesh.optim.routing.api:Decisions",
        "polarmesh.optim.state.rule_changes:StateRules",
        "polarmesh.ortho.schedule:Schedule",
        "polarmesh.ortho.regenerate:main",
        "polarmesh.monitor.loading:load",
        "polarmesh.monitor.summary:summarize",
        "polarmesh.comm:probe",
    ],
)
def test_paths_that_released_docs_or_pickles_use(path):
    assert callable(pkgutil.resolve_name(path))


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("x lr=1 * out=None", True),
        ("x lr=1 eps=0 * fast=False out=None", True),
        ("x lr=1 out=None", True),
        ("x eps=0 lr=1 * out=None", False),
        ("x lr=2 * out=None", False),
        ("x * lr=1 out=None", False),
        ("x lr=1", False),
        ("x lr=1 * out=None comm", False),
    ],
)
def test_what_counts_as_the_same_signature(new, fits):
    assert accepts_every_call(new.split(), ["x", "lr=1", "*", "out=None"]) == fits


def test_every_public_name_has_a_docstring():
    def has_one(value):
        made_up = inspect.isclass(value) and (value.__doc__ or "").startswith(f"{value.__name__}(")
        return bool(value.__doc__) and not made_up  # a dataclass writes its own

    named = {name: value for name, value in surface.public_objects().items() if "__" not in name}
    assert [name for name, value in named.items() if not has_one(value)] == []


def test_every_command_and_option_has_help():
    commands = surface.commands()
    assert [name for name, command in commands.items() if not command.help] == []
    options = [(name, each) for name, command in commands.items() for each in command.params]
    assert [(name, option.name) for name, option in options if not option.help] == []
