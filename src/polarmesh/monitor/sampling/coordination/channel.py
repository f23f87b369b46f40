"""Samplers that talk through a communicator."""

import json
import math
import secrets
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol, TypeVar

from polarmesh.errors import PolarmeshError
from polarmesh.monitor.notices import Notices, describe
from polarmesh.monitor.recording.recorder import Recorder
from polarmesh.monitor.sampling.coordination.base import Offer, Team

T = TypeVar("T")

# Up to this many bytes in all, every rank gets every rank's recording.
SHARED_BYTES = 32 * 2**20
_CLOCK_ROUNDS = 12
_DOUBLE = struct.Struct("<d")
_LENGTH = struct.Struct("<Q")


class Channel(Protocol):
    """The few collective calls that samplers need."""

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, which are equally long."""

    def pass_to_first(self, data: bytes, lengths: Sequence[int]) -> list[bytes]:
        """On rank 0, the other ranks' `data`, of these `lengths`; elsewhere nothing."""

    def meet(self) -> bool:
        """Wait for each rank to call this or `leave`. Returns whether none left."""

    def leave(self) -> None:
        """Let go without waiting, so that no rank waits for this one."""

    def close(self) -> None:
        """Let go, as every rank does."""


class ChannelTeam(Team):
    """Once the ranks lose each other, each goes on alone, with a warning."""

    def __init__(self, rank: int, size: int, connect: Callable[[], Channel]) -> None:
        super().__init__()
        self.rank, self.size, self.speaks_for_job = rank, size, rank == 0
        self._connect = connect
        self._channel: Channel | None = None
        self._notices = Notices()
        self._epoch = 0.0

    def share_out(self, offer: Offer, notices: Notices) -> Sequence[str]:
        """In whole_node mode, a device goes to the lowest rank of its host that sees it."""
        self._notices, self.run = notices, secrets.token_hex(8)
        self._epoch = time.time() - time.monotonic()
        if self.size == 1:
            return offer.uuids
        try:
            self._channel = self._connect()
        except Exception as error:
            self._lose(error)
        mine = asdict(offer) | {"run": self.run, "epoch": self._epoch}
        offers = self._together(lambda channel: _gather_json(channel, mine))
        if offers is None:
            self.run = None
            return offer.uuids
        if len(modes := {each["mode"] for each in offers}) > 1:
            self.close()
            raise ValueError(f"the ranks ask for different modes, {sorted(modes)}: give all one")
        self.run, self._epoch = offers[0]["run"], offers[0]["epoch"]
        if offer.mode == "per_rank":
            return offer.uuids
        lower = [each for each in offers[: self.rank] if each["host"] == offer.host]
        return [uuid for uuid in offer.uuids if not any(uuid in each["uuids"] for each in lower)]

    def clock_offset(self) -> float | None:
        """Measured against rank 0's steady clock, so that hosts need not agree on the date."""
        ahead = self._together(_first_rank_ahead)
        return None if ahead is None else self._epoch + ahead

    def confirm(self, error: Exception | None) -> None:
        """One rank's bad path is an error on all, or the others would wait for it at the end."""
        mine = None if error is None else describe(error)
        failures = self._together(lambda channel: _gather_json(channel, mine)) or []
        if error is not None or any(failures):
            self.close()
        super().confirm(error)
        for rank, failure in enumerate(failures):
            if failure:
                raise PolarmeshError(f"rank {rank} cannot record: {failure}")

    def part(self, failed: bool) -> None:
        """The others learn of a failure, but keep their samples and go on."""
        if failed:
            self._leave()
        elif self._together(lambda channel: channel.meet()) is False:
            self._lose("one of them left by an exception, or exited without stopping its sampler")

    def exchange(self, recorder: Recorder) -> Sequence[Path | bytes]:
        """Afterwards no summary needs another rank, so any rank may ask for one at any time."""
        return self._together(lambda channel: self._exchange(channel, recorder)) or []

    def close(self) -> None:
        """Release the channel, unless it was lost."""
        self._together(lambda channel: channel.close())
        self._channel = None

    def _exchange(self, channel: Channel, recorder: Recorder) -> Sequence[Path | bytes]:
        path = recorder.path
        try:
            data = recorder.to_bytes() if path is None else None
            size = len(data or b"") if path is None else path.stat().st_size
        except OSError:  # someone removed the file
            data, size = b"", 0
        sizes, paths = zip(*_gather_json(channel, [size, path and str(path)]), strict=True)
        if max(sizes) * self.size <= SHARED_BYTES:
            parts = _gather_any(channel, zlib.compress(data or _contents(recorder), 1))
            del parts[self.rank]
            return [part for part in map(zlib.decompress, parts) if part]
        # Files are read from where they lie, so that memory stays flat.
        lengths = [0 if there else size for size, there in zip(sizes, paths, strict=True)]
        others = [there for rank, there in enumerate(paths) if there and rank != self.rank]
        return [*channel.pass_to_first(data or b"", lengths), *map(Path, others)]

    def _together(self, step: Callable[[Channel], T]) -> T | None:
        if self._channel is None:
            return None
        try:
            return step(self._channel)
        except Exception as error:
            self._lose(error)
            return None
        except BaseException:
            self._leave()
            raise

    def _lose(self, cause: Exception | str) -> None:
        self._leave()
        cause = cause if isinstance(cause, str) else describe(cause)
        self._notices.warn(
            f"The sampler of rank {self.rank} lost the other ranks: {cause}. Its own samples are "
            "kept, and `polarmesh report` joins the files of all."
        )

    def _leave(self) -> None:
        channel, self._channel = self._channel, None
        try:
            if channel is not None:
                channel.leave()
        except Exception as error:  # which must not replace the one that is on its way
            self._notices.note(f"Rank {self.rank} could not take its leave: {describe(error)}.")


def _contents(recorder: Recorder) -> bytes:
    try:
        return recorder.to_bytes()
    except OSError:
        return b""


def _gather_any(channel: Channel, data: bytes) -> list[bytes]:
    lengths = [_LENGTH.unpack(part)[0] for part in channel.gather(_LENGTH.pack(len(data)))]
    parts = channel.gather(data.ljust(max(lengths), b"\0"))
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


def _gather_json(channel: Channel, value: object) -> list[Any]:
    return [json.loads(part) for part in _gather_any(channel, json.dumps(value).encode())]


def _first_rank_ahead(channel: Channel) -> float:
    """By how much rank 0's steady clock is ahead of this one's.

    Rank 0 reads its clock between two gathers: so after this rank entered the first, and before
    it left the second. Each round narrows the answer from both sides.
    """
    least, most = -math.inf, math.inf
    entered_before = -math.inf
    for _ in range(_CLOCK_ROUNDS):
        entered = time.monotonic()
        (theirs,) = _DOUBLE.unpack(channel.gather(_DOUBLE.pack(entered))[0])
        least, most = max(least, theirs - time.monotonic()), min(most, theirs - entered_before)
        entered_before = entered
    return 0.0 if least <= 0 <= most else (least + most) / 2  # ranks on one host share the clock
