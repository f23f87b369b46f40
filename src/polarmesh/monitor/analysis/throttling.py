"""When each cause held a device's clocks down."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from polarmesh.monitor.analysis.figures import Spell, Throttling
from polarmesh.monitor.analysis.signals import Signal
from polarmesh.monitor.analysis.spans import Spans

_MOST_SPELLS = 3


def spells_of(causes: Signal, place: int, spans: Spans) -> Iterator[Spell]:
    """Each unbroken run of the readings within `spans` whose cause has this place."""
    held = (causes.values == place) & spans.holds(causes.times)
    if not held.any():
        return
    continues = held[:-1] & held[1:] & causes.linked
    firsts = np.flatnonzero(held & ~np.append(False, continues))
    lasts = np.flatnonzero(held & ~np.append(continues, False))
    # A reading tells of the time since the one before it.
    source, starts, ends = spans.clip(causes.times[np.maximum(firsts - 1, 0)], causes.times[lasts])
    integral = replace(causes, values=held.astype(float)).steps()
    seconds = np.bincount(source, integral.between(starts, ends)[0], len(firsts))
    columns = causes.times[firsts], causes.times[lasts], seconds
    for first, last, length in zip(*(column.tolist() for column in columns), strict=True):
        if length:
            yield Spell(first, last, length)


def joined(cause: str, known: Throttling | None, spells: list[Spell]) -> Throttling:
    """What is `known` of a cause, with further spells. Only the longest few are kept."""
    known = known or Throttling(cause, spells[0].from_seconds, 0.0, spells[0].to_seconds, 0, [])
    longest = sorted([*known.longest_spells, *spells], key=lambda spell: -spell.seconds)
    return Throttling(
        cause,
        from_seconds=min(known.from_seconds, spells[0].from_seconds),
        seconds=known.seconds + sum(spell.seconds for spell in spells),
        to_seconds=max(known.to_seconds, spells[-1].to_seconds),
        spells=known.spells + len(spells),
        longest_spells=sorted(longest[:_MOST_SPELLS], key=lambda spell: spell.from_seconds),
    )
