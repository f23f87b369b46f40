"""Fine-tunes two pretrained models with AdamW and with Muon, to compare their best learning rates.

    python benchmarks/finetuning.py finetuning.jsonl --jobs 8

pythia  learns to predict the next token of Python's standard library
minilm  learns to match that library's docstrings with their functions

Each is trained fully and with LoRA. It needs transformers and peft, and downloads the models.
Each run adds a line of JSON to the file as it ends. Runs that the file has are not repeated.
"""

import argparse
import ast
import functools
import json
import multiprocessing
import random
import statistics
import sysconfig
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import peft
import torch
import transformers
from torch.nn import functional

import polarmesh as pm

MODELS = {"pythia": "EleutherAI/pythia-14m", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}
BATCH = {"pythia": 8, "minilm": 32}
LOWEST_RATES = {"full": 5e-5, "lora": 4e-4}
RATES = 4  # Each is twice the one before.
HELD_OUT_BATCHES = 24


class Run(NamedTuple):
    model: str
    mode: str
    optimizer: str
    lr: float
    seed: int
    steps: int


def source_files():
    """In a fixed order. The last ones are held out, so no file is on both sides."""
    root = Path(sysconfig.get_path("stdlib"))
    skipped = {"site-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
    files = sorted(path for path in root.rglob("*.py") if skipped.isdisjoint(path.parts))
    random.Random(0).shuffle(files)
    return [path.read_text(errors="replace") for path in files]


def windows(texts, tokenizer):
    """(examples, 128) tokens, from the start of each file."""
    rows = []
    for tokens in tokenizer([text[:12_000] for text in texts])["input_ids"]:
        rows += [tokens[start : start + 128] for start in range(0, len(tokens) - 127, 128)]
    return torch.tensor(rows)


def pairs(texts, tokenizer):
    """(examples, 2, 64) tokens: a docstring's first paragraph, and its function without it."""
    found = {}
    for node in (node for text in texts for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.FunctionDef) and (doc := ast.get_docstring(node)) and node.body[1:]:
            node.body = node.body[1:]
            found[doc.split("\n\n")[0]] = ast.unparse(node)
    encode = functools.partial(tokenizer, padding="max_length", truncation=True, max_length=64)
    sides = [encode(list(side))["input_ids"] for side in (found, found.values())]
    return torch.tensor(sides).transpose(0, 1)


def examples(name):
    """Those to train on, and those that are held out."""
    texts, tokenizer = source_files(), transformers.AutoTokenizer.from_pretrained(MODELS[name])
    encode, border = windows if name == "pythia" else pairs, len(texts) * 4 // 5
    training, held_out = encode(texts[:border], tokenizer), encode(texts[border:], tokenizer)
    order = torch.randperm(len(held_out), generator=torch.Generator().manual_seed(0))
    return training, held_out[order[: HELD_OUT_BATCHES * BATCH[name]]]


def loss_of(name, model, batch):
    if name == "pythia":
        return model(input_ids=batch, labels=batch).loss
    tokens = batch.flatten(0, 1)
    mask = tokens != 0
    sums = (model(input_ids=tokens, attention_mask=mask).last_hidden_state * mask[..., None]).sum(1)
    docstrings, functions = functional.normalize(sums).unflatten(0, (-1, 2)).unbind(1)
    matches = torch.arange(len(batch), device=batch.device)
    return functional.cross_entropy(20 * docstrings @ functions.T, matches)


def train(run, training, held_out):
    """The held-out loss before and after, with a warm-up of a tenth and then a linear decay."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_float32_matmul_precision("high")
    torch.manual_seed(run.seed)
    kind = transformers.AutoModelForCausalLM if run.model == "pythia" else transformers.AutoModel
    model = kind.from_pretrained(MODELS[run.model], dtype=torch.float32)
    if run.mode == "lora":
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    model, size = model.to(device), BATCH[run.model]
    trained = [param for param in model.parameters() if param.requires_grad]
    if run.optimizer == "adamw":
        optimizer = torch.optim.AdamW(trained, run.lr, weight_decay=0.01, fused=True)
    else:
        optimizer = pm.Muon.for_model(model, run.lr, weight_decay=0.01)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, run.steps // 10, run.steps)

    @torch.no_grad()
    def evaluate():
        batches = held_out.to(device).split(size)
        return statistics.fmean(float(loss_of(run.model, model.eval(), it)) for it in batches)

    before = evaluate()
    epochs = 1 + run.steps * size // len(training)
    order = torch.cat([torch.randperm(len(training)) for _ in range(epochs)])
    model.train()
    for batch in training[order[: run.steps * size]].to(device).split(size):
        loss_of(run.model, model, batch).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return run._asdict() | {"before": before, "loss": evaluate()}


def result_of(job):
    return train(*job)


def print_summary(results):
    cases = defaultdict(list)
    for result in sorted(results, key=lambda result: result["seed"]):
        cases[result["model"], result["mode"], result["optimizer"], result["lr"]].append(result)
    for (model, mode, optimizer, lr), seeds in sorted(cases.items()):
        losses = [result["loss"] for result in seeds]
        print(
            f"{model:8}{mode:6}{optimizer:7}{lr:<8g}from {seeds[0]['before']:.3f} to "
            f"{statistics.fmean(losses):.3f}, the mean of",
            *(f"{loss:.3f}" for loss in losses),
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--jobs", type=int, default=1, help="processes that share the device")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    options.out.touch()
    results = [json.loads(line) for line in options.out.read_text().splitlines()]
    done = {Run(*(result[field] for field in Run._fields)) for result in results}
    data = {name: examples(name) for name in MODELS}
    runs = [
        Run(name, mode, optimizer, lowest * 2**doublings, seed, options.steps)
        for seed in range(options.seeds)
        for doublings in range(RATES)
        for name in MODELS
        for mode, lowest in LOWEST_RATES.items()
        for optimizer in ("adamw", "muon")
    ]
    jobs = [(run, *data[run.model]) for run in runs if run not in done]
    # Forked workers need not import transformers again. This process has not touched the GPU.
    with multiprocessing.get_context("fork").Pool(options.jobs, torch.set_num_threads, [1]) as pool:
        for result in pool.imap_unordered(result_of, jobs):
            results.append(result)
            with options.out.open("a") as file:
                print(json.dumps(result), file=file)
    print_summary(results)


if __name__ == "__main__":
    main()
