"""Times a step, a save and a load through each way in which users call polarmesh.

    python benchmarks/interfaces.py [--rounds N] [--dion] [--files] [CASE ...]

A case's name may have * as a wildcard. The models are real architectures with random weights and
gradients. Fused AdamW takes turns with polarmesh on the same parameters, and so does dion if asked.
The last column is the step's time over a floor for its products and its bytes, so that the worst
gaps stand out. Needs transformers, accelerate, peft, timm and diffusers.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import tempfile
import time
from fnmatch import fnmatchcase

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import polarmesh as pm
from polarmesh.bench.muon import links, measure, timing
from polarmesh.bench.muon.contenders import contenders
from polarmesh.bench.muon.network import Network
from polarmesh.optim.rules import BUILT_IN

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
RANKS = 8
# What an H100 sustains.
FLOPS_A_SECOND, BYTES_A_SECOND = 633e12, 3e12


def hugging_face(kind, **sizes):
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(kind, **sizes)
    if kind in ("bert", "t5"):
        return transformers.AutoModel.from_config(config)
    return transformers.AutoModelForCausalLM.from_config(config)


def decoder(kind, layers, width, hidden, heads, kv_heads, vocabulary, **others):
    return functools.partial(
        hugging_face, kind, num_hidden_layers=layers, hidden_size=width, intermediate_size=hidden,
        num_attention_heads=heads, num_key_value_heads=kv_heads, vocab_size=vocabulary, **others,
    )  # fmt: skip


def from_library(library, name, *arguments, **keywords):
    return lambda: getattr(importlib.import_module(library), name)(*arguments, **keywords)


def lora():
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    return peft.get_peft_model(MODELS["qwen2-1.5b"](), config)


MODELS = {
    "smollm-135m": decoder("llama", 30, 576, 1536, 9, 3, 49152, tie_word_embeddings=True),
    "qwen2-1.5b": decoder("qwen2", 28, 1536, 8960, 12, 2, 151936, tie_word_embeddings=True),
    "phi3-4-layers": decoder("phi3", 4, 3072, 8192, 32, 32, 32064),
    "qwen3-moe-2-layers": decoder("qwen3_moe", 2, 2048, 6144, 32, 4, 32000),
    "bert": functools.partial(hugging_face, "bert"),
    "t5": functools.partial(hugging_face, "t5"),
    "lora": lora,
    "resnet50": from_library("timm", "create_model", "resnet50"),
    "convnext": from_library("timm", "create_model", "convnext_base"),
    "vit-l": from_library("timm", "create_model", "vit_large_patch16_224"),
    "unet": from_library("diffusers", "UNet2DConditionModel"),
    "dit": from_library("diffusers", "DiTTransformer2DModel"),
}
OPTIONS = {
    **{rule: {"rule": rule} for rule in BUILT_IN if rule != "muon"},
    **{f"{bits}-bits": {"state_bits": bits} for bits in (32, 16, 8)},
    "default-schedule": {"schedule": "default"},
    "cautious": {"cautious_decay": True},
    "clipping": {"max_grad_norm": 1.0},
    "stats": {"track_stats": True},
    "per-head": {"per_head": True},
}


def through_trainer(model):
    transformers = importlib.import_module("transformers")
    args = transformers.TrainingArguments(tempfile.gettempdir(), report_to=[])
    trainer = transformers.Trainer(model, args, optimizer_cls_and_kwargs=pm.for_trainer(args))
    return trainer.create_optimizer()


def through_constructor(model):
    return pm.Muon(model.named_parameters())


# A case is a model and its optimizers by name. Cases that end in "fsdp2" shard the model.
CASES = {name: (name, {"for_model": pm.Muon.for_model}) for name in MODELS}
for model_name in "smollm-135m", "phi3-4-layers":
    CASES[model_name][1].update(Muon=through_constructor, for_trainer=through_trainer)
    CASES[f"{model_name} fsdp2"] = model_name, {"for_model": pm.Muon.for_model}
    CASES[f"{model_name} options"] = (
        model_name,
        {name: functools.partial(pm.Muon.for_model, **each) for name, each in OPTIONS.items()},
    )


def dion_for(model, plan, mesh):
    """With gram-newton-schulz's kernels where they are installed, and polarmesh's routing."""
    groups = {"muon": [], "adamw": []}
    for name, param in model.named_parameters():
        if param.requires_grad:
            groups[plan[name].algorithm].append(param)
    return importlib.import_module("dion").Muon(
        [{"params": params, "algorithm": name} for name, params in groups.items() if params],
        mesh,
        nesterov=True,
        use_triton=DEVICE.type == "cuda",
        use_gram_newton_schulz=bool(importlib.util.find_spec("gram_newton_schulz")),
    )


def floor_seconds(plan, itemsize):
    """The products, two readings of the gradients, and a trip of the weights and the state."""
    flops = contenders(DEVICE, "auto")[0].flops
    trained = [row for row in plan if row.state_bytes]
    products = sum(flops(*sorted(shape)) for row in trained for shape in row.matrices)
    weights = sum(torch.Size(row.shape).numel() for row in trained)
    nbytes = 4 * itemsize * weights + 2 * sum(plan.state_bytes.values())
    return products / FLOPS_A_SECOND + nbytes / BYTES_A_SECOND


def save_and_load(optimizer):
    """Seconds for each, through a file."""
    with tempfile.NamedTemporaryFile() as file:
        saving = measure.seconds(lambda: torch.save(optimizer.state_dict(), file.name), DEVICE)
        loading = measure.seconds(lambda: optimizer.load_state_dict(torch.load(file.name)), DEVICE)
    return saving, loading


@contextlib.contextmanager
def built(case):
    """The case's model, and its mesh if it is sharded over simulated ranks."""
    with DEVICE:
        model = MODELS[CASES[case][0]]().bfloat16()
    if not case.endswith("fsdp2"):
        yield model, None
        return
    link = links.IdealGpuLink() if DEVICE.type == "cuda" else links.HostLink(None)
    with Network(DEVICE, link).as_rank(0, RANKS):
        mesh = init_device_mesh(DEVICE.type, (RANKS,), mesh_dim_names=(case,))
        for block in [*model.model.layers, model]:
            fully_shard(block, mesh=mesh)
        yield model, mesh


