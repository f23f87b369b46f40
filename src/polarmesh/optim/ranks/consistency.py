"""Keeps the ranks on one plan, without making a steady step wait for the GPU.

Every step starts with a *header*: one small all-reduce whose size never changes. It says whether
the ranks' plans and options are the same, and whether any asks for a new plan. If all ask, they
wait and make one. Otherwise the step runs the agreed plan's collectives, whatever has changed, and
a difference stops every update on the device. The host reads the header at the next step.

On the host's own back ends, reading it costs nothing, so that happens at once.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polarmesh.comm import Communicator
from polarmesh.comm.agreement import fingerprint
from polarmesh.comm.control import await_peers, control_device, gather_json
from polarmesh.errors import CommunicationError
from polarmesh.optim.planning.placement import Layout
from polarmesh.optim.rules import is_data
from polarmesh.optim.rules.base import Settings
from polarmesh.optim.tensors.transfers import Download, upload

# The header has each word and its negative, so that a maximum gives the extremes. The words from
# _RANK on have a digest of them all in their upper half, so each extreme is one rank's whole text.
_PLAN, _OPTIONS, _RATES, _OVERFLOWED, _WROTE, _ASKS, _RANK, _CHANGE = range(8)
_TEXT, _WORDS = 262, 1024
_PLANS_DIFFER = (
    "the ranks' Muon plans differ: {}. Build the same model and optimizer on every rank, on the "
    "same kind of processor"
)
_OPTIONS_DIFFER = (
    "the ranks' Muon options differ: {}. Set them, and step any scheduler, alike on every rank"
)
_SOME_WROTE = (
    "only some ranks wrote to their weights before the last step. With shard_state the owners' "
    "weights have replaced them, and that step made no update. Change the weights on every rank, "
    "or work on a copy of the model"
)


class PlanRequest(NamedTuple):
    """What a rank would like the plan to be. Parameters are given by their place in the layout."""

    chosen: frozenset[int]
    """The optional ones that take part."""
    gradients: Mapping[int, int]
    """A code for the placements of each gradient that is placed unlike its weights."""


class Agreement(NamedTuple):
    """The layout and the request by which all ranks plan, until they agree afresh."""

    fingerprint: int
    lines: Sequence[str]
    comms: Sequence[Communicator]
    request: PlanRequest


class Consistency:
    """One device's agreement with the other ranks, and the header that it has yet to read."""

    def __init__(self, compares: bool = True) -> None:
        self._compares = compares
        self.agreement: Agreement | None = None
        self.error: CommunicationError | None = None
        """What a past step found. That step changed nothing."""
        self._unread: Download | None = None
        self._must_ask = False

    def settle(self) -> None:
        """Read the last step's header, which the GPU has usually long finished."""
        if self._unread is not None:
            header, self._unread = self._unread.read(), None
            self._must_ask, self.error = bool(header[0, _ASKS]), _error_in(header)
            if self.error is None and header[:, _WROTE].sum():
                self.error = CommunicationError(_SOME_WROTE)

    def raise_error(self, once: bool) -> None:
        """Every rank does so at the same step. If only `once`, it then starts afresh."""
        self.settle()
        if (error := self.error) is not None:
            if once:
                self.error = self.agreement = None
            raise error

    def begin(
        self,
        layout: Layout,
        settings: Sequence[Settings],
        request: PlanRequest,
        asks: bool,
        overflowed: Tensor | None,
        wrote_weights: bool = False,
    ) -> Tensor | None:
        """Settle `agreement`, which stays the old layout's if other ranks have gone on with that.

        If only some ranks `wrote_weights` since the last step, all agree afresh, which compares
        their weights. On NCCL the others hear of it too late for that, so it is an error.

        Returns a scalar on the device. If it is not zero, this step must change nothing.
        """
        old = self.agreement if self.agreement and self.agreement.comms == layout.comms else None
        same = old is not None and old.fingerprint == layout.fingerprint
        if not (layout.comms and self._compares):
            if asks or not same:
                self.agreement = Agreement(layout.fingerprint, layout.lines, layout.comms, request)
            return overflowed
        asks = asks or self._must_ask or not same
        change = _first_change(old.lines, layout.lines) if old and not same else ""
        header = _exchange(layout, settings, (wrote_weights, asks), change, overflowed)
        is_deferred, self._must_ask = defers(layout), False
        if is_deferred and not asks:
            return self._read_later(header)
        values = header.cpu().numpy()
        some_ask = values[0, _ASKS] or values[0, _WROTE] != -values[1, _WROTE]
        if values[1, _ASKS] or (some_ask and not is_deferred):
            self.agreement = None
            self.agreement = _agree(layout, request, values)
        elif is_deferred and old is not None:
            return self._read_later(header)
        elif error := _error_in(values):
            raise error
        elif old is None:
            raise CommunicationError(
                "this rank's Muon is taking its first step, and other ranks' is not; build a new "
                "optimizer on every rank or on none"
            )
        return header[:, :_WROTE].sum()

    def _read_later(self, header: Tensor) -> Tensor:
        """Leaves the header for `settle`, and returns what `begin` does."""
        self._unread = Download(header)
        return header[:, :_ASKS].sum()


