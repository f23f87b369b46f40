"""A byte-level GPT: GPT-2's pre-norm blocks over a vocabulary of 256."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from polarmesh.qk_clip import QKClip

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, clip: QKClip | None = None) -> Tensor:
        batch, length, width = x.shape
        qkv = self.qkv(self.attention_norm(x)).view(batch, length, 3, self.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        if clip is not None:
            clip.observe(self, query, key, is_causal=True)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).reshape(batch, length, width))
        out: Tensor = x + self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(x))))
        return out


class GPT(nn.Module):
    """Maps bytes, (batch, length), to the logits of each next byte, (batch, length, 256)."""

    def __init__(self, layers: int, heads: int, width: int, context: int, seed: int = 0) -> None:
        super().__init__()
        self.byte_embedding = nn.Embedding(VOCABULARY, width)
        self.position_embedding = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.final_norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, VOCABULARY, bias=False)

        generator = torch.Generator().manual_seed(seed)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                # What is added to the residual stream starts smaller the deeper the model is.
                shrink = math.sqrt(2 * layers) if name.endswith("_out") else 1.0
                nn.init.normal_(module.weight, std=0.02 / shrink, generator=generator)

    def forward(self, tokens: Tensor, clip: QKClip | None = None) -> Tensor:
        """`clip` observes the attention logits."""
        x = self.byte_embedding(tokens) + self.position_embedding.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, clip)
        logits: Tensor = self.lm_head(self.final_norm(x))
        return logits


def largest_logit(clip: QKClip) -> Tensor:
    """Over all heads in the last step, on the device."""
    return torch.cat(list(clip.max_logits().values())).amax()


def uses_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def summed_loss(model: nn.Module, windows: Tensor, clip: QKClip | None = None) -> Tensor:
    """Cross-entropy in nats, summed over every byte of `windows` but each one's first."""
    logits = model(windows[:, :-1], clip).flatten(0, 1)
    return functional.cross_entropy(logits.float(), windows[:, 1:].flatten(), reduction="sum")
