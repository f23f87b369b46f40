"""Which GPUs a program sees. The vendors' monitoring libraries list them all regardless."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def select(setting: str | None, gpus: Sequence[T], named: Callable[[str], list[T]]) -> list[T]:
    """Apply a list in the manner of CUDA_VISIBLE_DEVICES; None, for unset, selects all.

    An entry is an index into `gpus`, or a name that `named` resolves to exactly one. The list ends
    at the first entry that is neither.
    """
    if setting is None:
        return list(gpus)
    chosen: list[T] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if number := re.match(r"\+?[0-9]+", entry):  # CUDA reads "1gpu" as 1
            matches = list(gpus[int(number[0]) :][:1])
        else:
            matches = named(entry) if entry else []
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def by_rocm(environ: Mapping[str, str], gpus: Sequence[T], uuid: Callable[[T], str]) -> list[T]:
    """ROCr's variable selects among the machine's GPUs, and HIP's among what that leaves."""

    def narrow(setting: str | None, among: Sequence[T]) -> list[T]:
        def named(entry: str) -> list[T]:
            return [gpu for gpu in among if uuid(gpu).lower().startswith(entry.lower())]

        return select(setting, among, named)

    names = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
    hip = next((environ[name] for name in names if name in environ), None)
    return once(narrow(hip, narrow(environ.get("ROCR_VISIBLE_DEVICES"), gpus)))


def by_level_zero(
    environ: Mapping[str, str], cards: Sequence[T], tiles: Callable[[T], int]
) -> list[T]:
    """The cards of which ZE_AFFINITY_MASK, then ONEAPI_DEVICE_SELECTOR, leave any tile."""
    if environ.get("ZE_FLAT_DEVICE_HIERARCHY", "").upper() == "COMPOSITE":
        devices = list(cards)
    else:  # each tile is numbered as a device
        devices = [card for card in cards for _ in range(max(tiles(card), 1))]

    def numbered(setting: str) -> list[T]:
        numbers = {entry.strip().partition(".")[0] for entry in setting.split(",")}
        return [device for index, device in enumerate(devices) if str(index) in numbers]

    if environ.get("ZE_AFFINITY_MASK", "") not in ("", "default"):
        devices = numbered(environ["ZE_AFFINITY_MASK"])
    # Its other forms choose among back ends and kinds of device, or discard some.
    selector = environ.get("ONEAPI_DEVICE_SELECTOR", "")
    if listed := re.fullmatch(r"level_zero:([0-9][0-9.,*]*)", selector):
        devices = numbered(listed[1])
    return once(devices)


def once(gpus: Sequence[T]) -> list[T]:
    """Drops repeats, which occur when two entries are parts of one card."""
    return list(dict.fromkeys(gpus))