def report(case, rounds, with_dion, saves):
    with built(case) as (model, mesh):
        params = [param for param in model.parameters() if param.requires_grad]
        optimizers = {name: make(model) for name, make in CASES[case][1].items()}
        plans = {name: optimizer.plan() for name, optimizer in optimizers.items()}
        optimizers["AdamW"] = torch.optim.AdamW(params, fused=True)
        if with_dion and "for_model" in plans:
            optimizers["dion"] = dion_for(model, plans["for_model"], mesh)

        def give_gradients():
            for param in params:
                param.grad = torch.empty_like(param).normal_()

        firsts = {}
        for name, optimizer in optimizers.items():
            give_gradients()
            began = time.perf_counter()
            optimizer.step()
            firsts[name] = time.perf_counter() - began
            measure.seconds(optimizer.step, DEVICE, 2)
        steps = {name: timing.Step(give_gradients, each.step) for name, each in optimizers.items()}
        for name, found in timing.time_steps(steps, DEVICE, rounds).items():
            if isinstance(found, str):
                print(f"{case:24}{name:18}{found}")
                continue
            step = found.queued or found.idle
            line = f"{case:24}{name:18}{1e3 * step:9.2f}{1e3 * found.host:9.2f}{firsts[name]:9.1f}"
            files = save_and_load(optimizers[name]) if saves and not mesh else ()
            line += "".join(f"{seconds:9.2f}" for seconds in files).ljust(18)
            if name in plans:
                floor = floor_seconds(plans[name], params[0].itemsize) / (RANKS if mesh else 1)
                line += f"{step / floor:9.2f}"
            print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=["*"], help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dion", action="store_true", help="it compiles for a minute a model")
    parser.add_argument("--files", action="store_true", help="time saving and loading too")
    options = parser.parse_args()
    chosen = [case for case in CASES if any(fnmatchcase(case, each) for each in options.cases)]
    if not chosen:
        parser.error(f"no case has such a name; choose from {', '.join(CASES)}")
    headings = "step ms", "host ms", "first s", "save s", "load s", "/ floor"
    print(" " * 42 + "".join(f"{heading:>9}" for heading in headings))
    for case in chosen:
        report(case, options.rounds, options.dion, options.files)
        gc.collect()


if __name__ == "__main__":
    main()
