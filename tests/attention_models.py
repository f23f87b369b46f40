"""Small attention layers that write their logits out, for QK-clip's tests."""

import math

import torch
from torch import nn
from torch.nn import functional

WIDTH = 16


def rotated(x):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2], device=x.device)[:, None] * 0.7
    cos, sin, a, b = (
        angles.cos().to(x.dtype),
        angles.sin().to(x.dtype),
        x[..., :half],
        x[..., half:],
    )
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Attention(nn.Module):
    """Causal. `kind` is "separate", "kv", "fused", "interleaved" or "latent"."""

    clip = None
    is_causal = True

    def __init__(self, kind="separate", heads=4, kv_heads=2, head_dim=6, normalised=False):
        super().__init__()
        self.kind, self.normalised = kind, normalised
        self.n_heads, self.n_kv_heads, self.head_dim = heads, kv_heads, head_dim
        queries, keys = heads * head_dim, kv_heads * head_dim
        self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim = head_dim - 2, 2, head_dim
        outputs = {
            "separate": {"wq": queries, "wk": keys, "wv": keys},
            "kv": {"to_q": queries, "to_kv": 2 * keys},
            "fused": {"qkv": queries + 2 * keys},
            "interleaved": {"query_key_value": queries + 2 * keys},
            "latent": {"wq": queries, "wkv_a": WIDTH + 2, "wkv_b": heads * (2 * head_dim - 2)},
        }
        for name, rows in outputs[kind].items():
            setattr(self, name, nn.Linear(WIDTH, rows))
        self.wo = nn.Linear(queries, WIDTH)

    def project(self, x):
        size, group = self.head_dim, self.n_heads // self.n_kv_heads

        def split(rows, size=size):
            return rows.unflatten(2, (-1, size)).transpose(1, 2)

        if self.kind == "latent":
            q, (latent, shared) = split(self.wq(x)), self.wkv_a(x).split([WIDTH, 2], 2)
            k, v = split(self.wkv_b(latent), 2 * size - 2).split([size - 2, size], 3)
            shared = rotated(shared[:, None]).expand(-1, k.shape[1], -1, -1)
            return torch.cat([q[..., :-2], rotated(q[..., -2:])], 3), torch.cat([k, shared], 3), v
        if self.kind == "separate":
            q, k, v = split(self.wq(x)), split(self.wk(x)), split(self.wv(x))
        elif self.kind == "kv":
            q, (k, v) = split(self.to_q(x)), split(self.to_kv(x)).chunk(2, 1)
        elif self.kind == "fused":
            q, k, v = split(self.qkv(x)).split([self.n_heads, *[self.n_kv_heads] * 2], 1)
        else:
            groups = split(self.query_key_value(x)).unflatten(1, (-1, group + 2))
            q, k, v = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
        if self.normalised:
            q, k = functional.rms_norm(q, [size]), functional.rms_norm(k, [size])
        return rotated(q), rotated(k), v

    def forward(self, x):
        q, k, v = self.project(x)
        if self.clip is not None:
            self.clip.observe(self, q, k)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return x + self.wo(mixed.transpose(1, 2).flatten(2))

    @torch.no_grad()
    def logits(self, x):
        q, k, _ = self.project(x)
        logits = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / math.sqrt(q.shape[3])
        return logits.masked_fill(torch.ones_like(logits).triu(1) > 0, -math.inf)


def watch(model, clip):
    for module in model.modules():
        if isinstance(module, Attention):
            module.clip = clip
    return clip


def factors(largest, kv_heads, threshold):
    """The paper's factor for each query head."""
    of_groups = largest.view(kv_heads, -1).amax(1).repeat_interleave(len(largest) // kv_heads)
    return (threshold / of_groups).where(of_groups > threshold, 1.0)
