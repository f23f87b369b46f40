"""A step that repeats the last one skips the checks, so every change must be noticed."""

import copy
from unittest import mock

import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters

import polarmesh as pm


def transposed(tensor):
    return tensor.detach().mT.contiguous().mT


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


CHANGES = {
    "nothing": lambda p, opt: None,
    "no gradient": lambda p, opt: setattr(p, "grad", None),
    "gradient's layout": lambda p, opt: setattr(p, "grad", transposed(p.grad)),
    "gradient's alignment": lambda p, opt: setattr(p, "grad", misaligned(p.grad)),
    "weights' memory": lambda p, opt: setattr(p, "data", p.detach().clone()),
    "weights' layout": lambda p, opt: setattr(p, "data", transposed(p)),
    "state's memory": lambda p, opt: opt.load_state_dict(copy.deepcopy(opt.state_dict())),
    "state cleared": lambda p, opt: opt.state.clear(),
    "a note in the state": lambda p, opt: opt.state[p].update(note="mine"),
    "a note beside the state": lambda p, opt: opt.state.update(note="mine"),
    "one parameter's state dropped": lambda p, opt: opt.state.pop(p),
    "numbers": lambda p, opt: opt.param_groups[0].update(lr=0.3, momentum=0.5, nesterov=False),
    "schedule": lambda p, opt: opt.param_groups[0].update(schedule="jordan"),
    "adjustment": lambda p, opt: opt.param_groups[0].update(adjust_lr_fn="match_rms_adamw"),
    "algorithm": lambda p, opt: opt.param_groups[0].update(use_muon=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_is_noticed(kernel_device, change):
    results = []
    for backend in "triton", "torch":
        params = parameters((8, 16), (8,), device=kernel_device)
        start, optimizer = params[0].detach().clone(), pm.Muon(params, 0.1, backend=backend)
        for step in range(3):
            give_gradients(params, step)
            if step == 2:
                CHANGES[change](params[0], optimizer)
            optimizer.step()
        results.append(torch.cat([(params[0] - start).flatten(), params[1]]))
    assert error(*results) < 1e-2


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("change", ["new gradient", "no gradient", "learning rate"])
def test_ctrl_c_during_an_upload_leaves_nothing_stale(kernel_device, change, copied):
    from polarmesh.optim.step.fused import tables

    def interrupted(*arguments, upload=tables.upload):
        if copied:
            upload(*arguments)
        raise KeyboardInterrupt

    results = []
    for backend in "triton", "torch":
        params = parameters((8, 16), (8, 16), device=kernel_device)
        start, optimizer = torch.stack(params).detach(), pm.Muon(params, 0.1, backend=backend)
        give_gradients(params, 0)
        optimizer.step()
        optimizer.step()
        kept, other = params[1].grad, -params[1].grad.flip(0)
        params[1].grad = {"new gradient": other, "no gradient": None}.get(change, kept)
        optimizer.param_groups[0]["lr"] = 0.9 if change == "learning rate" else 0.1
        if backend == "triton":
            with (
                mock.patch.object(tables, "upload", interrupted),
                pytest.raises(KeyboardInterrupt),
            ):
                optimizer.step()
        params[1].grad = other if change == "new gradient" and not copied else kept
        optimizer.param_groups[0]["lr"] = 0.1
        optimizer.step()
        optimizer.step()
        results.append(torch.stack(params) - start)
    assert error(*results) < 1e-2


@pytest.mark.gpu
def test_steps_on_a_side_stream_and_under_torch_compile():
    def train(wrap, stream):
        with torch.cuda.stream(stream):
            params = parameters((256, 512), (64, 64), (64,), device="cuda")
            optimizer = pm.Muon(params, 0.1)
            take_step = wrap(lambda: optimizer.step())
            for step in range(5):
                give_gradients(params, step)
                optimizer.param_groups[0]["lr"] *= 0.9
                take_step()
        torch.cuda.synchronize()
        return params

    expected = train(lambda step: step, torch.cuda.default_stream())
    assert all(map(torch.equal, train(lambda step: step, torch.cuda.Stream()), expected))
    assert all(map(torch.equal, train(torch.compile, torch.cuda.default_stream()), expected))
