"""What the benchmarks run on: (count, rows, cols) batches, and the matrices of whole models."""

import re

import torch

Batch = tuple[int, int, int]

GPU_BATCHES: tuple[Batch, ...] = (
    (48, 768, 768),
    (24, 768, 3072),
    (512, 128, 2048),
    (32, 2048, 2048),
    (16, 2048, 8192),
    (8, 4096, 4096),
    (4, 4096, 14336),
    (1, 768, 3072),
)
CPU_BATCHES: tuple[Batch, ...] = ((2, 768, 768), (1, 768, 3072), (8, 128, 2048))

MODELS: dict[str, tuple[Batch, ...]] = {
    "small": ((16, 256, 256), (4, 1024, 256), (4, 256, 1024)),
    "gpt2": ((48, 768, 768), (12, 3072, 768), (12, 768, 3072)),
    "llama-1b": ((32, 2048, 2048), (32, 512, 2048), (32, 8192, 2048), (16, 2048, 8192)),
    "llama-8b": ((64, 4096, 4096), (64, 1024, 4096), (64, 14336, 4096), (32, 4096, 14336)),
    "experts": ((768, 768, 2048),),
    "small-experts": ((1024, 512, 1024), (1024, 1024, 512)),
    # Sizes that are no multiple of 128, and no multiple of 8.
    "width-1000": ((48, 1000, 1000), (12, 2680, 1000), (12, 1000, 2680)),
    "width-771": ((48, 771, 771), (12, 3085, 771), (12, 771, 3085)),
    "width-384": ((16, 384, 384), (8, 384, 1536)),
}
STACKS = {"experts": 64}
"""For these sets, how many matrices make one parameter."""
GPU_MODELS = ("gpt2", "llama-1b")
CPU_MODELS = ("small",)


def parse_batch(text: str, option: str = "--shape") -> Batch:
    sides = [int(side) if side.isdecimal() else 0 for side in re.split(r"[x,]\s*", text)]
    if len(sides) not in (2, 3) or not all(sides):
        raise ValueError(
            f"{option} {text!r} is not a shape; write COUNTxROWSxCOLS, as in 48x768x768"
        )
    count, rows, cols = [1, *sides][-3:]
    return count, rows, cols


def model_batches(name: str) -> tuple[Batch, ...]:
    """A set by name, or written out, as in 48x768x768+24x3072x768."""
    if name[:1].isdecimal():
        return tuple(parse_batch(text, "--set") for text in name.split("+"))
    if name not in MODELS:
        raise ValueError(f"--set {name!r} is unknown; choose from {', '.join(MODELS)}")
    return MODELS[name]


def parameter_shapes(name: str, stacks: bool = True) -> list[tuple[int, ...]]:
    depth = STACKS.get(name) if stacks else None
    return [
        (depth, rows, cols) if depth else (rows, cols)
        for count, rows, cols in model_batches(name)
        for _ in range(count // (depth or 1))
    ]


def default_models(device: torch.device) -> tuple[str, ...]:
    return GPU_MODELS if device.type == "cuda" else CPU_MODELS
