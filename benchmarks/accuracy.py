"""Errors of the update on the momentum of pretrained language models.

    python benchmarks/accuracy.py [--table iterations|widths] [MODEL ...]

iterations   each library's Newton-Schulz, against the SVD's polar factor
widths       pm.Muon's update with each `state_bits`, against that with fp32 state

Needs transformers, and for `iterations` gram-newton-schulz. On a CPU, the fp16 rows round to fp16
around fp32 sums.
"""

import argparse
import statistics
from collections import defaultdict
from pydoc_data.topics import topics

import torch
from torch.optim._muon import _zeropower_via_newtonschulz
from transformers import AutoModelForCausalLM, AutoTokenizer

import polarmesh as pm
from polarmesh.ortho.backends import torch_path
from polarmesh.ortho.planning.planner import kernel_plan

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
STEPS, BATCH, CONTEXT = 8, 4, 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gradients(name):
    """For each matrix of the first, middle and last blocks: on batches of Python's manual."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    blocks = (0, model.config.num_hidden_layers // 2, model.config.num_hidden_layers - 1)
    for key, param in model.named_parameters():
        param.requires_grad_(param.ndim == 2 and any(f".{block}." in key for block in blocks))
    params = [param for param in model.parameters() if param.requires_grad]
    tokens = AutoTokenizer.from_pretrained(name)("\n".join(topics.values())).input_ids
    batches = torch.tensor(tokens[: STEPS * BATCH * CONTEXT], device=DEVICE)
    by_step = [
        torch.autograd.grad(model(batch, labels=batch).loss, params)
        for batch in batches.view(STEPS, BATCH, CONTEXT)
    ]
    return zip(*by_step, strict=True)


def momentum(history):
    buffer = torch.zeros_like(history[0])
    for gradient in history:
        buffer.lerp_(gradient, 0.05)
    return buffer


def last_update(history, **options):
    """What pm.Muon adds to the weights in its last step, and the momentum that it then holds."""
    weights = torch.nn.Parameter(torch.zeros_like(history[0]))
    # Only the last step's iteration matters, so the earlier ones take the cheapest.
    optimizer = pm.Muon([weights], lr=0, weight_decay=0, ns_steps=1, **options)
    for number, weights.grad in enumerate(history, start=1):
        if number == len(history):
            optimizer.param_groups[0].update(lr=1, ns_steps=None, ns_coefficients=None)
        optimizer.step()
    return weights.detach(), optimizer.state_dict()["state"][0]["momentum_buffer"].float()


def distance(x, reference):
    return float((x - reference).norm() / reference.norm())


def polar(x):
    u, _, vh = torch.linalg.svd(x.double(), full_matrices=False)
    return u @ vh


def as_on_the_gpu(x):
    program = kernel_plan(pm.Schedule.named("default"), x.shape).program
    return torch_path.run(program, torch_path.normalise(x[None]).half())[0]


def iterations(histories):
    from gram_newton_schulz import GramNewtonSchulz

    peer = GramNewtonSchulz(ns_use_kernels=DEVICE == "cuda", compile_kwargs=None)
    jordan = pm.Schedule.named("jordan").steps[0]
    contenders = {
        "gram-newton-schulz": peer,
        "torch.optim.Muon": lambda x: _zeropower_via_newtonschulz(x, jordan, 5, 1e-7),
        f"polarmesh on {DEVICE}": pm.orthogonalize,
        "polarmesh, the kernels' plan in fp16": as_on_the_gpu,
    }
    errors = {name: [] for name in contenders}
    for x in map(momentum, histories):
        exact = polar(x)
        for name, orthogonalize in contenders.items():
            errors[name].append(distance(orthogonalize(x), exact))
    baseline = errors["gram-newton-schulz"]
    print(f"{len(baseline)} matrices: best, mean, worst, and the most above gram-newton-schulz")
    for name, own in errors.items():
        excess = max(ours - theirs for ours, theirs in zip(own, baseline, strict=True))
        print(f"{name:38}{min(own):.3f}  {statistics.mean(own):.3f}  {max(own):.3f}  {excess:+.3f}")


def widths(histories):
    errors = defaultdict(list)
    for history in histories:
        wide, wide_momentum = last_update(history)
        exact = polar(history[-1].lerp(wide_momentum, 0.95))
        # Each update has the factor of "original", and the opposite sign.
        factor = -(max(1, wide.shape[0] / wide.shape[1]) ** 0.5)
        errors["32 bits: update from polar"].append(distance(wide / factor, exact))
        for bits in 16, 8:
            update, stored = last_update(history, state_bits=bits)
            errors[f"{bits} bits: momentum from 32 bits'"].append(distance(stored, wide_momentum))
            errors[f"{bits} bits: update from 32 bits'"].append(distance(update, wide))
            errors[f"{bits} bits: update from polar"].append(distance(update / factor, exact))
    print(f"{len(histories)} matrices: best, mean and worst")
    for name, own in errors.items():
        print(f"{name:38}{min(own):.4f}  {statistics.mean(own):.4f}  {max(own):.4f}")


def main():
    tables = {"iterations": iterations, "widths": widths}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--table", choices=tables, help="default: both")
    options = parser.parse_args()
    histories = [history for model in options.models for history in gradients(model)]
    for name in [options.table] if options.table else tables:
        tables[name](histories)


if __name__ == "__main__":
    main()
