"""How ranks find each other before they have a back end: through torch's store."""

import contextlib
import json
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Protocol

from polarmesh.comm._compat import dist, store_of
from polarmesh.comm.agreement import name_ranks
from polarmesh.comm.threads import run_with_timeout
from polarmesh.errors import BackendUnavailableError, CommunicationError, CommunicationTimeoutError
from polarmesh.launch import Launch

Store = Any

LOOPBACK = "127.0.0.1"

# A quicker rank may already be in its next init, so a server stays until the process ends.
_servers: dict[tuple[str, int], Store] = {}


class Rendezvous(Protocol):
    """The ranks of a job, able to exchange small JSON values."""

    rank: int
    size: int

    def gather(self, value: object) -> list[Any]: ...


class StoreRendezvous:
    """Lets the ranks exchange small JSON values through a store, before they have a back end."""

    def __init__(self, store: Store, rank: int, size: int, timeout: float) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self._timeout = timeout
        self._round = 0

    def gather(self, value: object) -> list[Any]:
        self._round += 1
        with _explaining_a_lost_store():
            keys = self._post(f"value/{self._round}", json.dumps(value))
            values = [json.loads(each) for each in self.store.multi_get(self._await(keys))]
            # Rank 0 may host the store, so it must not move on, and perhaps exit, before the rest.
            keys = self._post(f"read/{self._round}", "")
            if self.rank == 0:
                self._await(keys)
        return values

    def choose_fresh_keys(self) -> None:
        """Move to keys that no earlier `init` has used, in this process or one that has died.

        torchrun's store outlives the workers that it restarts, and their restart counts differ
        between hosts. So rank 0 announces a random prefix, and every rank answers the latest
        announcement with a random token. Only a rank 0 that is alive can confirm that token.
        """
        token, store = secrets.token_hex(8), self.store
        with _explaining_a_lost_store():
            if self.rank == 0:
                store.set("prefix", token)
                tokens = store.multi_get(self._await(self._post(f"{token}/joined", token)))
                store.multi_set([f"{t.decode()}/confirmed" for t in tokens], [token] * self.size)
            else:
                self._await_confirmation(token)
            self.store = dist.PrefixStore(store.get(f"{token}/confirmed").decode(), store)

    def _await_confirmation(self, token: str) -> None:
        answered = b""
        keys: list[str] = []

        def is_confirmed() -> bool:
            nonlocal answered, keys
            if self.store.check(["prefix"]) and (prefix := self.store.get("prefix")) != answered:
                answered, keys = prefix, self._post(f"{prefix.decode()}/joined", token)
            return bool(self.store.check([f"{token}/confirmed"]))

        self._poll(is_confirmed, lambda: self._missing(keys) or [0])

    def _post(self, stage: str, text: str) -> list[str]:
        """Set this rank's key, and return every rank's."""
        self.store.set(f"{stage}/{self.rank}", text)
        return [f"{stage}/{rank}" for rank in range(self.size)]

    def _await(self, keys: list[str]) -> list[str]:
        self._poll(lambda: self.store.check(keys), lambda: self._missing(keys))
        return keys

    def _missing(self, keys: list[str]) -> list[int]:
        return [rank for rank, key in enumerate(keys) if not self.store.check([key])]

    def _poll(self, is_over: Callable[[], bool], missing: Callable[[], list[int]]) -> None:
        # The store's own wait is deaf to Ctrl-C and cannot say who is missing.
        started = time.monotonic()
        while not is_over():
            waited = time.monotonic() - started
            if waited > self._timeout and (ranks := missing()):
                raise CommunicationTimeoutError(
                    f"{name_ranks(ranks)} did not join within {self._timeout:g} s. Check "
                    "that every rank is running and calls init, or pass a larger timeout"
                )
            time.sleep(min(0.001 + waited / 10, 0.2))


@contextlib.contextmanager
def _explaining_a_lost_store() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise CommunicationError(
            f"the store is gone, so rank 0 or the launcher has ended ({_first_line(error)})"
        ) from error


def torch_is_set_up() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def has_address() -> bool:
    return bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))


