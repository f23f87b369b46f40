"""Finds parameters by the name of a parameter or a module, which may have wildcards."""

import bisect
import difflib
import re
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase

from polarmesh.optim.routing.tree import without_wrappers


class NameIndex:
    """Built from each parameter's names. It answers with the parameters' positions."""

    def __init__(self, names: Iterable[Iterable[str]]) -> None:
        self._entries = sorted((name, k) for k, aliases in enumerate(names) for name in aliases)

    def require(
        self, pattern: object, what: str, problem: str = "matches no parameter"
    ) -> set[int]:
        """The matches of a pattern of the user's, which an error calls `what`."""
        if not isinstance(pattern, str):
            raise TypeError(f"{what} is no name; use a name from model.named_parameters()")
        if found := self.matches(pattern) or self.matches(without_wrappers(pattern)):
            return found
        names = [name for name, _ in self._entries]
        near = difflib.get_close_matches(pattern, names, n=1, cutoff=0.0)
        raise ValueError(
            f"{what} {problem}; use a name or a wildcard pattern from "
            f"model.named_parameters(), such as {', '.join(map(repr, near))}"
        )

    def matches(self, pattern: str) -> set[int]:
        """Only names that start as the pattern does are tried, so one for each layer is cheap."""
        start, entries = re.split(r"[*?[]", pattern)[0], self._entries
        # In sorted order "layer.1.weight" comes before "layer.1/", and "layer.10" after it.
        end = f"{start}/" if start == pattern else start + chr(sys.maxunicode)
        near = entries[bisect.bisect_left(entries, (start,)) : bisect.bisect_left(entries, (end,))]
        if start == pattern:
            return {k for name, k in near if name == pattern or name.startswith(f"{pattern}.")}
        forms = pattern, f"{pattern}.*"
        return {k for n, k in near if n == pattern or any(fnmatchcase(n, form) for form in forms)}
