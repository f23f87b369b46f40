"""Times polarmesh and DeepSpeed's own Muon inside the real DeepSpeed, as one rank of several.

    python benchmarks/zero.py --set llama-1b --ranks 8 --stage 2 --stage 3

The network is simulated, as in `polarmesh bench step --ranks`. DeepSpeed's Muon does part of its
work in the backward pass, so this times a backward pass and a step together. The model's gradients
cost nothing to compute, and an optimizer that does nothing shows what ZeRO itself takes.
"""

import argparse
import gc
import os
import sys
from functools import partial

import torch

import polarmesh as pm
from polarmesh.bench.muon import links, measure, shapes
from polarmesh.bench.muon.network import Network
from polarmesh.bench.muon.run import device_named


class Noise(torch.autograd.Function):
    """A loss whose gradient is the given noise."""

    @staticmethod
    def forward(context, weight, noise):
        context.noise = noise
        return weight.new_zeros(())

    @staticmethod
    def backward(context, _):
        return context.noise.clone(), None


class Layer(torch.nn.Module):
    def __init__(self, sides, device):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.randn(s, device=device) * 0.02 for s in sides)

    def forward(self, x, noises):
        return x + sum(Noise.apply(weight, noises[weight.shape]) for weight in self.weights)


class Model(torch.nn.Module):
    def __init__(self, name, device):
        super().__init__()
        batches = shapes.model_batches(name)
        depth = min(count for count, *_ in batches)
        sides = [(rows, cols) for count, rows, cols in batches for _ in range(count // depth)]
        self.layers = torch.nn.ModuleList(Layer(sides, device) for _ in range(depth))
        self.noises = {s: torch.randn(s, device=device).bfloat16() / 1e4 for s in sides}

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, self.noises)
        return x


class Nothing(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.0})

    def step(self):
        pass


def engine_for(contender, name, stage, device):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_scatter": False},
    }
    model, optimizer = Model(name, device), None
    if contender == "deepspeed":
        config["optimizer"] = {"type": "Muon", "params": {"lr": 1e-3, "torch_adam": True}}
    else:
        optimizer = (pm.Muon if contender == "polarmesh" else Nothing)(model.parameters())
    return deepspeed.initialize(
        model=model, optimizer=optimizer, model_parameters=model.parameters(), config=config
    )[0]


def iterate(engine, x):
    engine.backward(engine(x))
    engine.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--set", default="llama-1b")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--stage", type=int, action="append", choices=(1, 2, 3))
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    device = torch.empty(0, device=device_named("auto")).device
    link = links.IdealGpuLink() if device.type == "cuda" else links.HostLink(None)
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": str(arguments.ranks)}
    x = torch.zeros((), device=device, dtype=torch.bfloat16, requires_grad=True)
    with Network(device, link).as_rank(0, arguments.ranks):
        for stage in arguments.stage or [2, 3]:
            calls = {}
            for contender in "nothing", "polarmesh", "deepspeed":
                engine = engine_for(contender, arguments.set, stage, device)
                calls[contender] = partial(iterate, engine, x)
                first = measure.seconds(calls[contender], device, 4)
                print(f"ZeRO {stage}, {contender}: warm after {4 * first:.1f} s", file=sys.stderr)
            times = measure.median_seconds([*calls.values()], device, arguments.rounds)
            base, ours, theirs = (1e3 * seconds for seconds in times)
            print(
                f"ZeRO {stage} takes {base:.1f} ms. polarmesh adds {ours - base:.1f} ms, and "
                f"DeepSpeed's Muon {theirs - base:.1f} ms.",
                flush=True,
            )
            del calls, engine
            gc.collect()


if __name__ == "__main__":
    main()
