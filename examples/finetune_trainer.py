"""Fine-tune a language model with the Hugging Face Trainer and Muon.

    python finetune_trainer.py --text book.txt
    python finetune_trainer.py --text book.txt --resume runs/finetune/checkpoint-50
    torchrun --nproc-per-node 2 finetune_trainer.py --text book.txt

It needs `pip install transformers accelerate`.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import polarmesh as pm

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--text", type=Path, default=argparse.__file__)
parser.add_argument("--only", default="", help="train only parameters whose names contain this")
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--out", default="runs/finetune")
parser.add_argument("--resume", help="a checkpoint's folder")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8"), verbose=False).input_ids)
rows = tokens.unfold(0, size=args.context, step=args.context)
dataset = [{"input_ids": row, "labels": row} for row in rows]

model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
for name, parameter in model.named_parameters():
    parameter.requires_grad_(args.only in name)

settings = TrainingArguments(
    args.out,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch_size,
    learning_rate=args.lr,
    weight_decay=0.01,
    save_steps=args.save_every,
    logging_steps=1,
    report_to="none",
)
trainer = Trainer(
    model, settings, train_dataset=dataset, optimizer_cls_and_kwargs=pm.for_trainer(settings)
)
trainer.train(resume_from_checkpoint=args.resume)
