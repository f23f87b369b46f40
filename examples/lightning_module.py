"""Train with Lightning and Muon. The ranks divide the matrices among them.

    python lightning_module.py --devices 2
    python lightning_module.py --devices 2 --resume runs/lightning/epoch=4.ckpt

It needs `pip install lightning`.
"""

import argparse

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import polarmesh as pm


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU()
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 4))

    def training_step(self, batch, index):
        inputs, labels = batch
        loss = nn.functional.cross_entropy(self.layers(inputs), labels)
        mean = self.all_gather(loss.detach()).mean()
        self.print(f"step {self.global_step + 1} loss {mean:.6f}")
        return loss

    def configure_optimizers(self):
        return pm.Muon.for_model(self, lr=0.02, comm="auto")


parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int, default=1)
parser.add_argument("--precision", default="bf16-mixed")
parser.add_argument("--out", default="runs/lightning")
parser.add_argument("--resume", help="a checkpoint's file")
args = parser.parse_args()

torch.manual_seed(0)
inputs = torch.randn(256, 32)
dataset = torch.utils.data.TensorDataset(inputs, (inputs @ torch.randn(32, 4)).argmax(1))
trainer = lightning.Trainer(
    devices=args.devices,
    precision=args.precision,
    gradient_clip_val=1.0,
    max_epochs=10,
    callbacks=ModelCheckpoint(args.out, "{epoch}", every_n_epochs=5, save_top_k=-1),
    logger=False,
    enable_progress_bar=False,
)
loader = torch.utils.data.DataLoader(dataset, batch_size=len(dataset) // args.devices)
trainer.fit(Classifier(), loader, ckpt_path=args.resume)
