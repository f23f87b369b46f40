"""Writes the Triton function for a formula, which the passes over memory then inline."""

import functools
import hashlib
import linecache
from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table
from polarmesh.kernels.runtime.formulas import Formula
from polarmesh.kernels.runtime.narrow import Kind
from polarmesh.kernels.update import encodings, step

# Every value is fp32, and a mask is 0 or 1. Division and roots round as torch's do.
_EXPRESSIONS = {
    "argument": "argument",
    "weights": "step.weights_beside(entry, offsets, mask, access)",
    "lr": "tl.load(numbers + table.LR).to(tl.float32)",
    "factor": "tl.load(entry + table.SHAPE_FACTOR).to(tl.float64, bitcast=True).to(tl.float32)",
    "number": "tl.load(numbers + table.FORMULA + {0}).to(tl.float32)",
    "constant": "tl.full((), {0}, tl.float32)",
    "add": "v{0} + v{1}",
    "sub": "v{0} - v{1}",
    "mul": "v{0} * v{1}",
    "div": "tl.div_rn(v{0}, v{1})",
    "abs": "tl.abs(v{0})",
    "sqrt": "tl.sqrt_rn(v{0})",
    "exp": "tl.exp(v{0})",
    "log": "tl.log(v{0})",
    "maximum": "tl.maximum(v{0}, v{1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum(v{0}, v{1}, tl.PropagateNan.ALL)",
    "lt": "(v{0} < v{1}).to(tl.float32)",
    "le": "(v{0} <= v{1}).to(tl.float32)",
    "eq": "(v{0} == v{1}).to(tl.float32)",
    "where": "tl.where(v{0} != 0, v{1}, v{2})",
}


@functools.cache
def stage_function(formula: Formula, kinds: tuple[Kind, ...], access: table.Access) -> Any:
    """A function of (argument, entry, numbers, offsets, mask, saving), which is 0 outside `mask`.

    It writes the state where `saving` is true, unless that is None. `kinds` and `access` say how
    the state is stored, and `access.weights` how the weights are.
    """
    # Triton finds compiled kernels by their text, so the name has to stand for `access` too.
    name = "stage_" + hashlib.sha256(repr((formula, kinds, access)).encode()).hexdigest()[:16]
    lines = [f"def {name}(argument, entry, numbers, offsets, mask, saving):\n"]
    lines += (f"    {line}\n" for line in _body(formula, kinds))
    # Triton reads a function's source through `inspect`, which looks here.
    path = f"<polarmesh {name}>"
    linecache.cache[path] = sum(map(len, lines)), None, lines, path
    scope = {"__name__": __name__, "tl": tl, "table": table, "encodings": encodings, "step": step}
    scope["ACCESS"] = tl.constexpr(access)
    exec(compile("".join(lines), path, "exec"), scope)
    return triton.jit(scope[name])


def _body(formula: Formula, kinds: tuple[Kind, ...]) -> Iterator[str]:
    yield "access: tl.constexpr = ACCESS.value"
    for index, (name, operands) in enumerate(formula.operations):
        if name == "state":
            stored = f"access, {kinds[operands[0]]!r}, slot={operands[0]}"
            yield f"v{index} = encodings.load_state(entry, offsets, mask, {stored})"
        else:
            yield f"v{index} = {_EXPRESSIONS[name].format(*operands)}"
    for slot, index in formula.stores:
        stored = f"tl.where(mask, v{index}, 0.0), access, {kinds[slot]!r}, slot={slot}"
        yield "if saving is not None:"
        yield f"    encodings.store_state(entry, offsets, saving, {stored})"
    yield f"return tl.where(mask, v{formula.result}, 0.0)"
