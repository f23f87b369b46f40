"""Errors of the update on real momenta.

    python benchmarks/accuracy.py [--table iterations|widths] [MODEL ...]
    python benchmarks/accuracy.py --table training [--width N]

iterations   each library's Newton-Schulz against the exact polar factor, on pretrained models
widths       pm.Muon's update with each `state_bits`, against that with fp32 state, on the same
training     `iterations` on a GPT that is wide enough to deflate, early and late in its training

The first two need transformers, and all but `widths` gram-newton-schulz. On a CPU, the fp16 row
rounds to fp16 around fp32 sums.
"""

import argparse
import statistics
from collections import defaultdict
from pydoc_data.topics import topics

import torch
from torch.optim._muon import _zeropower_via_newtonschulz

import polarmesh as pm
from polarmesh.ortho.backends import torch_path
from polarmesh.ortho.planning.planner import kernel_plan
from polarmesh.train.model import GPT, summed_loss
from polarmesh.train.text import Windows, read_text

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
STEPS, BATCH, CONTEXT = 8, 4, 256
READINGS = 30, 300, 600
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gradients(name):
    """For each matrix of the first, middle and last blocks: on batches of Python's manual."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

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
    """Through the eigenvectors of the Gram matrix, since a GPU takes seconds for an SVD."""
    if x.shape[0] > x.shape[1]:
        return polar(x.T).T
    x = x.double()
    directions = torch.linalg.eigh(x @ x.T)[1]
    return directions @ torch.nn.functional.normalize(directions.T @ x, eps=1e-300)


def as_on_the_gpu(x):
    program = kernel_plan(pm.Schedule.named("fast"), x.shape).program
    return torch_path.run(program, torch_path.normalise(x[None]).half())[0]


def iterations(histories):
    compare("pretrained", [*map(momentum, histories)])


def training(width):
    """Three layers, on batches of 8,192 bytes of Python's standard library."""
    model, windows = (
        GPT(3, width // 128, width, CONTEXT).to(DEVICE),
        Windows(read_text(None), CONTEXT),
    )
    optimizer = pm.Muon.for_model(model, adamw_betas=(0.9, 0.95))
    for step in range(1, READINGS[-1] + 1):
        with torch.autocast(DEVICE, torch.bfloat16):
            summed_loss(model, windows.batch(0, step, 32).to(DEVICE)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 4 / width * min(1, step / READINGS[0])
        optimizer.step()
        optimizer.zero_grad()
        if step in READINGS:
            states = optimizer.state_dict()["state"].values()
            momenta = [state["momentum_buffer"] for state in states if "momentum_buffer" in state]
            long = [x for x in momenta if max(x.shape) == 4 * width]
            squares = [x.split(width) for x in momenta if max(x.shape) < 4 * width]
            compare(f"step {step}, long", long)
            compare(f"step {step}, square", [x for parts in squares for x in parts])


def compare(title, momenta):
    from gram_newton_schulz import GramNewtonSchulz

    peer = GramNewtonSchulz(ns_use_kernels=DEVICE == "cuda", compile_kwargs=None)
    jordan = pm.Schedule.named("jordan").steps[0]
    contenders = {
        "gram-newton-schulz": peer,
        "torch.optim.Muon": lambda x: _zeropower_via_newtonschulz(x, jordan, 5, 1e-7),
        f'"default" on {DEVICE}': pm.orthogonalize,
        f'"fast" on {DEVICE}': lambda x: pm.orthogonalize(x, "fast"),
    }
    if DEVICE == "cpu":
        contenders["the kernels' plan in fp16"] = as_on_the_gpu
    errors = {name: [] for name in contenders}
    for x in momenta:
        exact = polar(x)
        for name, orthogonalize in contenders.items():
            errors[name].append(distance(orthogonalize(x), exact))
    baseline = errors["gram-newton-schulz"]
    print(f"{title}, {len(baseline)} matrices: best, mean, worst, and the most above the first")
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
    parser.add_argument("--table", choices=[*tables, "training"], help="default: the first two")
    parser.add_argument("--width", type=int, default=2048, help="of the GPT in `training`")
    options = parser.parse_args()
    if options.table == "training":
        training(options.width)
        return
    histories = [history for model in options.models for history in gradients(model)]
    for name in [options.table] if options.table else tables:
        tables[name](histories)


if __name__ == "__main__":
    main()
