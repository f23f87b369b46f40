"""Parses YAML into dicts, lists and strings, within bounds that a hostile file cannot stretch.

Scalars stay as they were written, so an event called `no` or `1e3` keeps its name, and tags have
no effect. PyYAML's parser finds the encoding: UTF-8 or UTF-16, by the byte-order mark.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from polarmesh.monitor.recording.model import RecordingError

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))
_DEEPEST = 16
# Samples lie deeper, so another program's big file, such as a trace, is refused at its start.
_MOST_ITEMS_NEAR_THE_TOP = 10_000
# Aliases may add this much to a file: a fixed allowance, and so many times its own size.
_ALIAS_ALLOWANCE = 100_000
_ALIAS_FACTOR = 16


class Quoted(str):
    """A scalar in quotes: text, even if it looks like a number."""

    __slots__ = ()


def documents(path: Path) -> Iterator[Any]:
    """Each document of the file. A null is None."""
    with path.open("rb") as file:
        try:
            yield from _Builder(path).documents(yaml.parse(file, Loader=_LOADER))
        except yaml.reader.ReaderError as error:
            raise RecordingError(
                f"{path} is neither a polarmesh recording nor text ({error.reason} at byte "
                f"{error.position:,}); if it is a YAML file from hws, save it as UTF-8"
            ) from error
        except yaml.MarkedYAMLError as error:
            line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise RecordingError(
                f"{path} is damaged, cut short or not YAML: {error.problem}{line}; "
                "name a recording's directory or a whole YAML file from hws"
            ) from error


class _Builder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._written = self._aliased = 0

    def documents(self, events: Iterator[Any]) -> Iterator[Any]:
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors.clear()
                yield self._node(next(events), events, 0)

    def _node(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor)
        before, line = self._written + self._aliased, event.start_mark.line + 1
        node: Any
        if isinstance(event, yaml.ScalarEvent):
            self._written += 1 + len(event.value) // 16
            if event.style:
                node = Quoted(event.value)
            else:
                node = None if event.value in _NULLS else event.value
        else:
            if depth >= _DEEPEST:
                raise self._refusal("it nests too deeply")
            self._written += 1
            node = []
            while not isinstance(inner := next(events), yaml.CollectionEndEvent):
                node.append(self._node(inner, events, depth + 1))
                if depth <= 1 and len(node) > _MOST_ITEMS_NEAR_THE_TOP:
                    raise self._refusal(f"hws's layout has nothing as long as that in line {line}")
            if isinstance(event, yaml.MappingStartEvent):
                node = self._mapping(node[::2], node[1::2], line)
        if event.anchor is not None:
            self._anchors[event.anchor] = node, self._written + self._aliased - before
        return node

    def _mapping(self, keys: list[Any], values: list[Any], line: int) -> dict[str, Any]:
        mapping = {}
        for key, value in zip(keys, values, strict=True):
            if not isinstance(key, str):
                raise self._refusal(f"the mapping from line {line} has a key that is not a name")
            # Keeping either one would silently drop a device whose `---` line was lost.
            if key in mapping and key != "<<":
                raise self._refusal(f"the mapping from line {line} has the key {key[:40]!r} twice")
            mapping[str(key)] = value
        merged = mapping.pop("<<", [])
        for base in merged if isinstance(merged, list) else [merged]:
            if isinstance(base, dict):
                mapping = base | mapping
        return mapping

    def _alias(self, anchor: Any) -> Any:
        if anchor not in self._anchors:
            raise self._refusal(f"the alias {anchor[:40]!r} refers to itself or to nothing")
        node, size = self._anchors[anchor]
        self._aliased += size
        if self._aliased > _ALIAS_ALLOWANCE + _ALIAS_FACTOR * self._written:
            raise self._refusal("its aliases expand to far more than the file (an alias bomb)")
        return node

    def _refusal(self, reason: str) -> RecordingError:
        return RecordingError(
            f"{self._path} is refused: {reason}; name a YAML file as hws or polarmesh wrote it"
        )
