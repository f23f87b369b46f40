"""Train with Accelerate and Muon. The ranks divide the matrices among them.

    python accelerate_loop.py
    torchrun --nproc-per-node 2 accelerate_loop.py
    python accelerate_loop.py --resume runs/accelerate/step-20

It needs `pip install accelerate`.
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn

import polarmesh as pm

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--save-every", type=int, default=20)
parser.add_argument("--out", default="runs/accelerate")
parser.add_argument("--resume", help="a checkpoint's folder")
args = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(0)
teacher = torch.randn(32, 4)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 4))
optimizer = pm.Muon.for_model(model, lr=0.02, comm="auto")
model, optimizer = accelerator.prepare(model, optimizer)
if args.resume:
    accelerator.load_state(args.resume)

first = int(args.resume.rpartition("-")[2]) if args.resume else 0
for step in range(first + 1, args.steps + 1):
    batch = torch.randn(256, 32, generator=torch.Generator().manual_seed(step))
    inputs = batch[accelerator.process_index :: accelerator.num_processes]
    labels = (inputs @ teacher).argmax(1).to(accelerator.device)
    loss = nn.functional.cross_entropy(model(inputs.to(accelerator.device)), labels)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    accelerator.print(f"step {step} loss {accelerator.gather(loss.detach()).mean():.6f}")
    if step % args.save_every == 0:
        accelerator.save_state(f"{args.out}/step-{step}")
accelerator.end_training()