def defers(layout: Layout) -> bool:
    """Whether reading a collective's result would make the host wait for a GPU."""
    return all(control_device(comm).type != "cpu" for comm in layout.comms)


def _exchange(
    layout: Layout,
    settings: Sequence[Settings],
    flags: tuple[bool, bool],
    change: str,
    overflowed: Tensor | None,
) -> Tensor:
    lines = [line for group in layout.groups for line in _describe(settings[group])]
    lines.append(f"max_grad_norm={layout.options.max_grad_norm}")
    header = np.zeros((2, _WORDS), dtype=np.int64)
    words = header[0]
    # Short enough that the differences between the extremes add up without overflowing.
    words[_PLAN], words[_OPTIONS] = layout.fingerprint >> 2, fingerprint(lines) >> 2
    words[_WROTE], words[_ASKS], words[_RANK] = *flags, _job_rank(layout.comms)
    _write(words[_CHANGE:_TEXT], change)
    _write(words[_TEXT:], "\n".join(dict.fromkeys(lines)))
    words[_RANK:] |= (int(words[_PLAN] ^ words[_OPTIONS]) >> 30) << 32
    header[1] = -words
    tensor = upload(header, control_device(layout.comms[0]))
    if overflowed is not None:
        tensor[0, _OVERFLOWED] = overflowed.reshape(()) != 0
    if rates := [lr for group in layout.groups if isinstance(lr := settings[group].lr, Tensor)]:
        tensor[0, _RATES] = digest = _digest_of(rates, tensor.device)
        tensor[1, _RATES] = -digest
    if not defers(layout):
        for comm in layout.comms:
            await_peers(comm, "step")
    return highest(layout.comms, tensor)


