import copy

import pytest
import torch
from torch import nn

import polarmesh as pm


class Marked(nn.Module):
    """It marks as Mamba, S4, timm and Swin do."""

    def __init__(self):
        super().__init__()
        self.pos_embed = nn.Parameter(torch.ones(1, 5, 4))
        self.A_log, self.log_dt = (nn.Parameter(torch.ones(4)) for _ in range(2))
        self.A_log._no_weight_decay = True
        self.log_dt._optim = {"weight_decay": 0.0}
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.cpb_mlp = nn.Linear(4, 4, bias=False)

    def no_weight_decay(self):
        return {"pos_embed", "dist_token", "blocks.1.b*"}

    def no_weight_decay_keywords(self):
        return {"cpb"}


MARKED = {"pos_embed", "A_log", "log_dt", "blocks.1.bias", "cpb_mlp.weight"}


def spared(model, **options):
    """The parameters that a step on gradients of 0 leaves as they were."""
    optimizer = pm.Muon.for_model(model, lr=0.1, **options)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return {name for name, now in model.named_parameters() if now.equal(before[name])}


@pytest.mark.parametrize("within", [None, "module", "backbone"])
def test_what_a_model_marks_is_not_decayed(within):
    model = nn.ModuleDict({within: Marked()}) if within else Marked()
    assert {name.removeprefix(f"{within}.") for name in spared(model)} == MARKED


def test_mambas_marks_outlast_its_parameters():
    mixer = type("Mamba", (nn.Module,), {"__module__": "mamba_ssm.modules.mamba_simple"})()
    mixer.A_log, mixer.D, mixer.gain = (nn.Parameter(torch.ones(4)) for _ in range(3))
    mixer.A_log._no_weight_decay = mixer.D._no_weight_decay = True
    assert spared(copy.deepcopy(mixer)) == {"A_log", "D"}


def test_the_user_has_the_last_word_on_a_mark():
    overrides = {"A_log": {"weight_decay": 0.2}, "cpb_mlp": {"keep_decay": True}}
    assert spared(Marked(), overrides=overrides) == MARKED - {"A_log", "cpb_mlp.weight"}
    assert len(pm.Muon.for_model(Marked(), overrides={"*": {"keep_decay": True}}).param_groups) == 2


def test_a_state_from_before_the_marks_goes_on_with_its_decay():
    model = Marked()
    saved = pm.Muon.for_model(model, overrides={"*": {"keep_decay": True}}).state_dict()
    optimizer = pm.Muon.for_model(model)
    optimizer.load_state_dict(saved)
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0.1]


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*.bias"], {"0.bias", "1.bias"}),
        (["1"], {"1.weight", "1.bias"}),
        (["?.weight", "0.bias"], {"0.weight", "1.weight", "0.bias"}),
    ],
)
def test_no_decay_takes_what_overrides_do(patterns, expected):
    assert spared(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), no_decay=patterns) == expected


@pytest.mark.parametrize(
    ("no_decay", "error", "message"),
    [
        (["*.bais"], ValueError, "matches none.*such as '0.bias'"),
        ("*.bias", TypeError, "pass a list"),
        ([torch.ones(1)], TypeError, "is no name"),
    ],
)
def test_no_decay_refuses_what_names_nothing(no_decay, error, message):
    with pytest.raises(error, match=message):
        pm.Muon.for_model(nn.Sequential(nn.Linear(4, 4)), no_decay=no_decay)
