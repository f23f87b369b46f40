"""Times a training step of Hugging Face's Llama 1B with QK-clip and without, in turns, on one GPU.

The weights are random and bf16. A step is forward, backward and Muon, on sequences of 4,096.
With --tiles, it first times the search for the largest logits alone, for several tile shapes.
"""

import argparse
import math
import statistics
import time
from functools import partial

import torch
import transformers
from torch.nn import functional

import polarmesh as pm
from polarmesh.kernels.attention import calls
from polarmesh.kernels.attention.calls import Tiles
from polarmesh.kernels.attention.masks import Mask
from polarmesh.kernels.gemm.tiling import gpu_of

LENGTH = 4096
STEPS = 6  # in each turn, queued one behind the other
LLAMA_1B = {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256,
    "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True,
    "max_position_embeddings": LENGTH,
}  # fmt: skip
OTHER_TILES = {
    64: [
        Tiles(64, 256, 1024, 4, 3), Tiles(64, 256, 4096, 4, 3), Tiles(64, 256, 2048, 4, 4),
        Tiles(64, 256, 2048, 4, 3, edge_keys=128), Tiles(64, 256, 2048, 4, 3, edge_queries=128),
        Tiles(64, 128, 2048, 4, 3), Tiles(128, 128, 2048, 4, 3), Tiles(128, 256, 2048, 8, 3),
    ],
    128: [Tiles(64, 256, 2048, 4, 3), Tiles(64, 128, 2048, 4, 3), Tiles(128, 256, 2048, 8, 3)],
}  # fmt: skip


def seconds(function, count):
    """Of one call among several that are queued, after one that is not timed."""
    function()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def gpu_microseconds(*functions):
    """Replayed from a CUDA graph, so that the host's time does not count."""
    for function in functions:
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for function in functions * 10:
            function()
    return 1e5 * seconds(graph.replay, 10)


def time_tiles():
    dense = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").tril()
    for size, others in OTHER_TILES.items():
        q, k = (
            torch.randn(1, LENGTH, heads, size, device="cuda").bfloat16().transpose(1, 2)
            for heads in (32, 8)
        )
        attend = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        forward = gpu_microseconds(partial(attend, q, k, k))
        print(f"heads of {size}: attention's own forward pass takes {forward:.0f} us")
        chosen = calls.tiles_for(2 * size, gpu_of(q.device).capability)
        rows = [("chosen", chosen, Mask(0)), *(("other", tiles, Mask(0)) for tiles in others)]
        if size == 64:
            rows += [("window of 512", chosen, Mask(0, 511)), ("dense", chosen, Mask(dense=dense))]
        for name, tiles, mask in rows:
            maxima = torch.full((32,), -math.inf, device="cuda")
            search = partial(calls.raise_max_logits, maxima, q, k, size**-0.5, mask, tiles)
            print(f"  {name:14}{tuple(tiles)!s:34}{gpu_microseconds(search):6.1f} us")


def time_steps(batches, rounds):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**LLAMA_1B), dtype=torch.bfloat16, attn_implementation="sdpa"
        ).train()
    optimizer = pm.Muon.for_model(model, lr=1e-4)

    def step(tokens, clip=None):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if clip is not None:
            clip.step()

    def turn(tokens, threshold):
        if threshold is None:
            return seconds(partial(step, tokens), STEPS)
        with pm.QKClip(model, threshold) as clip:
            taken = seconds(partial(step, tokens, clip), STEPS)
            if not all(heads.isfinite().all() for heads in clip.max_logits().values()):
                raise SystemExit(f"not every head was measured: {clip.max_logits()}")
            return taken

    for batch in batches:
        tokens = torch.randint(LLAMA_1B["vocab_size"], (batch, LENGTH), device="cuda")
        turn(tokens, 100.0)
        times = {None: [], 100.0: []}
        for index in range(rounds):
            for threshold in list(times)[:: -1 if index % 2 else 1]:
                times[threshold].append(turn(tokens, threshold))
        plain, clipped = (1e3 * statistics.median(taken) for taken in times.values())
        costs = [100 * (b / a - 1) for a, b in zip(*times.values(), strict=True)]
        print(
            f"{batch} x {LENGTH} tokens: {plain:.1f} ms without, {clipped:.1f} ms with; "
            f"{statistics.median(costs):+.2f}% ({min(costs):+.2f} to {max(costs):+.2f} in "
            f"{rounds} rounds)",
            flush=True,
        )

    def host_seconds():
        """To queue a forward pass. If that is longer than the GPU needs, the GPU waits."""
        torch.cuda.synchronize()
        start = time.perf_counter()
        model(tokens, use_cache=False)
        return time.perf_counter() - start

    hosts = []
    for _ in range(5 * rounds):
        plain = host_seconds()
        with pm.QKClip(model):
            hosts.append((plain, host_seconds()))
    plain, clipped = (1e3 * statistics.median(taken) for taken in zip(*hosts, strict=True))
    print(f"the host queues a forward pass in {plain:.1f} ms without, and {clipped:.1f} ms with")

    # Random weights stay under the threshold. This is the most that the scaling can add.
    with pm.QKClip(model) as clip:
        step(tokens, clip)
        over = torch.full((LLAMA_1B["num_attention_heads"],), 100.1, device="cuda")

        def clip_all():
            for layer in model.model.layers:
                clip.observe(layer.self_attn, max_logits=over)
            clip.step()

        none, every = gpu_microseconds(clip.step), gpu_microseconds(clip_all)
        print(f"clip.step() on the GPU: {none:.0f} us; {every:.0f} us if every head is clipped")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 4], help="sequences a step")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiles", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a CUDA device")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}")
    if options.tiles:
        time_tiles()
    if options.batches:
        time_steps(options.batches, options.rounds)


if __name__ == "__main__":
    main()
