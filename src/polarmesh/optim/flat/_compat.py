"""Reads the private structures of DeepSpeed and FSDP1. A new version may break this file first.

Nothing that is read here is trusted: the bridges check it before they change a weight.
"""

import contextlib
import importlib
import itertools
import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from polarmesh._callers import instances
from polarmesh._compat import is_fsdp1_flattened
from polarmesh.optim.tensors.flat_shards import FlatRanges, even_ranges


class Fragment(NamedTuple):
    """One parameter's place in a flat buffer."""

    parameter: Tensor
    shape: tuple[int, ...]
    ranges: FlatRanges
    offset: int
    """Where this rank's range starts in its buffer."""


class FlatBuffer(NamedTuple):
    """This rank's ranges of several parameters, in one vector."""

    values: Tensor
    fragments: list[Fragment]
    process_group: Any
    device_type: str
    """Of the ranks' collectives. It stays "cuda" when `values` is offloaded to the host."""


@contextlib.contextmanager
def _reading(library: str, package: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError) as error:
        version = importlib.import_module(package).__version__
        raise TypeError(
            f"Muon cannot read how {library} has flattened the parameters in {package} {version} "
            f"({error!r}); upgrade polarmesh, or shard the model with fully_shard (FSDP2)"
        ) from error


def _end_to_end(
    parameter: Tensor, shape: Sequence[int], start: int, per_rank: int, process_group: Any
) -> Fragment:
    """For a parameter at `start` in a vector that the ranks divide evenly."""
    rank, ranks = dist.get_rank(process_group), dist.get_world_size(process_group)
    ranges = even_ranges(math.prod(shape), ranks, per_rank, start)
    return Fragment(parameter, tuple(shape), ranges, min(max(start - rank * per_rank, 0), per_rank))


# FSDP1

_known_units: weakref.WeakSet[Any] = weakref.WeakSet()


def fsdp_units(parameters: Sequence[Tensor]) -> list[Any]:
    """The handles of the FSDP1 units that shard any of these parameters, in their order."""
    wanted = [parameter for parameter in parameters if is_fsdp1_flattened(parameter)]
    if not wanted:
        return []
    with _reading("FSDP1", "torch"):
        if any(hasattr(parameter, "_param_infos") for parameter in wanted):
            raise TypeError(
                "FullyShardedDataParallel has merged the parameters, so Muon cannot see their "
                "matrices; pass it use_orig_params=True, or use fully_shard (FSDP2)"
            )
        units = _units_by_parameter()
        if not all(id(parameter) in units for parameter in wanted):
            _known_units.update(instances(lambda kind: kind.__name__ == "FlatParamHandle"))
            units = _units_by_parameter()
        if not all(id(parameter) in units for parameter in wanted):
            raise TypeError(
                "a parameter was flattened by a FullyShardedDataParallel that Muon cannot find; "
                "keep a reference to it, and call gc.freeze() only after the first step"
            )
        found = dict.fromkeys(units[id(parameter)] for parameter in wanted)
        return [unit for unit in found if unit.uses_sharded_strategy]


def _units_by_parameter() -> dict[int, Any]:
    return {id(p): unit for unit in _known_units for p in unit.flat_param._params or ()}


def fsdp_shard(unit: Any) -> Tensor:
    """This rank's part of a unit's weights, even while the unit is gathered."""
    shard: Tensor = getattr(unit.flat_param, "_local_shard", unit.flat_param)
    return shard


def fsdp_buffer(unit: Any) -> FlatBuffer:
    with _reading("FSDP1", "torch"):
        flat, values = unit.flat_param, fsdp_shard(unit).detach()
        if any(extension is not None for extension in flat._param_extensions):
            raise TypeError(
                "Muon cannot step FSDP1 together with tensor parallelism; use fully_shard (FSDP2)"
            )
        for name, is_contiguous in zip(flat._fqns, flat._contiguities, strict=True):
            if not is_contiguous:
                raise TypeError(
                    f"{name} was not contiguous when FSDP1 flattened it, so its rows are out of "
                    "order; make it contiguous first, or use fully_shard (FSDP2)"
                )
        offsets = itertools.accumulate(flat._numels_with_padding, initial=0)
        pieces = zip([*offsets][:-1], flat._is_padding_mask, strict=True)
        starts = [offset for offset, is_padding in pieces if not is_padding]
        fragments = [
            _end_to_end(*each, len(values), unit.process_group)
            for each in zip(flat._params, flat._shapes, starts, strict=True)
        ]
        return FlatBuffer(values, fragments, unit.process_group, unit.device.type)


# DeepSpeed

