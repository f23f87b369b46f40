"""Trains one GPT with polarmesh, torch.optim.Muon plus AdamW, and AdamW alone.

Each takes its learning rate from the same sweep on seed 0, then runs three seeds. The two Muons get
the same matrices and the same AdamW settings, so only the iteration and its speed differ.

    python benchmarks/quality.py quality.json
"""

import argparse
import json
import multiprocessing
import time
from pathlib import Path

import torch

import polarmesh as pm
from polarmesh.train.model import GPT, summed_loss
from polarmesh.train.text import Windows, read_text

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 8, 8, 512, 256, 32
RATES = 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 16e-3
NAMES = "polarmesh", "torch.optim.Muon", "AdamW"
SEEDS = 0, 1, 2
READINGS = 10
BETAS = 0.9, 0.95


def optimizers(name, model, lr):
    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in hidden)]
    muon = {"lr": lr, "weight_decay": 0.1, "adjust_lr_fn": "match_rms_adamw"}
    adamw = {"lr": lr, "weight_decay": 0.1, "betas": BETAS, "fused": hidden[0].is_cuda}
    if name == "polarmesh":
        groups = [{"params": hidden}, {"params": others, "use_muon": False}]
        return [pm.Muon(groups, adamw_betas=BETAS, **muon)]
    if name == "torch.optim.Muon":
        return [torch.optim.Muon(hidden, **muon), torch.optim.AdamW(others, **adamw)]
    return [torch.optim.AdamW(model.parameters(), **adamw)]


def train(name, lr, seed, steps, windows, device):
    """(seconds of training, validation loss) at even intervals."""
    model = GPT(LAYERS, HEADS, WIDTH, CONTEXT, seed).to(device)
    own = optimizers(name, model, lr)
    batches = torch.stack([windows.batch(seed, step, BATCH) for step in range(steps)]).to(device)
    held_out, curve, seconds = windows.validation().to(device), [], 0.0

    def loss_on(batch):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return summed_loss(model, batch) / batch[:, 1:].numel()

    for stretch in torch.arange(steps).chunk(READINGS):
        began = time.perf_counter()
        for step in stretch.tolist():
            loss_on(batches[step]).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in own:
                for group in optimizer.param_groups:  # up for a tenth of the run, then down to 0
                    group["lr"] = lr * min(10 * (step + 1) / steps, (steps - step) / (0.9 * steps))
                optimizer.step()
                optimizer.zero_grad()
        norm.item()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds += time.perf_counter() - began
        with torch.no_grad():
            curve.append((seconds, loss_on(held_out).item()))
    return curve


def sweep(name, steps, windows, device):
    """The final loss at each learning rate."""
    return {lr: round(train(name, lr, 0, steps, windows, device)[-1][1], 4) for lr in RATES}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--text", type=Path, help="default: Python's standard library")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    text, results = read_text(options.text), {}
    setting = options.steps, Windows(text, CONTEXT), device
    # The sweeps are not timed, so they share the GPU.
    with multiprocessing.get_context("spawn").Pool(len(NAMES)) as pool:
        sweeps = pool.starmap(sweep, [(name, *setting) for name in NAMES])
    for name, finals in zip(NAMES, sweeps, strict=True):
        best = min(finals, key=finals.get)
        train(name, best, 0, 3, *setting[1:])  # compiles the kernels
        curves = [train(name, best, seed, *setting) for seed in SEEDS]
        results[name] = {"sweep": finals, "lr": best, "curves": curves}
        print(name, finals, [(round(t, 2), round(loss, 4)) for *_, (t, loss) in curves], flush=True)
        options.out.write_text(json.dumps({"text_bytes": len(text.data), "optimizers": results}))


if __name__ == "__main__":
    main()
