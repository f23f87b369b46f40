"""Error against the SVD's polar factor on the momentum of pretrained language models.

    python benchmarks/accuracy.py [MODEL ...]

Needs transformers and gram-newton-schulz. On a CPU, the fp16 rows round to fp16 around fp32 sums.
"""

import statistics
import sys
from pydoc_data.topics import topics

import torch
from gram_newton_schulz import GramNewtonSchulz
from torch.optim._muon import _zeropower_via_newtonschulz
from transformers import AutoModelForCausalLM, AutoTokenizer

import polarmesh as pm
from polarmesh.ortho.backends import torch_path
from polarmesh.ortho.planning.planner import kernel_plan

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
STEPS, BATCH, CONTEXT = 8, 4, 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def momenta(name):
    """Of the first, middle and last blocks, after a few batches of Python's reference manual."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    blocks = (0, model.config.num_hidden_layers // 2, model.config.num_hidden_layers - 1)
    for key, param in model.named_parameters():
        param.requires_grad_(param.ndim == 2 and any(f".{block}." in key for block in blocks))
    params = [param for param in model.parameters() if param.requires_grad]
    tokens = AutoTokenizer.from_pretrained(name)("\n".join(topics.values())).input_ids
    batches = torch.tensor(tokens[: STEPS * BATCH * CONTEXT], device=DEVICE)
    buffers = [torch.zeros_like(param) for param in params]
    for batch in batches.view(STEPS, BATCH, CONTEXT):
        gradients = torch.autograd.grad(model(batch, labels=batch).loss, params)
        torch._foreach_lerp_(buffers, gradients, 0.05)
    return buffers


def as_on_the_gpu(x):
    program = kernel_plan(pm.Schedule.named("default"), x.shape).program
    return torch_path.run(program, torch_path.normalise(x[None]).half())[0]


def main(models):
    peer = GramNewtonSchulz(ns_use_kernels=DEVICE == "cuda", compile_kwargs=None)
    jordan = pm.Schedule.named("jordan").steps[0]
    contenders = {
        "gram-newton-schulz": peer,
        "torch.optim.Muon": lambda x: _zeropower_via_newtonschulz(x, jordan, 5, 1e-7),
        f"polarmesh on {DEVICE}": pm.orthogonalize,
        "polarmesh, the kernels' plan in fp16": as_on_the_gpu,
    }
    errors = {name: [] for name in contenders}
    for x in (x for model in models for x in momenta(model)):
        u, _, vh = torch.linalg.svd(x.double(), full_matrices=False)
        for name, orthogonalize in contenders.items():
            errors[name].append(float((orthogonalize(x) - u @ vh).norm() / min(x.shape) ** 0.5))
    baseline = errors["gram-newton-schulz"]
    print(f"{len(baseline)} matrices: best, mean, worst, and the most above gram-newton-schulz")
    for name, own in errors.items():
        excess = max(ours - theirs for ours, theirs in zip(own, baseline, strict=True))
        print(f"{name:38}{min(own):.3f}  {statistics.mean(own):.3f}  {max(own):.3f}  {excess:+.3f}")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