# For each of its optimizers that lays a group end to end: the names of its lists of the model's
# parameters, of the vectors that those view, and of this rank's master weights.
_END_TO_END = {
    "DeepSpeedZeroOptimizer": (
        "bit16_groups", "bit16_groups_flat", "single_partition_of_fp32_groups"
    ),
    "BF16_Optimizer": ("bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"),
}  # fmt: skip
_STAGE_3 = "DeepSpeedZeroOptimizer_Stage3"
_KEEPS_SHAPES = "FP16_UnfusedOptimizer"
_REFUSED_SETTINGS = {
    "elastic_checkpoint": "elastic_checkpoint would not save Muon's state; set it to false",
    "swap_optimizer": "Muon cannot keep its state on NVMe; offload the optimizer to the CPU",
    "zenflow": "ZenFlow steps with an optimizer of its own; remove zenflow from the config",
}


def partitioned_shape(parameter: Tensor) -> tuple[int, ...] | None:
    """The whole shape of a parameter that ZeRO 3 has partitioned."""
    shape = getattr(parameter, "ds_shape", None)
    return None if shape is None else tuple(shape)


def is_managed_by_zero(parameter: Tensor) -> bool:
    """Whether ZeRO keeps master weights for it, which overwrite it in every step."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "ds_shape")


def zero_stage_of_caller() -> int | None:
    """The ZeRO stage, if the function that called this one was called by DeepSpeed's engine."""
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") != "deepspeed.runtime.engine":
        return None
    stage = getattr(frame.f_locals.get("self"), "zero_optimization_stage", None)
    return None if stage is None else int(stage())


def zero_buffers(optimizer: Optimizer) -> list[FlatBuffer] | None:
    """The master weights that DeepSpeed hands to this optimizer; None if it has made none."""
    candidates = instances(
        lambda kind: str(kind.__module__).startswith("deepspeed.") and "Optimizer" in kind.__name__
    )
    wrappers = [each for each in candidates if vars(each).get("optimizer") is optimizer]
    if not wrappers or (kind := type(wrappers[0]).__name__) == _KEEPS_SHAPES:
        return None
    if len(wrappers) > 1:
        raise TypeError("this optimizer was given to deepspeed.initialize twice; build a new one")
    if kind != _STAGE_3 and kind not in _END_TO_END:
        raise TypeError(
            f"Muon cannot step under DeepSpeed's {kind}; use plain ZeRO 1, 2 or 3, with or "
            "without offload to the CPU"
        )
    for setting, refusal in _REFUSED_SETTINGS.items():
        if getattr(wrappers[0], setting, False):
            raise ValueError(refusal)
    with _reading("DeepSpeed", "deepspeed"):
        buffers = [*(_stage_3 if kind == _STAGE_3 else _stages_1_and_2)(wrappers[0])]
    check_zero_parameters([f.parameter for buffer in buffers for f in buffer.fragments])
    return buffers


def check_zero_parameters(parameters: Sequence[Tensor]) -> None:
    """Refuse those that DeepSpeed has marked for a feature that Muon cannot work with."""
    if any(getattr(parameter, "use_muon", False) for parameter in parameters):
        raise ValueError(
            "DeepSpeed would apply its own Muon to the gradients as well; remove the optimizer "
            "from its config"
        )
    if any(getattr(parameter, "tensor_model_parallel", False) for parameter in parameters):
        raise ValueError(
            "DeepSpeed's tensor parallelism hides the whole matrices from Muon; turn it off, or "
            "use torch's tensor parallelism with fully_shard (FSDP2)"
        )


def _stages_1_and_2(wrapper: Any) -> Iterator[FlatBuffer]:
    """A parameter's place is where it views the vector, since `_hp_mapping` can say otherwise.

    That attribute ignores the order in which `round_robin_gradients` lays the parameters out.
    """
    lists = (getattr(wrapper, name) for name in _END_TO_END[type(wrapper).__name__])
    process_groups = wrapper.real_dp_process_group
    for parameters, vector, master, group in zip(*lists, process_groups, strict=True):
        fragments = []
        for parameter in sorted(parameters, key=Tensor.storage_offset):
            start = parameter.storage_offset() - vector.storage_offset()
            fragments.append(_end_to_end(parameter, parameter.shape, start, len(master), group))
        yield FlatBuffer(master, fragments, group, vector.device.type)


def _stage_3(wrapper: Any) -> Iterator[FlatBuffer]:
    """Each parameter is divided evenly, and a sub-group's parts lie end to end."""
    device_type = importlib.import_module("deepspeed").get_accelerator().device_name()
    for parameters, master in zip(
        wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True
    ):
        group, fragments, offset = parameters[0].ds_process_group, [], 0
        for parameter in parameters:
            length = parameter.partition_numel()
            ranges = even_ranges(parameter.ds_numel, dist.get_world_size(group), length)
            fragments.append(Fragment(parameter, tuple(parameter.ds_shape), ranges, offset))
            offset += length
        yield FlatBuffer(master, fragments, group, device_type)


def gathered(parameter: Tensor) -> Any:
    """Inside it, a parameter has the values that the model computes with. Every rank calls it."""
    return importlib.import_module("deepspeed").zero.GatheredParameters([parameter])
