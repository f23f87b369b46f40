"""A layer that cannot be clipped is named."""

import copy
import warnings

import pytest
import torch
from attention_models import WIDTH, Attention, watch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import polarmesh as pm


class StrangeAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.asks, self.answers = nn.Linear(4, 8), nn.Linear(4, 4)


def test_every_layer_that_cannot_be_clipped_is_named_and_can_be_excluded():
    names = "fine", "normed", "frozen", "adapted", "tied", "biased", "misfit"
    model = nn.ModuleDict({name: Attention() for name in names} | {"strange": StrangeAttention()})
    model.fine.q_norm = nn.Identity()
    model.normed.k_norm = nn.RMSNorm(6)
    model.frozen.requires_grad_(False)
    nn.utils.parametrizations.weight_norm(model.adapted.wq)
    model.tied.wk.weight = model.fine.wk.weight
    model.biased.q_bias = nn.Parameter(torch.zeros(24))
    model.misfit.head_dim = 5
    with pytest.raises(ValueError, match="exclude") as error:
        pm.QKClip(model)
    reasons = dict(line.strip().split(": ", 1) for line in str(error.value).splitlines()[1:-1])
    expected = {
        "normed": "normalises", "frozen": "frozen", "adapted": "parametrisation", "tied": "'fine'",
        "biased": "q_bias", "misfit": "size 5", "strange": "layouts",
    }  # fmt: skip
    assert list(reasons) == [repr(name) for name in expected]
    assert all(word in reasons[repr(name)] for name, word in expected.items())

    clip = pm.QKClip(model, exclude=["*ed", "frozen", "misfit", "strange"])
    for name in names:
        clip.observe(model[name], max_logits=torch.ones(4))
    clip.step()
    assert list(clip.max_logits()) == ["fine"]


def test_a_layer_can_be_described_by_its_name_without_wrappers():
    layer = StrangeAttention()
    model, before = nn.Sequential(checkpoint_wrapper(nn.Sequential(layer))), copy.deepcopy(layer)
    clip = pm.QKClip(model, layouts={"0.0": {"query": "asks", "key": "answers", "heads": 4}})
    clip.observe(layer, max_logits=torch.tensor([1.0, 2, 400, 3]))
    clip.step()
    assert torch.equal(layer.asks.bias / before.asks.bias, torch.tensor([1] * 4 + [0.5] * 4))
    assert torch.equal(layer.answers.bias / before.answers.bias, torch.tensor([1, 1, 0.5, 0.5]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": "1"}, "matches no module"),
        ({"exclude": "0"}, "no attention layer to clip"),
        ({"layouts": {"0": {"n_heads": 4}}}, "some of query"),
        ({"layouts": {"0": {"heads": 0}}}, "positive int"),
        ({"layouts": {"0": {"query": "wq", "key": "keys"}}}, "has no keys"),
    ],
)
def test_mistaken_names_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pm.QKClip(nn.Sequential(Attention()), **options)


def test_what_only_running_shows_is_named_once_and_left_alone():
    torch.manual_seed(0)
    names = "fine", "normalised", "misordered", "unobserved"
    layers = Attention(), Attention(normalised=True), Attention("interleaved"), Attention()
    model = nn.ModuleDict(zip(names, layers, strict=True))
    # The name of a projection that is not interleaved.
    model.misordered.qkv = model.misordered._modules.pop("query_key_value")
    vars(model.misordered)["query_key_value"] = model.misordered.qkv
    before = copy.deepcopy(model)
    clip = watch(model, pm.QKClip(model, threshold=0.1))
    model.unobserved.clip = None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            for layer in layers:
                layer(torch.randn(2, 9, WIDTH))
            clip.step()
    unseen, spared = (str(warning.message) for warning in caught)
    assert "no logits of 'unobserved'," in unseen
    assert "does not clip 'normalised', 'misordered':" in spared
    assert {warning.filename for warning in caught} == {__file__}
    for name in names:
        pairs = zip(model[name].parameters(), before[name].parameters(), strict=True)
        assert all(torch.equal(*pair) for pair in pairs) == (name != "fine")
