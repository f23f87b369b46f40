"""The schedule "fast" for matrices that are small enough to test on a CPU."""

import contextlib
from dataclasses import replace
from unittest import mock

import polarmesh as pm
from polarmesh.ortho.planning import planner

RANK = 16
# Plans are cached by schedule, so this one must differ from the shipped one.
SMALL_FAST = replace(pm.Schedule.named("fast"), tolerance=0.1701)


@contextlib.contextmanager
def on_small_matrices():
    """Makes `SMALL_FAST` deflate with a rank of 16, from 96 rows and columns up."""
    deflated = planner._deflated

    def for_nothing(schedule, *arguments):
        if schedule != SMALL_FAST:
            return deflated(schedule, *arguments)
        with mock.patch.object(planner, "rank_for", return_value=RANK):
            found = deflated(schedule, *arguments)
        return found and replace(found, cost=1.0)

    with mock.patch.object(planner, "_deflated", for_nothing):
        yield SMALL_FAST
