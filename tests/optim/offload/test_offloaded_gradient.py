"""Code that uses `.grad` under `offload="all"` gets what it would without, or a clear error."""

import copy
import io

import pytest
import torch
from optim.offload.offload_runs import assert_same_weights, build, loss_of, rounding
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


def scaled_through_data(model):
    model.experts.grad.data *= 3
    model.fused.weight.grad[2:5].data += 1
    model.float()  # It assigns each gradient to its own data.


USES = {
    "clip by norm": lambda model: clip_grad_norm_(model.parameters(), 0.01),
    "clip by largest": lambda model: clip_grad_norm_(model.parameters(), 0.01, "inf"),
    "clip by value": lambda model: clip_grad_value_(model.parameters(), 0.001),
    "lists": lambda model: torch._foreach_add_(
        gradients(model), torch._foreach_norm(gradients(model))
    ),
    "scale a list": lambda model: torch._foreach_mul_(gradients(model), -0.5),
    "data": lambda model: model.experts.grad.data.div_(4).norm(),
    "assign its own data": scaled_through_data,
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


def into_a_flat_buffer(model):
    """As code does that reduces all gradients with one collective."""
    flat = torch.cat([model.experts.grad.flatten(), model.fused.bias.grad])
    model.experts.grad.data = flat[:-48].view_as(model.experts)
    model.fused.bias.grad.data = flat[-48:]
    loss_of(model, 1).backward()
    flat.data.sin_()
    clip_grad_norm_(model.parameters(), 0.01)
    return flat


def with_aliases(model):
    gradient, old, other = model.experts.grad, model.experts.grad.data, model.experts.grad.data
    gradient.data = gradient.data.sin()
    other.data = torch.ones(2, device=other.device)
    gradient.add_(old)
    old.add_(gradient)
    return old.clone(), other.tolist(), copy.deepcopy(gradient), saved_and_loaded(model)


def converted(model):
    return [gradient.cpu().numpy() for gradient in gradients(model.double())]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("use", [into_a_flat_buffer, with_aliases, converted])
def test_it_shares_the_memory_that_is_assigned_to_its_data(use, device):
    found, weights = [], []
    for offload in None, "all":
        model, optimizer = build(device, offload=offload)
        loss_of(model, 0).backward()
        found.append([use(model), [g.clone() for g in gradients(model)]])
        optimizer.step()
        weights.append(model)
        optimizer.zero_grad()
    torch.testing.assert_close(*found)
    assert_same_weights(*weights, rounding(device))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_it_cannot_be_the_data_of_another_tensor(mode):
    model, _optimizer = build(offload="all")
    loss_of(model, 0).backward()
    gradient = model.experts.grad
    sources = gradient, gradient.data, gradient[0]

    for target in torch.ones(3), model.unused, model.fused.bias.grad:
        before = target.clone()
        for source in sources:
            with mode(), pytest.raises(pm.PolarmeshError, match=r"experts.*tensor's `\.data`"):
                target.data = source
        assert torch.equal(target, before)


def test_what_cannot_work_is_refused():
    model, optimizer = build(offload="all")
    loss_of(model, 0).backward()
    gradient = model.experts.grad

    for use in (
        gradient.data_ptr,
        gradient.numpy,
        gradient.share_memory_,
        lambda: gradient.apply_(abs),
        lambda: torch.from_dlpack(gradient),
        lambda: torch.empty(0).set_(gradient),
        lambda: gradient.set_(torch.empty(0)),
        lambda: gradient.view(torch.int32),
        lambda: gradient.unsqueeze_(0),
    ):
        with pytest.raises(pm.PolarmeshError, match="gradient of experts is in host memory"):
            use()
    optimizer.zero_grad()
    loss_of(model, 1).backward()
    with pytest.raises(pm.PolarmeshError, match=r"is gone.*clone\(\) it"):
        gradient.sum()
