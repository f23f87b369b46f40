"""A tiny Llama under the real Trainer. As a script, it is one of two ranks."""

import sys
from pathlib import Path

import torch
import transformers

import polarmesh as pm


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def arguments(folder, **more):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "weight_decay": 0.1}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return transformers.TrainingArguments(str(folder), **settings | quiet | more)


def train(model, args, resume=None, **options):
    """Every step takes all of the data, so that the number of ranks does not matter."""
    rows = torch.randint(50, (8, 12), generator=torch.Generator().manual_seed(0))
    args.per_device_train_batch_size = len(rows) // args.world_size
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=pm.for_trainer(args, **options),
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.optimizer.optimizer


if __name__ == "__main__":
    folder, model, resumed = Path(sys.argv[1]), tiny_llama(), tiny_llama()
    optimizer = train(model, arguments(folder, ddp_backend="gloo"), wire_bits=32)
    torch.distributed.barrier()
    args = arguments(folder / "resumed", ddp_backend="gloo")
    train(resumed, args, folder / "checkpoint-2", wire_bits=32)
    owners = {row.owner for row in optimizer.plan() if row.algorithm == "muon"}
    result = {"whole": model.state_dict(), "resumed": resumed.state_dict(), "owners": list(owners)}
    torch.save(result, folder / f"rank{args.process_index}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
