"""Samplers that talk through a communicator."""

import contextlib
import json
import math
import secrets
import struct
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from polarmesh.errors import PolarmeshError
from polarmesh.monitor.notices import Notices, describe
from polarmesh.monitor.recording.recorder import Recorder
from polarmesh.monitor.sampling.coordination.base import Coordinator
from polarmesh.monitor.sampling.coordination.communicator import Channel

T = TypeVar("T")

# Up to this many bytes in all, every rank gets every rank's recording.
SHARED_BYTES = 32 * 2**20
_CLOCK_ROUNDS = 12
_DOUBLE = struct.Struct("<d")


class ChannelCoordinator(Coordinator):
    """Coordinates over a channel. If the ranks lose each other, each warns and goes on alone."""

    def __init__(self, rank: int, size: int, connect: Callable[[], Channel]) -> None:
        super().__init__()
        self.rank, self.size, self.is_root = rank, size, rank == 0
        self._connect = connect
        self._channel: Channel | None = None
        self._notices = Notices()
        self._epoch = 0.0

    def assign(self, host: str, mode: str, uuids: list[str], notices: Notices) -> list[str]:
        """In whole_node mode, a device goes to the lowest rank of its host that sees it."""
        self._notices, self.run = notices, secrets.token_hex(8)
        self._epoch = time.time() - time.monotonic()
        if self.size == 1:
            self.is_first_on_host = True
            return uuids
        try:
            self._channel = self._connect()
        except Exception as error:
            self._lose(error)
        mine = {"host": host, "mode": mode, "uuids": uuids, "run": self.run, "epoch": self._epoch}
        ranks = self._together(lambda channel: _gather_json(channel, mine))
        if ranks is None:
            self.run = None
            return uuids
        if len(modes := {each["mode"] for each in ranks}) > 1:
            self.close()
            raise ValueError(f"the ranks ask for different modes, {sorted(modes)}: give all one")
        self.run, self._epoch = ranks[0]["run"], ranks[0]["epoch"]
        lower = [each for each in ranks[: self.rank] if each["host"] == host]
        self.is_first_on_host = not lower
        if mode == "per_rank":
            return uuids
        return [uuid for uuid in uuids if not any(uuid in each["uuids"] for each in lower)]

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
        for rank, failure in enumerate(failures):
            if failure and error is None:
                raise PolarmeshError(f"rank {rank} cannot record: {failure}")

    def finish(self, failed: bool) -> None:
        """The others learn of a failure, but keep their samples and go on."""
        if failed:
            self._leave()
        elif self._together(lambda channel: channel.barrier()) is False:
            self._lose("one of them left by an exception, or exited without stopping its sampler")

    def exchange(self, recorder: Recorder) -> Sequence[Path | bytes]:
        """Afterwards no summary needs another rank, so any rank may ask for one at any time."""
        return self._together(lambda channel: self._exchange(channel, recorder)) or []

    def close(self) -> None:
        """Release the channel, unless it was lost."""
        self._together(lambda channel: channel.close())
        self._channel = None

    def _exchange(self, channel: Channel, recorder: Recorder) -> Sequence[Path | bytes]:
        path, data, size = recorder.path, b"", 0
        with contextlib.suppress(OSError):  # someone removed the file
            size = len(data := recorder.to_bytes()) if path is None else path.stat().st_size
        sizes, paths = zip(*_gather_json(channel, [size, path and str(path)]), strict=True)
        if max(sizes) * self.size <= SHARED_BYTES:
            with contextlib.suppress(OSError):
                data = data or recorder.to_bytes()
            parts = _gather_any(channel, zlib.compress(data, 1))
            del parts[self.rank]
            return [part for part in map(zlib.decompress, parts) if part]
        # Files are read from where they lie, so that memory stays flat.
        files = [Path(there) for rank, there in enumerate(paths) if there and rank != self.rank]
        if self.rank:
            if data:
                channel.send(data)
            return files
        senders = [rank for rank in range(1, self.size) if sizes[rank] and not paths[rank]]
        return [*(channel.receive(sizes[rank], rank) for rank in senders), *files]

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
            self._notices.note(f"Rank {self.rank} could not leave in order: {describe(error)}.")


def _gather_any(channel: Channel, data: bytes) -> list[bytes]:
    lengths = list(map(int, channel.gather(b"%20d" % len(data))))
    parts = channel.gather(data.ljust(max(lengths)))
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


def _gather_json(channel: Channel, value: object) -> list[Any]:
    return [json.loads(part) for part in _gather_any(channel, json.dumps(value).encode())]


def _first_rank_ahead(channel: Channel) -> float:
    """Returns how far rank 0's steady clock is ahead of this rank's.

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
