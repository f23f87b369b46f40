"""The state of another optimizer goes on as that optimizer would, or is refused."""

import copy

import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters, run
from torch import nn

import polarmesh as pm


def jordans_update(momentum, gradient):
    """The change in the weights at lr=0.02, as his Muon defines it."""
    x = gradient.lerp(momentum.lerp(gradient, 0.05), 0.95).double()
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return -0.02 * max(1, x.shape[0] / x.shape[1]) ** 0.5 * x


@pytest.mark.parametrize("is_sorted", [False, True])
def test_jordans_checkpoint_keeps_his_step(is_sorted):
    model = nn.TransformerEncoderLayer(16, 2, 32)
    optimizer = pm.Muon.for_model(model, nesterov=False, cautious_decay=True, lr_scale=3.0)
    matrices, vectors = (list(group["params"]) for group in optimizer.param_groups)
    momenta = {param: torch.randn_like(param) for param in matrices}
    if is_sorted:
        matrices.sort(key=lambda param: param.shape, reverse=True)
    peer = torch.optim.AdamW(twins := copy.deepcopy(vectors), 3e-4, (0.9, 0.95), 1e-10, 0.0)
    run(peer, twins, 2)
    state = [{"momentum_buffer": momenta[param].clone()} for param in matrices]
    state += [copy.deepcopy(peer.state[twin]) | {"step": 2} for twin in twins]
    keys = list(range(len(state)))
    muon = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0, "use_muon": True}
    adam = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10, "weight_decay": 0, "use_muon": False}
    saved = [muon | {"params": keys[: len(matrices)]}, adam | {"params": keys[len(matrices) :]}]

    optimizer.load_state_dict({"state": dict(enumerate(state)), "param_groups": saved})

    for param, moved in zip(matrices, run(optimizer, matrices, [2]), strict=True):
        assert error(moved, jordans_update(momenta[param], param.grad)) < 1e-2
    optimizer.zero_grad()
    for ours, theirs in zip(run(optimizer, vectors, [2]), run(peer, twins, [2]), strict=True):
        assert error(ours, theirs) < 1e-3


def test_torchs_muon_keeps_its_matrices_whole():
    ours, theirs = parameters((48, 16)), parameters((48, 16))
    peer = torch.optim.Muon(theirs, 0.05, 0.0)
    run(peer, theirs, 2)
    optimizer = pm.Muon([{"params": ours, "split": 3}], adjust_lr_fn="match_rms_adamw")
    optimizer.load_state_dict(copy.deepcopy(peer.state_dict()))
    assert error(*run(optimizer, ours, [2]), *run(peer, theirs, [2])) < 0.03  # torch uses bf16


@pytest.mark.parametrize(
    ("peer", "rule", "message"),
    [
        (lambda params: torch.optim.SGD(params, momentum=0.9), "muon", "unknown optimizer"),
        (torch.optim.NAdam, "adamw", "unknown optimizer"),
        (torch.optim.RAdam, "adamw", "unknown optimizer"),
        (lambda params: torch.optim.Adam(params, weight_decay=0.1), "adamw", "decoupled"),
        (torch.optim.AdamW, "lion", "rule 'adamw'"),
        (torch.optim.AdamW, "muon", "Muon needs"),
        (torch.optim.Muon, "dion2", "rule 'muon'"),
    ],
)
def test_state_that_means_something_else_is_refused(peer, rule, message):
    other = peer(params := parameters((8, 8)))
    give_gradients(params, 0)
    other.step()
    with pytest.raises(ValueError, match=message):
        pm.Muon(params, rule=rule).load_state_dict(other.state_dict())
