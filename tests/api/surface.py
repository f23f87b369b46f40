"""Describes the public API as data. To pin a deliberate addition:

python tests/api/surface.py > tests/api/current.json
"""

import dataclasses
import inspect
import json
import pkgutil
import re
import typing

import typer

import polarmesh
import polarmesh.comm
from polarmesh import cli
from polarmesh.doctor.checks import CHECKS
from polarmesh.doctor.findings import Finding, Status
from polarmesh.doctor.report import DoctorReport
from polarmesh.launch import Launch

# Types that users are handed, though they never name them.
RETURNED = {
    "Muon": {"Plan": "optim.planning.report:Plan", "PlanRow": "optim.planning.report:PlanRow"},
    "Sampler": {"Summary": "monitor.summary:Summary"},
}
# The dataclass that each command prints with --json.
PRINTED = {
    "polarmesh train": "train.run:Summary",
    "polarmesh report": "monitor.summary:Summary",
    "polarmesh bench ortho": "bench.muon.report:Report",
    "polarmesh bench step": "bench.muon.report:Report",
    "polarmesh bench comm": "bench.comm:CommReport",
    "polarmesh bench ddp": "bench.ddp:DdpReport",
    "polarmesh bench sampler": "bench.sampler:SamplerReport",
}
# The docs show these types only as something that users are handed, so anything may build them.
NEVER_BUILT = {
    "Communicator", "Plan", "PlanRow", "Summary", "comm.Handle", "comm.Probe", "rules.Context",
}  # fmt: skip
# Members that only polarmesh itself uses, and that no page for users shows.
INTERNAL = re.compile(
    r"rules\.\w+\.(accumulate|kernel_numbers|preview|selected|selects|shape_for)"
    r"|comm\.Probe\.require"
)
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def public_objects():
    """Every export, and every method and property that polarmesh gives it, by name."""
    found = {name: getattr(polarmesh, name) for name in polarmesh.__all__}
    for owner in RETURNED.keys() & found.keys():
        found |= {name: _resolve(home) for name, home in RETURNED[owner].items()}
    found |= {f"rules.{name}": getattr(found["rules"], name) for name in found["rules"].__all__}
    for name in polarmesh.comm.__all__:
        if name not in found:
            found[f"comm.{name}"] = getattr(polarmesh.comm, name)
    for name, value in list(found.items()):
        for base in reversed(getattr(value, "__mro__", ())):
            if not base.__module__.startswith("polarmesh"):
                continue
            for member, raw in vars(base).items():
                public = not member.startswith("_") or member in PROTOCOLS
                if public and (isinstance(raw, property) or inspect.isroutine(raw)):
                    found[f"{name}.{member}"] = getattr(value, member)
    return {name: found[name] for name in sorted(found) if not INTERNAL.fullmatch(name)}


def commands(command=None, name="polarmesh"):
    command = command or typer.main.get_command(cli.app)
    found = {name: command}
    for word, each in getattr(command, "commands", {}).items():
        found |= commands(each, f"{name} {word}")
    return found


def describe():
    """Sections of names, each with a list: parameters in order, or else an unordered set."""
    objects = public_objects()
    classes = {name: value for name, value in objects.items() if inspect.isclass(value)}
    called = {
        name: value
        for name, value in objects.items()
        if callable(value) and name not in NEVER_BUILT
        if not (name in classes and issubclass(value, BaseException))
    }
    members = {
        name: [field for field in _fields(value) if not INTERNAL.fullmatch(f"{name}.{field}")]
        + [key.rpartition(".")[2] for key in objects if _owner(key) == name]
        for name, value in classes.items()
    }
    return {
        "signatures": {name: _parameters(value) for name, value in called.items()},
        "members": members,
        "bases": {
            name: [base.__name__ for base in value.__mro__[1:] if _is_promised(base)]
            for name, value in classes.items()
        },
        "options": {name: _options(command) for name, command in commands().items()},
        "json": {
            name: _doctor_keys() if name == "polarmesh doctor" else _keys(_resolve(PRINTED[name]))
            for name, command in commands().items()
            if any("--json" in parameter.opts for parameter in command.params)
        },
    }


def _resolve(home):
    return pkgutil.resolve_name(f"polarmesh.{home}")


def _owner(name):
    return name.rpartition(".")[0]


def _is_promised(base):
    return issubclass(base, Exception) or base.__name__ in ("Optimizer", "Sequence")


def _fields(cls):
    return [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def _parameters(function):
    """As in the source, without annotations, and with "*" before the keyword-only ones."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        words.append(str(parameter.replace(annotation=parameter.empty)))
    return [re.sub(r" at 0x\w+", "", word) for word in words if word != "self"]


def _options(command):
    return [
        flag if parameter.required else f"{flag}={parameter.default!r}"
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
    ]


def _keys(hint, prefix=""):
    if not dataclasses.is_dataclass(hint):
        return [key for inner in typing.get_args(hint) for key in _keys(inner, prefix)]
    hints = typing.get_type_hints(hint)
    return [
        key
        for name in _fields(hint)
        for key in (prefix + name, *_keys(hints[name], f"{prefix}{name}."))
    ]


def _doctor_keys():
    report = DoctorReport(Launch(), dict.fromkeys(CHECKS, Finding(Status.OK, ""))).to_json()
    checks = report["checks"]
    fields = [f"checks.*.{field}" for field in checks["torch"]]
    return [*report, *(f"checks.{name}" for name in checks), *fields]


if __name__ == "__main__":
    # One name a line, so that a change reads well as a diff.
    sections = [
        f' "{title}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(items)}' for name, items in section.items())
        + "\n }"
        for title, section in describe().items()
    ]
    print("{\n" + ",\n".join(sections) + "\n}")
