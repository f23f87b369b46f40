"""`check=True`: the ranks compare what they are about to do before any data moves."""

import hashlib
from typing import NamedTuple

import torch

from polarmesh.comm.transport import RECEIVER_CHECK_TAG, SENDER_CHECK_TAG, Transport, complete
from polarmesh.errors import CommunicationError

_DESCRIPTION_BYTES = 256
_MODULUS = 2**63


class Disagreement(CommunicationError):
    """The ranks differ about a call. No data moved, so the communicator is still usable."""


class Call(NamedTuple):
    """One operation, as the user asked for it."""

    name: str
    dtype: torch.dtype | None = None
    shape: tuple[int, ...] = ()
    op: str | None = None
    root: int | None = None
    sent: list[int] | None = None
    """all_to_all's rows for each rank."""
    received: list[int] | None = None
    """all_to_all's rows from each rank; None while they are still to be found out."""

    def describe(self) -> str:
        """The part that must be the same on every rank."""
        if self.dtype is None:
            return f"{self.name}()"
        lengths = [str(length) for length in self.shape]
        if self.sent is not None:
            lengths[0] = "*"
        shape = f"{lengths[0]}," if len(lengths) == 1 else ", ".join(lengths)
        parts = [f"{self.dtype} of shape ({shape})"]
        if self.op is not None:
            parts.append(f"op={self.op!r}")
        if self.root is not None:
            parts.append(f"root={self.root}")
        if self.sent is not None and self.received is None:
            parts.append("recv_sizes=None")
        return f"{self.name}({', '.join(parts)})"


def agree(transport: Transport, call: Call) -> None:
    """Raise the same Disagreement on every rank unless all make the same call."""
    description = call.describe()
    # Sixteen bytes a rank settle the usual case; the details travel only to word an error.
    rows = transport.gather_integers([fingerprint(description), _imbalance(transport.rank, call)])
    if any(row[0] != rows[0][0] for row in rows):
        calls = by_rank(transport.gather(description), "called")
        raise Disagreement(f"the ranks disagree: {calls}")
    if sum(row[1] for row in rows) % _MODULUS:
        sizes = transport.gather_integers([*(call.sent or ()), *(call.received or ())])
        raise Disagreement(_describe_size_mismatch(sizes))


def agree_on_message(transport: Transport, call: Call, peer: int) -> None:
    """Raise the same Disagreement at both ends unless a send and its recv match."""
    description = f"{call.dtype} of shape {tuple(call.shape)}"
    if len(description) > _DESCRIPTION_BYTES:
        description = f"{description[: _DESCRIPTION_BYTES - 32]}... #{fingerprint(description)}"
    padded = bytearray(description.encode().ljust(_DESCRIPTION_BYTES))
    mine = torch.frombuffer(padded, dtype=torch.uint8).to(transport.device)
    theirs = torch.empty_like(mine)
    if call.name == "send":
        complete(transport.send(mine, peer, SENDER_CHECK_TAG, False))
        complete(transport.recv(theirs, peer, RECEIVER_CHECK_TAG, False))
    else:
        complete(transport.recv(theirs, peer, SENDER_CHECK_TAG, False))
        complete(transport.send(mine, peer, RECEIVER_CHECK_TAG, False))
    other = bytes(transport.to_host(theirs).tolist()).decode(errors="replace").rstrip()
    if other != description:
        ends = [(transport.rank, description), (peer, other)]
        (sender, sent), (receiver, expected) = ends if call.name == "send" else reversed(ends)
        raise Disagreement(
            f"send and recv disagree: rank {sender} sends {sent}, "
            f"but rank {receiver} expects {expected}"
        )


def fingerprint(value: object) -> int:
    """63 bits of `repr(value)` that are the same in every process, unlike `hash`."""
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest()) >> 1


def name_ranks(ranks: list[int]) -> str:
    """Returns a text such as "rank 1" or "ranks 0, 2-7"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(parts)}"


def by_rank(values: list[str], verb: str) -> str:
    """Returns a text such as "ranks 0, 2 called this; rank 1 called that"."""
    ranks_of: dict[str, list[int]] = {}
    for rank, value in enumerate(values):
        ranks_of.setdefault(value, []).append(rank)
    return "; ".join(f"{name_ranks(ranks)} {verb} {value}" for value, ranks in ranks_of.items())


def _imbalance(rank: int, call: Call) -> int:
    """A number whose sum over the ranks is 0 when each expects what the others send it."""
    if call.sent is None or call.received is None:
        return 0
    given = sum(fingerprint(f"{rank} {peer} {rows}") for peer, rows in enumerate(call.sent))
    taken = sum(fingerprint(f"{peer} {rank} {rows}") for peer, rows in enumerate(call.received))
    return (given - taken) % _MODULUS


def _describe_size_mismatch(sizes: list[list[int]]) -> str:
    ranks = range(len(sizes))
    faults = [
        f"rank {sender} sends {sent} rows to rank {receiver}, which expects {expected}"
        for sender in ranks
        for receiver in ranks
        if (sent := sizes[sender][receiver]) != (expected := sizes[receiver][len(sizes) + sender])
    ]
    return f"the ranks disagree about all_to_all's sizes: {'; '.join(faults[:8])}"