def join_store(launch: Launch, timeout: float) -> StoreRendezvous:
    """Join the job's store, under keys that no other communicator has used."""
    if launch.size == 1:
        return StoreRendezvous(dist.HashStore(), 0, 1, timeout)
    if torch_is_set_up() and (dist.get_rank(), dist.get_world_size()) == (launch.rank, launch.size):
        store = store_of(dist.group.WORLD)
    else:
        host, port = _address(launch)
        agent_hosts = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        if launch.rank == 0 and not agent_hosts:
            store = serve(host, port, launch.on_one_host, timeout)
        else:
            store = connect(host, port, timeout)
    keys = dist.PrefixStore(f"polarmesh/{launch.size}", store)
    peers = StoreRendezvous(keys, launch.rank, launch.size, timeout)
    peers.choose_fresh_keys()
    return peers


def open_store(peers: Rendezvous, on_one_host: bool, timeout: float) -> StoreRendezvous:
    """Open a store on a free port of rank 0, and pass its address round, unless they have one."""
    if isinstance(peers, StoreRendezvous):
        return peers
    host = LOOPBACK if on_one_host else socket.gethostname()
    server = serve(host, 0, on_one_host, timeout) if peers.rank == 0 else None
    host, port, prefix = peers.gather([host, server and server.port, secrets.token_hex(8)])[0]
    store = server or connect(host, port, timeout)
    return StoreRendezvous(dist.PrefixStore(prefix, store), peers.rank, peers.size, timeout)


def serve(host: str, port: int, on_one_host: bool, timeout: float) -> Store:
    """Host a store. As a multi-tenant one, torch.distributed can share it and its port."""
    address = host, port
    if address in _servers:
        return connect(host, _servers[address].port, timeout)
    options: dict[str, Any] = {"multi_tenant": port != 0, "wait_for_workers": False}
    # torch would listen on every interface, so hand it a socket that is already bound.
    if on_one_host and (listener := _bind(host, port)) is not None:
        port = listener.getsockname()[1]
        options["master_listen_fd"] = listener.detach()
    try:
        store = dist.TCPStore(host, port, None, True, timedelta(seconds=timeout), **options)
    except dist.DistError as error:
        raise CommunicationError(
            f"rank 0 cannot listen on {host}:{port} ({_first_line(error)}). "
            "Set MASTER_PORT to a free port"
        ) from error
    _servers[address] = store
    return store


def connect(host: str, port: int, timeout: float) -> Store:
    def job() -> Store:
        # The longer limit lets our own, clearer timeout come first.
        return dist.TCPStore(host, port, None, False, timedelta(seconds=timeout + 60))

    try:
        return run_with_timeout(timeout, f"reaching rank 0 at {host}:{port}", job)
    except dist.DistError as error:
        raise CommunicationError(
            f"cannot reach rank 0 at {host}:{port} ({_first_line(error)}). "
            "Check MASTER_ADDR and MASTER_PORT"
        ) from error


def _bind(host: str, port: int) -> socket.socket | None:
    """Returns None if binding fails, as when a store in this process already has the port."""
    try:
        return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    except OSError:
        return None


def _address(launch: Launch) -> tuple[str, int]:
    env = os.environ
    host, port = env.get("MASTER_ADDR"), env.get("MASTER_PORT")
    if launch.launcher == "slurm":
        hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or ""
        host = host or (LOOPBACK if launch.on_one_host else first_host(hosts))
        # Below the ephemeral range, and different for the steps and jobs that share a host.
        job, step = int(env.get("SLURM_JOB_ID") or 0), int(env.get("SLURM_STEP_ID") or 0)
        port = port or str(20000 + (job * 101 + step) % 12000)
    if not (host and port):
        raise BackendUnavailableError(
            f"this is rank {launch.rank} of {launch.size}, but nothing says where rank 0 is. "
            "Set MASTER_ADDR and MASTER_PORT, or start the job with torchrun"
        )
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"MASTER_PORT must be a number from 1 to 65535, not {port!r}")
    return host, int(port)


def first_host(hosts: str) -> str:
    """The first name in a Slurm host list: "gpu[03-05,09],cpu1" gives "gpu03"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
