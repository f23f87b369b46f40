"""Code that uses `.grad` under `offload="all"` gets what it would without, or a clear error."""

import copy
import io

import pytest
import torch
from optim.offload.offload_runs import build, loss_of
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import polarmesh as pm
from polarmesh.optim.offload.offloaded_gradient import OffloadedGradient


def gradients(model):
    return [p.grad for p in model.parameters() if p.grad is not None]


def saved_and_loaded(model):
    torch.save(model.experts.grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def after_another_pass(model):
    model.experts.grad.mul_(3)
    model.fused.zero_grad(set_to_none=False)
    loss_of(model, 1).backward()


def assigned_data(model):
    gradient = model.experts.grad
    gradient.data = gradient.data.sin() + model.experts
    gradient.data *= 3
    model.fused.weight.grad.data = model.fused.weight.grad.data.flip(0)
    return clip_grad_norm_(model.parameters(), 0.01)


USES = {
    "clip by norm": lambda model: clip_grad_norm_(model.parameters(), 0.01),
    "clip by largest": lambda model: clip_grad_norm_(model.parameters(), 0.01, "inf"),
    "clip by value": lambda model: clip_grad_value_(model.parameters(), 0.001),
    "lists": lambda model: torch._foreach_add_(
        gradients(model), torch._foreach_norm(gradients(model))
    ),
    "scale a list": lambda model: torch._foreach_mul_(gradients(model), -0.5),
    "data": lambda model: model.experts.grad.data.div_(4).norm(),
    "assign data": assigned_data,
    "write to a view": lambda model: model.fused.weight.grad.T[2:5].fill_(1).sum(),
    "scale a view": lambda model: model.experts.grad.mT.mul_(2).unbind()[1].mul_(3).norm(),
    "out": lambda model: torch.sin(model.experts.grad, out=model.experts.grad).max(),
    "concatenate": lambda model: torch.cat([g.flatten() for g in gradients(model)]),
    "to the host": lambda model: (model.experts.grad.cpu().clone(), model.experts.grad.tolist()),
    "copy": lambda model: copy.deepcopy(model.experts.grad),
    "save": saved_and_loaded,
    "accumulate": after_another_pass,
    "torch's optimizer": lambda model: torch.optim.AdamW(model.parameters()).step(),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("use", USES)
def test_it_acts_as_the_gradient(use, device):
    found = []
    for offload in None, "all":
        model, _optimizer = build(device, offload=offload)
        loss_of(model, 0).backward()
        result = USES[use](model)
        found.append([result, [g.clone() for g in gradients(model)], [*model.parameters()]])

    assert all(isinstance(gradient, OffloadedGradient) for gradient in gradients(model))
    torch.testing.assert_close(*found)


def test_assigning_data_never_changes_an_alias():
    model, _optimizer = build(offload="all")
    loss_of(model, 0).backward()
    gradient, alias = model.experts.grad, model.experts.grad.data
    for target, values in (alias, gradient * 2), (gradient, gradient.double()):
        with pytest.raises(pm.PolarmeshError, match="assigning"):
            target.data = values
    gradient.data = gradient * 2
    with pytest.raises(pm.PolarmeshError, match="is gone"):
        alias.sum()


def test_what_cannot_work_is_refused():
    model, optimizer = build(offload="all")
    loss_of(model, 0).backward()
    gradient = model.experts.grad

    for use in (
        gradient.data_ptr,
        lambda: gradient.view(torch.int32),
        lambda: gradient.unsqueeze_(0),
    ):
        with pytest.raises(pm.PolarmeshError, match="gradient of experts is in host memory"):
            use()
    optimizer.zero_grad()
    loss_of(model, 1).backward()
    with pytest.raises(pm.PolarmeshError, match=r"is gone.*clone\(\) it"):
        gradient.sum()
