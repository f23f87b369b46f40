"""A channel over a polarmesh Communicator, whose owner has already imported torch."""

import sys
from typing import Any, TypeAlias

from polarmesh.errors import CommunicationError
from polarmesh.monitor.sampling.coordination.mpi import MpiChannel


def open_channel(comm: Any, timeout: float) -> "Channel":
    """A channel apart from `comm` where that is cheap, so that any rank can leave it unharmed.

    That is MPI's if it runs, else a second Gloo group. A second NCCL communicator would take GPU
    memory from the job, so there the calls are made on `comm` itself.
    """
    shared = TensorChannel(comm, owned=False)
    places = list(map(int, shared.gather(b"%20d" % _place_in_mpi())))
    if min(places) >= 0 and len(set(places)) == comm.size:
        world = sys.modules["mpi4py.MPI"].COMM_WORLD
        everyone = world.Get_group()
        members = everyone.Incl(places)
        channel = MpiChannel(world.Create_group(members), timeout)
        members.Free()
        everyone.Free()
        return channel
    return TensorChannel(comm.split(0), owned=True) if comm.backend == "gloo" else shared


def _place_in_mpi() -> int:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
        return -1
    may_call = mpi.Query_thread() == mpi.THREAD_MULTIPLE or mpi.Is_thread_main()
    return int(mpi.COMM_WORLD.Get_rank()) if may_call else -1


class TensorChannel:
    """The few collectives that samplers need. It closes `comm` if that is `owned`."""

    def __init__(self, comm: Any, owned: bool) -> None:
        self._comm, self._owned = comm, owned
        self._torch: Any = sys.modules["torch"]
        self._device = "cpu" if comm.backend in ("gloo", "mpi") else comm.device

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's `data`, which are equally long."""
        joined, width = _bytes(self._comm.all_gather(self._tensor(data))), len(data)
        return [joined[rank * width : (rank + 1) * width] for rank in range(self._comm.size)]

    def send(self, data: bytes) -> None:
        """Send to rank 0."""
        self._comm.send(self._tensor(data), 0)

    def receive(self, length: int, rank: int) -> bytes:
        """On rank 0, take what `rank` sends."""
        return _bytes(self._comm.recv(self._tensor(bytes(length)), rank))

    def barrier(self) -> bool:
        """Wait for all ranks, and raise if one has left."""
        self._comm.barrier()
        return True

    def leave(self) -> None:
        """Close as after an exception, which wakes every rank that waits."""
        if self._owned:
            reason = CommunicationError("this rank's sampler has left")
            self._comm.__exit__(type(reason), reason, None)

    def close(self) -> None:
        """Close what this channel opened."""
        if self._owned:
            self._comm.close()

    def _tensor(self, data: bytes) -> Any:
        return self._torch.frombuffer(bytearray(data), dtype=self._torch.uint8).to(self._device)


Channel: TypeAlias = MpiChannel | TensorChannel


def _bytes(tensor: Any) -> bytes:
    return bytes(tensor.cpu().numpy().tobytes())
