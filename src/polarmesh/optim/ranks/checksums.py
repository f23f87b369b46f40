"""Checksums of tensors' bits, which stay on the device.

Each element is multiplied by a 64-bit number of its own, and the products are added with
wrap-around. So a moved element or a flipped sign shows, and the order of the sum does not matter.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh._compat import has_own_memory

# Temporaries take 8 bytes for each element of a chunk. A CPU's should stay in its cache, and a GPU
# should need few launches.
_CPU_CHUNK, _GPU_CHUNK = 2**16, 2**22
_WORDS = {1: torch.int8, 2: torch.int16}
_MIXERS = 0x61C8864680B583EB, 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def checksums(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """One int64 for each tensor, whatever its strides. That of zeros is 0."""
    longest = max((tensor.nbytes // min(tensor.itemsize, 4) for tensor in tensors), default=0)
    # What is offloaded comes to the device one tensor at a time.
    places = [device if tensor.is_cpu else tensor.device for tensor in tensors]
    factors = {place: _factors(min(longest, _chunk(place)), place) for place in set(places)}
    sums = [
        _checksum(in_memory(tensor, place), factors[place]).to(device)
        for tensor, place in zip(tensors, places, strict=True)
    ]
    return torch.stack(sums) if sums else torch.zeros(0, dtype=torch.int64, device=device)


def in_memory(tensor: Tensor, device: torch.device) -> Tensor:
    if has_own_memory(tensor):
        return tensor.detach().to(device)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)


def _checksum(tensor: Tensor, factors: Tensor) -> Tensor:
    # Not view(-1): a contiguous tensor of one element or none may have any stride.
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    words = flat.view(_WORDS.get(tensor.itemsize, torch.int32))
    starts = range(0, max(len(words), 1), size := _chunk(tensor.device))
    chunks = (words[start : start + size] for start in starts)
    sums = [(chunk * factors[: len(chunk)]).sum() for chunk in chunks]
    return sums[0] if len(sums) == 1 else _checksum(torch.stack(sums), factors)


def _chunk(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


def _factors(count: int, device: torch.device) -> Tensor:
    """Odd and irregular. A random generator would give other numbers on another kind of GPU."""
    factors = torch.arange(1, count + 1, device=device)
    for mixer in _MIXERS:
        factors.mul_(mixer).bitwise_xor_(factors >> 29)
    return factors.bitwise_or_(1)