def _digest_of(rates: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns a number that stands for learning rates on a GPU, without reading them."""
    bits = torch.stack([rate.to(device, torch.float32) for rate in rates]).view(torch.int32)
    return bits.cumsum(0).sum()


def _describe(settings: Settings) -> list[str]:
    values = settings._asdict() | {"schedule": f"#{hash(settings.schedule.forms)}"}
    if isinstance(settings.lr, Tensor):  # reading it would wait for the GPU
        values["lr"] = "a tensor"
    # Other objects may print their addresses.
    values["rule_options"] = {k: v for k, v in settings.rule_options.items() if is_data(v)}
    if any(formulas := values.pop("traced_formulas")):
        values["the operations in the rule's stages"] = f"#{fingerprint(formulas) % 10**6}"
    del values["rules"], values["adjust_lr_fn"]  # the plan has them
    return [f"{name}={value}" for name, value in values.items()]


def _write(words: NDArray[np.int64], text: str) -> None:
    room = 4 * len(words)
    words[:] = np.frombuffer(text.encode()[:room].ljust(room, b"\0"), dtype="<u4")


def _read(words: NDArray[np.int64]) -> list[str]:
    return words.astype("<u4").tobytes().rstrip(b"\0").decode(errors="replace").splitlines()


def _first_change(old: Sequence[str], new: Sequence[str]) -> str:
    pairs = zip([*old, "nothing more"], [*new, "nothing more"], strict=False)
    return "\n".join(line[:500] for line in next(pair for pair in pairs if pair[0] != pair[1]))


def _error_in(header: NDArray[np.int64]) -> CommunicationError | None:
    versions = header[0], -header[1]
    ranks = [int(words[_RANK]) % 2**32 for words in versions]
    if versions[0][_PLAN] != versions[1][_PLAN]:
        changes = [_read(words[_CHANGE:_TEXT]) for words in versions]
        before = next((change[0] for change in changes if change), "a plan")
        lines = [change[-1] if change else before for change in changes]
        if lines[0] != lines[1] or versions[0][_OPTIONS] == versions[1][_OPTIONS]:
            return CommunicationError(_PLANS_DIFFER.format(_versus(ranks, lines)))
    if versions[0][_OPTIONS] != versions[1][_OPTIONS]:
        first, second = (_read(words[_TEXT:]) for words in versions)
        lines = _first_change(first, second).splitlines() if first != second else ["an option"] * 2
        return CommunicationError(_OPTIONS_DIFFER.format(_versus(ranks, lines)))
    if versions[0][_RATES] != versions[1][_RATES]:
        return CommunicationError(_OPTIONS_DIFFER.format("their lr tensors hold other values"))
    return None


def _versus(ranks: Sequence[int], lines: Sequence[str]) -> str:
    if lines[0] == lines[1]:
        return f"ranks {min(ranks)} and {max(ranks)} disagree about {lines[0]}"
    return ", where ".join(
        f"rank {r} has {line}" for r, line in sorted(zip(ranks, lines, strict=True))
    )


def _agree(layout: Layout, request: PlanRequest, header: NDArray[np.int64]) -> Agreement:
    """Every rank is here, waiting. A parameter takes part if any rank asks for it."""
    comms = layout.comms
    if header[0, _PLAN] != -header[1, _PLAN]:
        raise CommunicationError(_PLANS_DIFFER.format(_difference(comms, layout.lines)))
    if error := _error_in(header):
        raise error
    shared = range(layout.shared)
    mine = torch.tensor([[k in request.chosen, request.gradients.get(k, 0)] for k in shared])
    theirs = list(zip(shared, highest(comms, mine).tolist(), strict=True))
    chosen = frozenset(k for k, (wanted, _) in theirs if wanted)
    gradients = {k: code for k, (_, code) in theirs if code}
    return Agreement(layout.fingerprint, layout.lines, comms, PlanRequest(chosen, gradients))


def highest(comms: Sequence[Communicator], values: Tensor) -> Tensor:
    """The maximum over every rank that these axes span."""
    for comm in comms:
        values = comm.all_reduce(values.to(control_device(comm)), "max")
    return values


def _difference(comms: Sequence[Communicator], lines: Sequence[str]) -> str:
    """Two versions of the first line that differs, the same on every rank."""
    longest = int(highest(comms, torch.tensor([len(lines)])))
    lines = [*lines, *["nothing more"] * (longest - len(lines))]
    ours = torch.tensor([fingerprint(line) for line in lines])
    highs, lows = highest(comms, torch.stack([ours, -ours]))
    index = int((highs + lows).nonzero()[0])
    holders = {lines[index]: _job_rank(comms)}
    for comm in comms:
        holders = {
            line: rank for theirs in gather_json(comm, holders) for line, rank in theirs.items()
        }
    return _versus([*holders.values()][:2], [*holders][:2])


def _job_rank(comms: Sequence[Communicator]) -> int:
    in_torch_job = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if in_torch_job else comms[0].rank
