"""Ranks that stall, leave, raise or die. Runs on each rank of a job: see test_faults.py.

The last rank is the culprit. Each of the others prints one JSON line for each fault.
"""

import faulthandler
import json
import os
import signal
import sys
import threading
import time

import multirank
import torch

import polarmesh as pm
from polarmesh import launch

PLACE = launch.detect()
CULPRIT = PLACE.size - 1
IS_CULPRIT = PLACE.rank == CULPRIT
ON_GPU = multirank.backend() == "nccl" and "POLARMESH_TEST_STAND_IN" not in os.environ
SHORT = 8.0 if ON_GPU else 2.0
# For faults that must be noticed without the help of the timeout.
LONG = 25.0 if ON_GPU else 1000.0


def say(**fields):
    os.write(1, json.dumps({"rank": PLACE.rank, **fields}).encode() + b"\n")


def start(timeout, check, warm=True):
    device = None if multirank.backend() == "nccl" else "cpu"
    comm = pm.init(multirank.backend(), timeout, check=check, device=device)
    if warm:
        perform(comm, "all_reduce")
        comm.barrier()
    return comm


def perform(comm, operation):
    tensor = torch.ones(6 * comm.size, device=comm.device)
    if operation == "recv":
        comm.recv(tensor, CULPRIT)
    elif operation == "broadcast":
        comm.broadcast(tensor, CULPRIT)
    elif operation == "barrier":
        comm.barrier()
    elif operation == "all_gather":
        comm.all_gather(tensor, async_op=True).wait()
    else:
        getattr(comm, operation)(tensor)
    # NCCL has only queued the call. Nobody may get past reading its result.
    return tensor.sum().item()


def witness(fault, comm, operation):
    """Run the operation, and report how it ended and how the next call does."""
    started, errors = time.monotonic(), []
    for attempt in (operation, "barrier"):
        try:
            errors.append(["nothing raised", str(perform(comm, attempt))])
        except pm.CommunicationError as error:
            errors.append([type(error).__name__, str(error)])
    say(fault=fault, errors=errors, seconds=time.monotonic() - started, timeout=comm.timeout)
    comm.close()


def survivable(*faults):
    """Several faults in turn, each on a new communicator. A fault is "kind:operation:check"."""
    with pm.init("mpi" if PLACE.under_mpiexec else "gloo", 120, device="cpu") as lobby:
        for fault in faults:
            kind, operation, check = fault.split(":")
            lobby.barrier()
            comm = start(SHORT if "stall" in kind else LONG, check == "on", kind != "cold stall")
            if not IS_CULPRIT:
                witness(fault, comm, operation)
            elif kind == "close":
                comm.close()
            elif kind == "raise":
                try:
                    with comm:
                        raise KeyError("caught further out")
                except KeyError:
                    pass
            elif kind == "kill":
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGKILL)
            if kind == "kill":
                return
            lobby.barrier()
            if IS_CULPRIT:
                comm.__exit__(Exception, Exception(), None)


def uncaught_exception():
    comm = start(LONG, None)  # no `with`, and a call that has no polled barrier on MPI
    if IS_CULPRIT:
        raise ZeroDivisionError("the culprit's own error")
    perform(comm, "recv")


def exit_with_status():
    comm = start(LONG, False)
    if IS_CULPRIT:
        sys.exit(3)
    perform(comm, "all_reduce")


def leave_a_split_open(fault):
    """No uncaught exception here, as in a program that reports errors in its own words."""
    comm = start(SHORT if fault == "stall" else LONG, None)
    comm.split(0)
    if IS_CULPRIT and fault == "stall":
        threading.Event().wait()
    if IS_CULPRIT:
        sys.exit(3)
    try:
        perform(comm, "all_reduce")
    except pm.CommunicationError as error:
        sys.exit(str(error))


def killed():
    with start(LONG, None) as comm:
        if IS_CULPRIT:
            os.kill(os.getpid(), signal.SIGKILL)
        perform(comm, "all_reduce")


def deadlock(operation):
    """Every rank waits for another, so only its own Ctrl-C can free it."""
    with start(LONG, operation == "recv") as comm:
        tensor = torch.ones(3, device=comm.device)
        print("waiting", flush=True)
        if operation == "recv":
            comm.recv(tensor, (comm.rank + 1) % comm.size)
        else:
            comm.broadcast(tensor, (comm.rank + 1) % comm.size)


def frozen_mid_transfer():
    """The culprit stops once it is past the polled barrier, where the others are inside MPI."""
    with start(SHORT, False) as comm:
        if IS_CULPRIT:
            comm._transport._polled_barrier()
            threading.Event().wait()
        perform(comm, "all_reduce")


def stalled_in_a_borrowed_group():
    torch.distributed.init_process_group("gloo")
    try:
        with pm.Communicator.from_process_group(timeout=SHORT, device="cpu") as comm:
            if IS_CULPRIT:
                threading.Event().wait()
            perform(comm, "all_reduce")
    finally:
        torch.distributed.destroy_process_group()


def absent_from_init():
    if IS_CULPRIT:
        raise ZeroDivisionError("before init")
    start(3.0, None)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(80)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    if "POLARMESH_TEST_STAND_IN" in os.environ:
        from comm import nccl_stand_in

        nccl_stand_in.install()
    globals()[sys.argv[1]](*sys.argv[2:])
