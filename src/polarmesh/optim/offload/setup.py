"""What must be checked and in place before the first backward pass of an offloaded run."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from polarmesh import launch
from polarmesh._callers import callers
from polarmesh.optim.offload.hooks import GradientHooks
from polarmesh.optim.options import Options
from polarmesh.optim.planning.footprint import footprint
from polarmesh.optim.rules.base import State
from polarmesh.optim.state.members import Member
from polarmesh.optim.state.owners import can_share
from polarmesh.optim.state.slots import slots_of
from polarmesh.optim.tensors import host_memory
from polarmesh.optim.tensors.dtensors import is_dtensor, local


def set_up(
    members: Sequence[Member],
    states: Mapping[Tensor, State],
    options: Options,
    hooks: GradientHooks,
    is_new: bool,
) -> None:
    """Whenever the parameters or options have changed. A new optimizer has no memory yet."""
    comm, moves_gradients = options.comm, options.offload == "all"
    has_replicas = comm is not None and any(can_share(m.parameter, comm) for m in members)
    if moves_gradients and has_replicas:
        raise ValueError(
            "replicas average their gradients on the device, so offload='all' cannot take them "
            "away; use offload='state', or shard the model with FSDP2"
        )
    needed = footprint(members, options.offload).host_bytes - hooks.bytes_held()
    needed -= sum(_state_on_host(member, states.get(member.parameter, {})) for member in members)
    # Later on, the host's other ranks may have taken their share already.
    has_peers = is_new and (has_replicas or any(is_dtensor(m.parameter) for m in members))
    what = "the state and the gradients" if moves_gradients else "the state"
    if needed > 0:
        host_memory.require(needed, what, launch.detect().local_size if has_peers else 1)
    hooks.watch([member for member in members if member.offloaded and moves_gradients])


def _state_on_host(member: Member, state: State) -> int:
    large = (local(state[s.key]) for s in slots_of(member) if s.kind and s.key in state)
    return sum(tensor.nbytes for tensor in large if tensor.is_cpu and member.offloaded)


def is_accelerate_wrapping() -> bool:
    """Its wrapper starts by saving the state, moving all of it to the GPU, and loading it."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == ("accelerate.optimizer", "__init__")
        for frame in callers()
    )
