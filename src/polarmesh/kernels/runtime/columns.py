"""The columns of the tables that the kernels share with their torch twins. No Triton here.

A *row* is what takes or skips a step as one: a matrix, or a tensor under an elementwise rule.
"""

# Sums: float64, for each row. Ranks that share a row add theirs up.
PRESENT = 0  # not 0 if some rank has a gradient
MUST_SKIP = 1  # not 0 if a rank lacks the gradient, or finds it or the direction not finite
GRAD_NONZERO = 2  # not 0 unless the gradient is all zeros
GRADIENT = 3  # the gradient's squares
DIRECTION = 4  # three: the direction's squares, and two terms that each executor explains
SUMS_WIDTH = 8

# Decisions: float64, for each row, worked out on the device from its sums.
LIVE = 0  # 1 if it takes this step
DECAY = 1  # what multiplies the weights
STEP_SIZE = 2  # what multiplies the update
FACTOR = 3  # for a matrix, the root of its normaliser; otherwise the rule's own
FLOOR = 4  # the least that the direction's norm counts as: `eps` without a gradient, else 0
HUGE = 5  # 1 if the gradient is so large that a finite momentum might overflow
ROUNDINGS = 6  # for narrow state, the parameter's count of steps, by which it is rounded
DECISION_WIDTH = 7

WHOLE_MATRIX = 2
"""In place of an axis, for a rule that rescales by one sum for each matrix."""

# Statistics: fp32, for each parameter. The squares of its change, then those of its weights, each
# spread over this many slots so that atomic additions do not queue up.
STATS_SLOTS = 256
