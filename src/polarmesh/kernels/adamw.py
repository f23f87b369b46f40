"""AdamW over many parameters in three launches. A parameter with a non-finite gradient skips."""

import triton
import triton.language as tl

from polarmesh.kernels.runtime import table


@triton.jit
def _locate(
    entries: tl.tensor, blocks: tl.tensor, block: tl.constexpr, aligned: tl.constexpr
) -> tl.tuple:
    """This program's parameter, and its elements."""
    index, entry, first = table.locate_block(entries, blocks, block)
    offsets = first + tl.arange(0, block)
    elements = tl.load(entry + table.ELEMENTS)
    if aligned:
        elements = tl.multiple_of(elements, 8)
    return index, entry, offsets, offsets < elements


@triton.jit
def inspect(
    entries: tl.tensor,
    blocks: tl.tensor,
    flags: tl.tensor,
    dtype: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Flag the parameters whose gradient is not finite, unless the ranks have already agreed."""
    index, entry, offsets, mask = _locate(entries, blocks, block, aligned)
    mask &= (tl.load(entry + table.SOURCE) != 0) & (tl.load(entry + table.VETO) == 0)
    gradient = tl.load(
        table.pointer(entry, table.SOURCE, dtype, aligned) + offsets, mask, other=0.0
    )
    if tl.min((tl.abs(gradient.to(tl.float32)) < float("inf")).to(tl.int32)) == 0:
        tl.store(flags + index, 1)


@triton.jit
def advance(entries: tl.tensor, settings: tl.tensor, flags: tl.tensor, verdicts: tl.tensor) -> None:
    """Count each parameter's step, write its verdict, and clear its flag."""
    index = tl.program_id(0)
    entry = entries + index * table.ENTRY_WIDTH
    own = table.settings_of(entry, settings)
    finite = tl.atomic_xchg(flags + index, 0) == 0
    if tl.load(entry + table.VETO) != 0:
        finite = tl.load(table.pointer(entry, table.VETO, tl.float32, False)) == 0
    live = table.decide(entry, own, finite)
    counter = table.pointer(entry, table.STEP, tl.float32, False)
    step = tl.atomic_add(counter, 1.0, mask=live).to(tl.float64) + 1.0
    first = 1.0 - tl.exp(step * tl.log(tl.load(own + table.ADAMW_BETA1)))
    second = 1.0 - tl.exp(step * tl.log(tl.load(own + table.ADAMW_BETA2)))
    lr = tl.load(own + table.LR)
    verdict = verdicts + index * table.VERDICT_WIDTH
    tl.store(verdict + table.LIVE, live)
    tl.store(verdict + table.DECAY, 1.0 - lr * tl.load(own + table.WEIGHT_DECAY))
    tl.store(verdict + table.STEP_SIZE, lr / first)
    tl.store(verdict + table.FACTOR, 1.0 / tl.sqrt(second))


@triton.jit
def update(
    entries: tl.tensor,
    settings: tl.tensor,
    blocks: tl.tensor,
    verdicts: tl.tensor,
    dtype: tl.constexpr,
    target_dtype: tl.constexpr,
    aligned: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index, entry, offsets, mask = _locate(entries, blocks, block, aligned)
    own = table.settings_of(entry, settings)
    verdict = verdicts + index * table.VERDICT_WIDTH
    mask &= table.is_live(verdict)
    beta1, beta2 = tl.load(own + table.ADAMW_BETA1), tl.load(own + table.ADAMW_BETA2)

    gradient = tl.load(table.pointer(entry, table.SOURCE, dtype, aligned) + offsets, mask)
    gradient = gradient.to(tl.float32) * (1.0 / tl.load(own + table.LOSS_SCALE).to(tl.float32))
    means = table.pointer(entry, table.MOMENTUM, tl.float32, aligned) + offsets
    variances = table.pointer(entry, table.VARIANCE, tl.float32, aligned) + offsets
    mean, variance = tl.load(means, mask), tl.load(variances, mask)
    mean += (1.0 - beta1).to(tl.float32) * (gradient - mean)
    variance = beta2.to(tl.float32) * variance + (1.0 - beta2).to(tl.float32) * gradient * gradient
    tl.store(means, mean, mask)
    tl.store(variances, variance, mask)

    spread = tl.sqrt_rn(variance) * tl.load(verdict + table.FACTOR)
    change = tl.div_rn(mean, spread + tl.load(own + table.ADAMW_EPS).to(tl.float32))
    change *= tl.load(verdict + table.STEP_SIZE)
    decay = tl.load(verdict + table.DECAY)
    table.descend(entry, offsets, mask, decay, change, target_dtype, aligned)
