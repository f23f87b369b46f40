"""A Llama's peak GPU memory and time, under each choice of where state and gradients are kept.

    python benchmarks/memory.py --model llama-8b default state all all:8 adamw
    python benchmarks/memory.py --model llama-20b all:8 --steps 8 --no-save

The weights are bf16 and random, activations are checkpointed, and a step has one sequence, the same
each time. The peak covers every step, the first included, and then saving and loading. A choice is
default, state or all, with an optional width, or a peer: adamw (torch's fused one) or torchao (its
CPUOffloadOptimizer with offload_gradients, if installed). All but torchao clip the gradients.
"""

import argparse
import gc
import statistics
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import polarmesh as pm
from polarmesh.optim.tensors.host_memory import host_bytes

VOCABULARY = 32_000
MODELS = {  # layers, width, hidden width, heads, heads of keys and values
    "tiny": (2, 128, 256, 4, 2),
    "llama-1b": (16, 2048, 8192, 32, 8),
    "llama-8b": (32, 4096, 14336, 32, 8),
    "llama-20b": (60, 5120, 17408, 40, 8),
}


class Layer(nn.Module):
    def __init__(self, width, hidden, heads, kv_heads):
        super().__init__()
        self.head_width = width // heads
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(width), nn.RMSNorm(width)
        sides = {
            "q_proj": (width, width),
            "k_proj": (width, kv_heads * self.head_width),
            "v_proj": (width, kv_heads * self.head_width),
            "o_proj": (width, width),
            "gate_proj": (width, hidden),
            "up_proj": (width, hidden),
            "down_proj": (hidden, width),
        }
        for name, (inputs, outputs) in sides.items():
            self.add_module(name, nn.Linear(inputs, outputs, bias=False))

    def forward(self, x, cos, sin):
        normed = self.input_layernorm(x)
        q, k, v = (
            projection(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = (y * cos + y.roll(self.head_width // 2, -1) * sin for y in (q, k))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o_proj(mixed.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + self.down_proj(functional.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Llama(nn.Module):
    def __init__(self, layers, width, *sizes):
        super().__init__()
        self.embed_tokens = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width, *sizes) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens[:, :-1])
        rates = torch.logspace(0, -4, self.layers[0].head_width // 2, device=x.device)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * rates
        cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
        for layer in self.layers:
            x = checkpoint(layer, x, cos.to(x.dtype), sin.to(x.dtype), use_reentrant=False)
        return functional.cross_entropy(self.lm_head(self.norm(x))[0].float(), tokens[0, 1:])


def build_model(name):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Llama(*MODELS[name]).bfloat16()
    for parameter in model.to_empty(device="cuda").parameters():
        nn.init.normal_(parameter, std=0.02) if parameter.ndim > 1 else nn.init.ones_(parameter)
    return model


def build_optimizer(choice, model, lr):
    if choice == "adamw":
        return torch.optim.AdamW(model.parameters(), lr, fused=True)
    if choice == "torchao":
        from torchao.optim import CPUOffloadOptimizer

        return CPUOffloadOptimizer(model.parameters(), lr=lr, offload_gradients=True)
    offload, _, bits = choice.partition(":")
    return pm.Muon.for_model(
        model,
        lr,
        max_grad_norm=1.0,
        offload=None if offload == "default" else offload,
        state_bits=int(bits) if bits else None,
    )


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


def timed_backward(model, length):
    """The loss and the seconds, which include the last gradient's way to the host."""
    generator = torch.Generator("cuda").manual_seed(0)
    loss = model(torch.randint(VOCABULARY, (1, length + 1), device="cuda", generator=generator))
    start = now()
    loss.backward()
    return loss.detach(), now() - start


def take_peak():
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def transfer_seconds(optimizer, weights, rates):
    """The state goes both ways at once, and offloaded gradients only come in."""
    gradients = 2 * weights if optimizer.offload == "all" else 0
    state = optimizer.plan().host_bytes - gradients
    return (state / rates["both at once"] + gradients / rates["in"]) / 1e9


def measure(choice, arguments, rates):
    began, model = now(), build_model(arguments.model)
    weights = sum(parameter.numel() for parameter in model.parameters())
    take_peak()
    optimizer = build_optimizer(choice, model, arguments.lr)
    losses, backwards, steps, peaks = [], [], [], {}
    for number in range(arguments.steps):
        loss, seconds = timed_backward(model, arguments.tokens)
        start = now()
        if choice == "adamw":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        steps.append(now() - start)
        optimizer.zero_grad()
        losses.append(float(loss))
        backwards.append(seconds)
        if number == 0:
            peaks["first step"] = take_peak()
    peaks["later steps"] = take_peak()
    if arguments.save:
        saved = optimizer.state_dict()
        peaks["saving"] = take_peak()
    if arguments.load:
        optimizer.load_state_dict(saved)
        del saved
        timed_backward(model, arguments.tokens)
        optimizer.step()
        optimizer.zero_grad()
        peaks["loading and a step"] = take_peak()

    def usual(seconds):
        """The first step compiles, and the second captures graphs."""
        return f"{1e3 * statistics.median(seconds[2:]):.0f} ms (the first {seconds[0]:.1f} s)"

    print(f"{arguments.model}, {weights / 1e9:.2f} billion weights, {choice}")
    listed = ", ".join(f"{name} {peak / weights:.2f}" for name, peak in peaks.items())
    print(f"  peak: {max(peaks.values()) / weights:.2f} bytes a weight ({listed})")
    print(f"  step: {usual(steps)}; backward: {usual(backwards)}")
    if getattr(optimizer, "offload", None):
        print(f"  host: {optimizer.plan().host_bytes / weights:.2f} bytes a weight")
        print(f"  transfers alone: {1e3 * transfer_seconds(optimizer, weights, rates):.0f} ms")
    print("  losses:", *(f"{loss:.3f}" for loss in losses))
    if arguments.long_tokens:
        whole, added = [], []
        for _ in range(3):
            optimizer.zero_grad()
            whole.append(timed_backward(model, arguments.long_tokens)[1])
            if choice != "torchao":  # It cannot accumulate.
                added.append(timed_backward(model, arguments.long_tokens)[1])
        times = [f"{1e3 * statistics.median(each):.0f} ms" for each in (whole, added) if each]
        print(f"  backward at {arguments.long_tokens} tokens: {'; accumulating: '.join(times)}")
    print(f"  measured in {now() - began:.0f} s", flush=True)


def link_rates():
    """In GB/s each way. They bound an offloaded step."""
    size, device = 2**28, torch.device("cuda", torch.cuda.current_device())
    host, gpu = (
        host_bytes(2 * size, device),
        torch.empty(2 * size, dtype=torch.uint8, device=device),
    )
    inward = torch.cuda.Stream(), gpu[:size], host[:size]
    outward = torch.cuda.Stream(), host[size:], gpu[size:]
    rates = {}
    for name, ways in {"in": [inward], "out": [outward], "both at once": [inward, outward]}.items():
        for _ in range(2):
            start = now()
            for stream, target, source in ways * 8:
                with torch.cuda.stream(stream):
                    target.copy_(source, non_blocking=True)
            rates[name] = 8 * size / (now() - start) / 1e9
    listed = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
    print(f"{torch.cuda.get_device_name()}; the link in GB/s each way: {listed}")
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("choices", nargs="+", help="such as default, state, all:8, adamw, torchao")
    parser.add_argument("--model", choices=MODELS, default="llama-1b")
    parser.add_argument("--steps", type=int, default=5, help="3 or more")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument(
        "--long-tokens", type=int, help="also time the backward pass at this length"
    )
    parser.add_argument("--save", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--load", action="store_true", help="also load what was saved, and step")
    arguments = parser.parse_args()
    if arguments.steps < 3 or (arguments.load and not arguments.save):
        parser.error("--steps must be 3 or more, and --load needs --save")
    rates = link_rates()
    # torchao never frees its model, which would count towards the peaks after it.
    for choice in sorted(arguments.choices, key=lambda choice: choice == "torchao"):
        try:
            measure(choice, arguments, rates)
        except torch.OutOfMemoryError:
            print(f"{arguments.model}, {choice}: out of memory")
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
