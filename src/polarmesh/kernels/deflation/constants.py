"""The numbers that the kernels and their torch twins share. This file does not import Triton."""

HASH = 0x2545F491, 0x1B873593, 0x2C1B3C6D, 0x297A2D39
"""Odd multipliers: of the row, of the column, and of the two rounds that mix their sum."""

SHIFTS = 16
"""How many values of c the bound tries, evenly spread from 0 up."""

MARGIN = 2.0**-9
"""Of the norm of R^2, for its rounding to fp16 and for the rounding of the sums."""

ROOM = 2.5
"""The bound is at least this many times a weighted mean of the largest eigenvalues.

Where a few of them stand out, a tight bound would let their rounding swamp the small ones.
"""
