"""The recipe in docs/switching.md changes a network's activations alike at every width."""

import torch
from torch import nn

import polarmesh as pm

TOKENS = torch.randint(32, (2, 17), generator=torch.Generator().manual_seed(0))
NARROW, WIDE = 32, 256


def changes(width, **options):
    """The root mean square by which three steps change the block's output, and the logits."""
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(width, width // 16, 2 * width, 0.0, norm_first=True)
    model = nn.Sequential(nn.Embedding(32, width), block, nn.Linear(width, 32))
    model[2].weight.data.mul_((NARROW / width) ** 0.5)
    optimizer = pm.Muon.for_model(model, **options)
    inputs, targets = TOKENS[:, :-1].T, TOKENS[:, 1:].T
    before = model[:2](inputs), model(inputs)
    for _ in range(3):
        nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).backward()
        optimizer.step(), optimizer.zero_grad()
    pairs = zip((model[:2](inputs), model(inputs)), before, strict=True)
    return torch.tensor([(new - old).square().mean().sqrt().item() for new, old in pairs])


def test_the_recipe_carries_over_widths_and_the_default_does_not():
    def by_recipe(width):
        roles = {"head": {"lr_scale": NARROW / width}}
        return changes(width, lr=0.01, adamw_lr=0.001, adjust_lr_fn="spectral", roles=roles)

    growth = by_recipe(WIDE) / by_recipe(NARROW)
    default = changes(WIDE, lr=0.001) / changes(NARROW, lr=0.001)
    assert 1 / 1.5 < growth.min() <= growth.max() < 1.5
    assert default.min() > growth.max()
    assert default.max() > 3.0
