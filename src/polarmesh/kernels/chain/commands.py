"""A command: the int32 words that describe a product, and once dispatched, one tile of it."""

import triton
import triton.language as tl

KIND = tl.constexpr(0)
LEFT = tl.constexpr(1)  # each matrix is given by its slot, among the X or the n x n matrices
RIGHT = tl.constexpr(2)
OUT = tl.constexpr(3)  # NONE to deliver the result to the entries
TWIN = tl.constexpr(4)  # NONE, or a second combination of the product and its two addends
ADDENDS = tl.constexpr(5)  # how many join the sum on the way; twins take theirs at the end
ADDEND = tl.constexpr(6)  # three slots
APPLIES_BEFORE = tl.constexpr(9)
INPUTS = tl.constexpr(10)  # how many operands are the batch's input, whose norm may be a guess
# The bits of fp32 numbers. The result is scale * (product + sum(weight * addend)) + identity * I.
SCALE = tl.constexpr(11)
IDENTITY = tl.constexpr(12)
WEIGHT = tl.constexpr(13)  # three
TWIN_SCALE = tl.constexpr(16)
TWIN_WEIGHT = tl.constexpr(17)  # two
OVERLAPS = tl.constexpr(19)  # 1 if it writes no slot that the product before it reads
# The dispatcher adds:
STEPS = tl.constexpr(20)  # along the sum; 0 when no tile is left
MATRIX = tl.constexpr(21)
ROW = tl.constexpr(22)  # in squares, of the first multiplier; the second has the row above
COL = tl.constexpr(23)
SQUARES = tl.constexpr(24)  # 1 if the second multiplier has nothing to do, else 2
WITHOUT_LEFT = tl.constexpr(25)  # which multiplier, if either, has the right operand as its left
LEFT_IS_TRIANGLE = tl.constexpr(26)
RIGHT_IS_TRIANGLE = tl.constexpr(27)
LEFT_TURN = tl.constexpr(28)  # two: the step from which the operand is stored across the sum
RIGHT_TURN = tl.constexpr(30)
COUNTER = tl.constexpr(31)  # the first of this matrix's counters for this product
WIDTH = tl.constexpr(32)

NONE = tl.constexpr(-1)
# Kinds.
GRAM = tl.constexpr(0)
SYMMETRIC = tl.constexpr(1)
APPLY = tl.constexpr(2)

# The last result crosses shared memory in fp16, so it goes scaled clear of the subnormals. No
# schedule gives more than 100.
LIFT = tl.constexpr(256.0)
MOST_PRODUCTS = tl.constexpr(32)
SIDE = tl.constexpr(128)
BOX = tl.constexpr(64)  # the side of what one copy moves, and the length of a step


@triton.jit(do_not_specialize=["length"])
def write_commands(
    commands: tl.tensor, counters: tl.tensor, length: tl.tensor, program: tl.constexpr
) -> None:
    """Store the products' words, and clear the `length` counters."""
    for product in tl.static_range(len(program)):
        for word in tl.static_range(len(program[product])):
            tl.store(commands + product * WIDTH + word, program[product][word])
    for start in range(0, length, 128):
        at = start + tl.arange(0, 128)
        tl.store(counters + at, 0, at < length)
