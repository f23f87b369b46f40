"""Every rule at every width follows fp32 over runs that are long enough to show a bias.

They run on the kernels where there is a GPU. The interpreter would take hours.
"""

import functools
import itertools

import pytest
import torch
from matrices import error

import polarmesh as pm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class UsersAdam(pm.rules.Rule):
    on_matrices = False
    state = {"m": pm.rules.StateSpec(), "v": pm.rules.StateSpec(squares=True)}  # noqa: RUF012

    def direction(self, gradient, state, context):
        root = state["v"].lerp_(gradient.square(), 0.01).sqrt()
        return state["m"].lerp_(gradient, 0.1) / (root + 1e-8)


class UsersMuon(pm.rules.Rule):
    state = {"m": pm.rules.StateSpec()}  # noqa: RUF012

    def direction(self, gradient, state, context):
        return state["m"].lerp_(gradient, 0.05)


ELEMENTWISE = {"adamw": "adamw", "lion": "lion", "a user's Adam": UsersAdam()}
RULES = {"muon": "muon", "normuon": "normuon", "dion2": "dion2", "a user's Muon": UsersMuon()}
RULES |= ELEMENTWISE
every_rule = pytest.mark.parametrize("rule", RULES)


def train(start, gradients, **options):
    """How far the true weights move. `start` is a stack of matrices, which step apart."""
    param = torch.nn.Parameter(start.to(DEVICE, copy=True))
    optimizer = pm.Muon([param], **options)
    for gradient in gradients.to(param):
        param.grad = gradient
        optimizer.step()
    residual = optimizer.state_dict()["state"][0].get("residual", torch.zeros(())).cpu()
    return param.detach().cpu().double() + residual - start


def progress(moved, expected):
    """The share of the expected way that was made."""
    return float((moved * expected).sum() / expected.square().sum())


@functools.cache
def creep(rule, bits, dtype):
    """Steps far below the residual's last place. Only decay moves the second matrix."""
    generator = torch.Generator().manual_seed(0)
    start = (1 + torch.rand(2, 8, 16, generator=generator)).bfloat16()
    start[..., ::2] *= -1
    start[:, 0] = start[:, 0].sign()  # These pass a power of two.
    gradient = torch.randn(2, 8, 16, generator=generator).bfloat16()
    gradient[1] = 0
    options = {"lr": 2**-20, "weight_decay": 1.0, "rule": RULES[rule], "state_bits": bits}
    return train(start.to(dtype), gradient.expand(150, -1, -1, -1), **options)


@pytest.mark.parametrize(
    ("rule", "bits"), [*itertools.product(RULES, [16, 8]), ("muon", 32), ("adamw", 32)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_update_or_decay_is_too_small_to_count(rule, bits, dtype):
    for moved, expected in zip(
        creep(rule, bits, dtype), creep(rule, 32, torch.float32), strict=True
    ):
        assert progress(moved, expected) == pytest.approx(1, abs=0.03)
        assert error(moved, expected) < (1e-3 if bits == 32 else 0.15)


@functools.cache
def mishaps(rule, bits):
    """Each matrix has a mishap of its own in every eighth column."""
    generator = torch.Generator().manual_seed(0)
    gradients = torch.randn(1, 6, 16, 16, generator=generator)
    gradients = gradients + torch.randn(250, 6, 16, 16, generator=generator)
    odd = gradients[..., ::8]
    odd[20:, 0] = 0
    odd[torch.arange(250) % 50 != 0, 1] = 0
    odd[10, 3] *= 1e6
    odd[:, 2:] *= torch.tensor([100, 1, 1e4, 1e6])[:, None, None]
    start = torch.zeros(6, 16, 16, dtype=torch.bfloat16 if bits < 32 else torch.float32)
    options = {"weight_decay": 0.0, "rule": RULES[rule], "state_bits": bits}
    moved = train(start, gradients.bfloat16(), **options)
    names = "stopped", "rare", "100 times", "spike", "1e4 times", "1e6 times"
    return dict(zip(names, moved, strict=True))


@every_rule
@pytest.mark.parametrize("bits", [16, 8])
def test_gradients_that_stop_are_rare_or_dwarf_their_neighbours(rule, bits):
    # Dion2 selects other slices after the least change.
    distance = 0.3 if rule == "dion2" else 0.1 if bits == 8 else 0.03
    is_odd = torch.arange(16) % 8 == 0
    for name, expected in mishaps(rule, 32).items():
        moved = mishaps(rule, bits)[name]
        assert error(moved, expected) < distance, name
        # Under a rule for matrices, the neighbours of a huge gradient hardly move in fp32 either.
        if rule in ELEMENTWISE or name in ("stopped", "rare", "100 times"):
            for columns in is_odd, ~is_odd:
                share = progress(moved[:, columns], expected[:, columns])
                assert share == pytest.approx(1, abs=0.1), name


@pytest.mark.parametrize("bits", [16, 8])
def test_a_slow_momentum_follows_a_steady_gradient(bits):
    """Each step changes it by less than half of its last place."""
    param = torch.nn.Parameter(torch.zeros(8, 16, device=DEVICE))
    param.grad = torch.randn(8, 16, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    optimizer = pm.Muon([param], momentum=0.0, state_bits=bits)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.999
    param.grad *= 2
    for _ in range(400):
        optimizer.step()
    momentum = optimizer.state_dict()["state"][0]["momentum_buffer"].cpu()
    assert error(momentum, param.grad.cpu() * (1 - 0.999**400 / 2)) < 0.05  # Stalled, it is 0.25.
