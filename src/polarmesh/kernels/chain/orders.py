"""An order: the int32 words that describe a product, and once dispatched, one tile of it."""

import triton
import triton.language as tl

KIND = tl.constexpr(0)
LEFT = tl.constexpr(1)  # each matrix is given by its slot, among the X or the n x n matrices
RIGHT = tl.constexpr(2)
OUT = tl.constexpr(3)  # NONE to deliver the result to the entries
TWIN = tl.constexpr(4)  # NONE, or a second combination of the product and its two addends
ADDENDS = tl.constexpr(5)  # how many
ADDEND = tl.constexpr(6)  # three slots
APPLIES_BEFORE = tl.constexpr(9)
INPUTS = tl.constexpr(10)  # how many operands are the batch's input, whose norm may be a guess
ALIKE = tl.constexpr(11)  # 1 if the operands are one matrix
LENT = tl.constexpr(12)  # 1 if the first addend is the left operand
# The bits of fp32 numbers. The result is scale * (product + sum(weight * addend)) + identity * I.
SCALE = tl.constexpr(13)
IDENTITY = tl.constexpr(14)
WEIGHT = tl.constexpr(15)  # three
TWIN_SCALE = tl.constexpr(18)
TWIN_WEIGHT = tl.constexpr(19)  # two
# The dispatcher adds:
STEPS = tl.constexpr(21)  # along the sum; 0 when no tile is left
MATRIX = tl.constexpr(22)
ROW = tl.constexpr(23)  # in squares, of the first multiplier; the second has the row above
COL = tl.constexpr(24)
SQUARES = tl.constexpr(25)  # 1 if the second multiplier has nothing to do, else 2
LEFT_FORM = tl.constexpr(26)
RIGHT_FORM = tl.constexpr(27)
WIDTH = tl.constexpr(32)

NONE = tl.constexpr(-1)
# Kinds.
GRAM = tl.constexpr(0)
SYMMETRIC = tl.constexpr(1)
APPLY = tl.constexpr(2)
# Forms of an operand.
ALONG = tl.constexpr(0)  # an X whose rows run along the sum
ACROSS = tl.constexpr(1)
TRIANGLE = tl.constexpr(2)

MOST_PRODUCTS = tl.constexpr(32)
SIDE = tl.constexpr(128)
BOX = tl.constexpr(64)  # the side of what one copy moves, and the length of a step


@triton.jit(do_not_specialize=["count"])
def write_orders(
    orders: tl.tensor, counters: tl.tensor, count: tl.tensor, program: tl.constexpr
) -> None:
    """Store the products' words, and clear the ticket counter and the matrices' own."""
    for product in tl.static_range(len(program)):
        for word in tl.static_range(len(program[product])):
            tl.store(orders + product * WIDTH + word, program[product][word])
    for start in range(0, count + 1, 128):
        at = start + tl.arange(0, 128)
        tl.store(counters + at, 0, at <= count)
