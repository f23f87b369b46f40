"""A tiny Llama under the real Trainer."""

import torch
import transformers

import polarmesh as pm

ROWS = torch.randint(50, (8, 12), generator=torch.Generator().manual_seed(0))


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def spoiled(model):
    """So that a run that starts again, instead of resuming, ends elsewhere."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter)
    return model


def arguments(folder, **more):
    settings = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.01, "weight_decay": 0.1}
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
    return transformers.TrainingArguments(str(folder), **settings | quiet | more)


def train(model, args, resume=None, **options):
    """Every step takes all of the data, so that the number of ranks does not matter."""
    args.per_device_train_batch_size = len(ROWS) // args.world_size
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
        optimizer_cls_and_kwargs=pm.for_trainer(args, **options),
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer.optimizer.optimizer
