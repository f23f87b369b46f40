"""A step that repeats the last one skips the checks, so every change must be noticed."""

import copy
import functools
from unittest import mock

import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters

import polarmesh as pm
from polarmesh.kernels.runtime import graphs
from polarmesh.optim import muon
from polarmesh.optim.groups import OPTIONS
from polarmesh.optim.options import Options
from polarmesh.optim.rules.base import READ_IN_EACH_STEP, Settings
from polarmesh.optim.step import run

SHORT = [(1.5, -0.5, 0.0)]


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
def test_a_change_between_steps_is_noticed(kernel_device, captured, change):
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


def test_a_parameter_that_was_replaced_while_frozen_steps_once_it_thaws(kernel_device, captured):
    results = []
    for backend in "triton", "torch":
        params = parameters((8, 16), (8, 16), device=kernel_device)
        optimizer = pm.Muon(params, 0.1, schedule=SHORT, backend=backend)
        for step in range(5):
            give_gradients(params, step)
            if not params[1].requires_grad_(step in (0, 4)).requires_grad:
                params[1].grad, params[1].data = None, params[1].detach().neg()
            optimizer.step()
        results.append(params[1].detach())
    assert captured.call_count == 2
    assert error(*results) < 1e-2


def test_every_option_is_in_the_keys_unless_each_step_uploads_it(kernel_device):
    params = parameters((8, 16), (8,), device=kernel_device)
    optimizer = pm.Muon(params, schedule=SHORT, backend="triton")
    give_gradients(params, 0)
    with mock.patch.object(muon, "run_step", wraps=run.run_step) as spy:
        optimizer.step()
    inputs, runtime = spy.call_args.args
    (group,), members = inputs.settings, runtime.peers.members(inputs.groups, inputs.options)
    (device,) = runtime.cache.layouts

    def reused(changed):
        """Whether the tensors are, and whether the layout is."""
        tensors, layouts = copy.copy(runtime.cache), copy.copy(runtime.cache)
        layouts.layouts = dict(layouts.layouts)
        with mock.patch("polarmesh.optim.step.cache.Layout") as new_layout:
            layouts.layout_for(device, members, changed.settings, changed.options)
        return tensors.begin_step(changed, capturing=False) is not None, not new_layout.called

    for name in Options._fields:
        changed = inputs._replace(options=inputs.options._replace(**{name: object()}))
        assert reused(changed) == (False, False), name
    for name in Settings._fields:
        is_uploaded = not OPTIONS[name].replans if name in OPTIONS else name in READ_IN_EACH_STEP
        changed = inputs._replace(settings=[group._replace(**{name: object()})])
        assert reused(changed) == (is_uploaded, is_uploaded), name


@pytest.fixture
def captured(kernel_device, monkeypatch):
    """Counts the steps that are one graph. On a CPU, a graph is the launches that it was given."""
    if kernel_device == "cpu":

        def capture(stages, device):
            branches = [list(branch) for stage in stages for branch in stage]
            return mock.Mock(replay=functools.partial(graphs.run_in_turn, branches))

        monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
        monkeypatch.setattr(graphs, "capture", capture)
    with mock.patch.object(run.phases, "replay", wraps=run.phases.replay) as spy:
        yield spy


def other_value(value):
    if isinstance(value, tuple):
        return tuple(map(other_value, value))
    return not value if isinstance(value, bool) else value / 2


def test_a_step_that_is_one_graph_takes_up_every_number(kernel_device, captured):
    numbers = [name for name, option in OPTIONS.items() if not option.replans]
    results = []
    for keeps in True, False:
        params = parameters((8, 16), (8,), device=kernel_device)
        options = {"eps": 10.0, "adamw_eps": 0.5, "track_stats": True}
        optimizer = pm.Muon(params, 0.1, schedule=SHORT, backend="triton", **options)
        for step, name in enumerate([None, None, *numbers]):
            give_gradients(params, step, scale=name != "eps")  # `eps` acts on a zero gradient.
            if name:
                optimizer.param_groups[0][name] = other_value(optimizer.param_groups[0][name])
            if not keeps:
                optimizer._runtime.cache = type(optimizer._runtime.cache)()
            versions = [param._version for param in params]
            optimizer.step()
            assert all(p._version > old for p, old in zip(params, versions, strict=True))
        results.append((torch.cat([p.flatten() for p in params]), optimizer.grad_norm))
        assert captured.call_count == len(numbers)
    assert all(map(torch.equal, *results))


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
