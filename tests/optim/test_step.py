"""One contract for the step, on the torch path and on the kernels."""

import copy
import inspect
import signal
import warnings
from unittest import mock

import pytest
import torch
from matrices import error
from optim_helpers import give_gradients, parameters, run
from torch.utils._pytree import tree_map_only

import polarmesh as pm

JORDAN = (3.4445, -4.7750, 2.0315)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


def muon(path, params, lr=0.01, **options):
    return pm.Muon(params, lr, backend=path.backend, **options)


def assert_moved_alike(ours, theirs, tolerance):
    for a, b in zip(ours, theirs, strict=True):
        assert error(a, b) < tolerance


def test_the_constructor_is_torchs():
    ours, theirs = (inspect.signature(c).parameters for c in (pm.Muon, torch.optim.Muon))
    positional = {n: p.default for n, p in ours.items() if p.kind != p.KEYWORD_ONLY}
    expected = {n: p.default for n, p in theirs.items()} | dict.fromkeys(
        ["ns_coefficients", "ns_steps"]
    )
    assert list(positional.items()) == list(expected.items())


@pytest.mark.parametrize(
    "options",
    [
        {"ns_coefficients": JORDAN},
        {"ns_steps": 3, "nesterov": False, "momentum": 0.5},
        {"ns_steps": 0, "weight_decay": 0.0},
        {"ns_steps": 5, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 2.0},
    ],
)
def test_jordans_coefficients_give_torchs_update(path, options):
    shapes = (48, 48), (24, 200), (70, 30)
    ours, theirs = parameters(*shapes, device=path.device), parameters(*shapes)
    optimizer, peer = muon(path, ours, **options), torch.optim.Muon(theirs, 0.01, **options)
    assert_moved_alike(run(optimizer, ours, 3), run(peer, theirs, 3), 0.03)  # torch works in bf16
    for a, b in zip(ours, theirs, strict=True):
        assert error(optimizer.state[a]["momentum_buffer"], peer.state[b]["momentum_buffer"]) < 1e-6


def test_the_update_is_the_documented_formula(path):
    (param,) = params = parameters((40, 24), device=path.device)
    optimizer, weights, momentum = muon(path, params), param.detach().cpu().double(), 0.0
    start = weights
    for step in range(3):
        run(optimizer, params, [step])
        gradient = param.grad.cpu().double()
        momentum = 0.95 * momentum + 0.05 * gradient
        update = pm.orthogonalize(0.05 * gradient + 0.95 * momentum)
        weights = (1 - 0.01 * 0.1) * weights - 0.01 * (40 / 24) ** 0.5 * update
    assert error(param.detach().cpu() - start, weights - start) < path.rounding


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"betas": (0.8, 0.95), "eps": 1e-2}, {"betas": (0.8, 0.95), "eps": 1e-2}),
        ({"adamw_betas": (0.0, 0.5), "adamw_eps": 1e-3}, {"betas": (0.0, 0.5), "eps": 1e-3}),
    ],
)
def test_adamw_matches_torchs(path, ours, theirs):
    shapes = (), (5,), (4104,), (33, 7), (2, 3, 4, 5)
    mine, reference = parameters(*shapes, device=path.device), parameters(*shapes)
    optimizer = muon(path, [{"params": mine, "use_muon": False, **ours}])
    peer = torch.optim.AdamW(reference, 0.01, weight_decay=0.1, **theirs)
    run(optimizer, mine, 6), run(peer, reference, 6)
    # Entry by entry, to a few of fp32's last bits: a weight of 0.1 has steps of 7e-9.
    torch.testing.assert_close(mine, reference, rtol=1e-6, atol=3e-8, check_device=False)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e20, 1e30])
def test_the_gradients_scale_does_not_matter(path, scale):
    a, b = (parameters((16, 40), device=path.device) for _ in range(2))
    assert_moved_alike(run(muon(path, a), a, 2, scale), run(muon(path, b), b, 2), path.rounding)


def test_the_update_fades_once_the_gradient_is_zero(path):
    params = parameters((16, 40), device=path.device)
    optimizer = muon(path, params, momentum=1e-3, weight_decay=0.0)
    full = run(optimizer, params, 1)[0].norm()
    sizes = [run(optimizer, params, 1, scale=0.0)[0].norm() / full for _ in range(5)]
    assert sizes[0] > 0.9
    assert sizes[-1] < 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("nesterov", [False, True])
def test_the_gradient_and_the_momentum_are_not_overwritten(path, dtype, nesterov):
    (param,) = params = parameters((16, 40), device=path.device, dtype=dtype)
    optimizer = muon(path, params, nesterov=nesterov, state_bits=32)
    give_gradients(params, 0)
    gradient = param.grad.clone()
    optimizer.step()
    assert torch.equal(param.grad, gradient)
    assert error(optimizer.state[param]["momentum_buffer"], 0.05 * gradient.double()) < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_the_fp32_run(path, dtype):
    narrow = parameters((32, 64), (64,), device=path.device, dtype=dtype)
    wide = [torch.nn.Parameter(param.detach().float()) for param in narrow]
    # Each step is a small fraction of the weights' last bit.
    optimizer = muon(path, narrow, 2e-5)
    moved, expected = run(optimizer, narrow, [0] * 12), run(muon(path, wide, 2e-5), wide, [0] * 12)
    for param, exact, visible, wanted in zip(narrow, wide, moved, expected, strict=True):
        assert error(visible + optimizer.state[param]["residual"], wanted) < 1e-2
        assert torch.allclose(param.float(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)
        assert visible.any()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_a_matrix_with_a_non_finite_gradient_skips_that_step(path, poison):
    shapes = (16, 40), (16, 40), (3, 8, 16), (50,)
    params, twins = (parameters(*shapes, device=path.device) for _ in range(2))
    optimizer = muon(path, list(zip("abcd", params, strict=True)))
    reference = muon(path, twins)
    run(optimizer, params, 1), run(reference, twins, 1)
    before = [param.detach().clone() for param in params]
    give_gradients(params, 1)
    params[0].grad[3, 5] = params[2].grad[1, 0, 0] = params[3].grad[49] = poison
    optimizer.step()
    assert [torch.equal(p, b) for p, b in zip(params, before, strict=True)] == [1, 0, 0, 1]
    assert [torch.equal(p, b) for p, b in zip(params[2], before[2], strict=True)] == [0, 1, 0]
    run(optimizer, params, [2]), run(reference, twins, [2])
    assert optimizer.skipped_steps() == {"a": 1, "c": 1, "d": 1}
    for ours, theirs in ((params[0], twins[0]), (params[2][1], twins[2][1]), (params[3], twins[3])):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("shape", [(8, 4, 3), (8, 4, 3, 3), (256, 1, 3, 3), (6, 3, 2, 2, 2)])
def test_convolutions_are_flattened_each_on_its_own(path, shape):
    params = parameters(shape, shape, device=path.device)
    flat = [torch.nn.Parameter(param.detach().flatten(1).clone()) for param in params]
    params[1].data = params[1].data.movedim(1, -1).contiguous().movedim(-1, 1)  # channels last
    moved = [change.flatten(1) for change in run(muon(path, params), params, 2)]
    assert_moved_alike(moved, run(muon(path, flat), flat, 2), path.rounding)


def test_a_stack_of_experts_is_four_matrices(path):
    (stack,) = parameters((4, 16, 32), device=path.device)
    experts = [torch.nn.Parameter(expert.clone()) for expert in stack.detach()]
    moved = run(muon(path, [stack]), [stack], 2)[0]
    assert_moved_alike(moved, run(muon(path, experts), experts, 2), path.rounding)


LAYOUTS = {
    "transposed": lambda t: t.mT.contiguous().mT,
    "with gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("of", ["weights", "gradient"])
@pytest.mark.parametrize("use_muon", [True, False])
def test_any_memory_layout_even_if_it_changes(path, layout, of, use_muon):
    (param,), (plain,) = (parameters((16, 48), device=path.device) for _ in range(2))
    optimizers = [muon(path, [{"params": [p], "use_muon": use_muon}]) for p in (param, plain)]
    start = plain.detach().clone()
    for step in range(3):
        if step == 1 and of == "weights":
            param.data = LAYOUTS[layout](param.data)
        give_gradients([plain], step)
        param.grad = LAYOUTS[layout](plain.grad) if step and of == "gradient" else plain.grad
        for optimizer in optimizers:
            optimizer.step()
    assert error(param - start, plain - start) < path.rounding


def test_missing_gradients_frozen_layers_and_late_groups(path):
    shapes = (16, 16), (16, 16), (8,), (16, 16), (0, 4)
    (always, sometimes, bias, frozen, empty) = params = parameters(*shapes, device=path.device)
    frozen.requires_grad_(False)
    optimizer, start = muon(path, params), frozen.clone()
    late, *alone = (
        parameters((8, 24), device=path.device) + parameters(*shapes, device=path.device)[1:3]
    )
    reference = muon(path, alone)
    for step in range(4):
        optimizer.zero_grad()
        give_gradients([always, empty], step)
        if step in (1, 3):
            give_gradients([sometimes, bias], step)
            run(reference, alone, [step])
        if step == 2:
            optimizer.add_param_group({"params": [late], "lr": 0.5})
            assert run(optimizer, [late], 1)[0].norm() > 1
            continue
        optimizer.step()
    assert_moved_alike([sometimes, bias], alone, 1e-6)
    assert torch.equal(frozen, start)
    assert frozen not in optimizer.state


def test_a_scheduler_and_a_tensor_learning_rate_reach_every_step(path):
    params, twins = (parameters((16, 24), (9,), device=path.device) for _ in range(2))
    optimizer = muon(path, params, torch.tensor(0.01, device=path.device))
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5)
    reference = pm.Muon(twins, backend="torch")
    momenta = set()
    for step in range(4):
        group = optimizer.param_groups[0]
        reference.param_groups[0].update(lr=float(group["lr"]), momentum=group["momentum"])
        momenta.add(group["momentum"])
        assert_moved_alike(run(optimizer, params, [step]), run(reference, twins, [step]), 0.02)
        scheduler.step()
    assert len(momenta) == 4


def test_a_closure_is_called_with_gradients_on(path):
    (param,) = parameters((8, 8), device=path.device)
    optimizer = muon(path, [param])

    def closure():
        optimizer.zero_grad()
        (loss := param.square().sum()).backward()
        return loss

    first = optimizer.step(closure)
    assert optimizer.step(closure) < first


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler(path, unscale_first, fused):
    params, twins = (parameters((16, 24), (9,), device=path.device) for _ in range(2))
    optimizer, reference = muon(path, params), muon(path, twins)
    optimizer.fused_unscale = fused
    scaler = torch.amp.GradScaler(path.device, init_scale=1024.0)
    for step in range(3):
        give_gradients(twins, step)
        optimizer.zero_grad()
        scaler.scale(sum((p * t.grad).sum() for p, t in zip(params, twins, strict=True))).backward()
        if step == 1:
            params[1].grad[0] = torch.inf
        else:
            reference.step()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512.0
    assert_moved_alike(params, twins, 1e-6)
    assert torch.equal(params[0].grad, twins[0].grad)
    assert optimizer.skipped_steps() == {}


def test_autograd_notices_that_the_weights_changed(path):
    params = parameters((8, 8), device=path.device)
    stale = params[0].square().sum()
    run(muon(path, params), params, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_overwritten_16_bit_weights_lose_their_residual(path):
    params = parameters((16, 24), (9,), device=path.device, dtype=torch.bfloat16)
    optimizer = muon(path, params)
    run(optimizer, params, 1)
    optimizer.param_groups[0]["lr"] = 0.0
    for param in params:
        param.data.zero_()
    run(optimizer, params, 1)
    assert not any(param.any() for param in params)


class Wrapper(torch.Tensor):
    """Like a quantisation library's weights: it has no memory of its own."""

    def __new__(cls, inner):
        shape, strides = inner.shape, inner.stride()
        self = cls._make_wrapper_subclass(
            cls, shape, strides, dtype=inner.dtype, device=inner.device
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


def test_a_wrapper_subclass_never_reaches_the_kernels(kernel_device):
    (plain,) = parameters((16, 24), device=kernel_device)
    wrapped = Wrapper(plain.detach().clone())
    run(pm.Muon([plain], backend="torch"), [plain], 1)
    wrapped.grad = plain.grad
    pm.Muon([wrapped]).step()
    assert torch.equal(wrapped.inner, plain)
    with pytest.raises(pm.BackendUnavailableError, match="Wrapper"):
        pm.Muon([wrapped], backend="triton").step()
    with pytest.raises(pm.BackendUnavailableError, match="Wrapper"):
        pm.orthogonalize(wrapped, backend="triton")


@pytest.mark.parametrize("rule", ["muon", "adamw"])
def test_a_long_dead_gradient_leaves_no_subnormals(rule):
    """They slow a CPU down many times."""
    params = parameters((16, 24))
    optimizer = pm.Muon(params, momentum=0.5, adamw_betas=(0.5, 0.5), rule=rule)
    run(optimizer, params, 1)
    for _ in range(14):
        run(optimizer, params, 10, scale=0.0)
        for value in optimizer.state[params[0]].values():
            assert not ((value != 0) & (value.abs() < torch.finfo(value.dtype).tiny)).any()


def test_ctrl_c_lets_a_step_finish_and_a_step_that_was_cut_short_says_so():
    class Interrupted(pm.rules.Muon):
        def apply(self, update, state, context):
            trouble()
            return super().apply(update, state, context)

    params = parameters((8, 8), (8, 16))
    optimizer, start = pm.Muon(params, rule=Interrupted()), [p.detach().clone() for p in params]
    give_gradients(params, 0)
    calls = iter([lambda: signal.raise_signal(signal.SIGINT), lambda: None])
    trouble = lambda: next(calls)()  # noqa: E731
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert not any(map(torch.equal, params, start))
    with warnings.catch_warnings(action="error"):
        saved = copy.deepcopy(optimizer.state_dict())

    trouble = mock.Mock(side_effect=[None, MemoryError, *[None] * 4])
    with pytest.raises(MemoryError, match="cut short"):
        optimizer.step()
    for call in optimizer.state_dict, optimizer.step:
        with pytest.warns(RuntimeWarning, match="cut short"):
            call()
    optimizer.load_state_dict(saved)
    with warnings.catch_warnings(action="error"):
        optimizer.step()


def test_float64_weights_keep_float64():
    (param,) = params = parameters((12, 20), dtype=torch.float64)
    moved = run(pm.Muon(params, 1.0, 0.0), params, 1)[0]
    assert error(moved, -pm.orthogonalize(param.grad)) < 1e-10


def test_a_compiled_step():
    params, twins = (parameters((16, 24), (9,)) for _ in range(2))
    optimizer = pm.Muon(params)
    give_gradients(params, 0)
    torch.compile(lambda: optimizer.step(), backend="eager")()
    run(pm.Muon(twins), twins, 1)
    assert torch.equal(params[0], twins[0])


@pytest.mark.parametrize(
    ("arguments", "raised", "message"),
    [
        ({"params": [torch.ones(2, 2, dtype=torch.int32)]}, TypeError, "param0.*int32"),
        ({"params": [("w", torch.ones(2, 2, dtype=torch.cfloat))]}, TypeError, "w is complex"),
        ({"params": [torch.eye(2).to_sparse()]}, TypeError, "sparse"),
        ({"params": [{"params": [torch.eye(4)], "split": 3}]}, ValueError, "4 outputs.*by 3"),
        ({"params": [{"params": [torch.eye(4)], "lr": -1}]}, ValueError, "lr is -1"),
        ({"params": [{"params": [torch.eye(4)], "maximize": True}]}, ValueError, "maximize"),
        ({"params": torch.nn.LazyLinear(3).parameters()}, ValueError, "lazy.*run the model"),
        ({"comm": 3}, TypeError, "comm is 3"),
        ({"lr": float("nan")}, ValueError, "lr is nan"),
        ({"lr": "1e-3"}, TypeError, "lr is '1e-3'"),
        ({"momentum": 1.0}, ValueError, "momentum is 1.0"),
        ({"adamw_betas": (0.9, 1.0)}, ValueError, "adamw_betas is 1.0"),
        ({"adjust_lr_fn": "rms"}, ValueError, "'rms'.*match_rms_adamw"),
        ({"schedule": "quick"}, ValueError, "'quick'.*'default'"),
        ({"schedule": "cans", "ns_steps": 5}, ValueError, "only one"),
        ({"ns_coefficients": [JORDAN]}, ValueError, "as schedule"),
        ({"backend": "cuda"}, ValueError, "'cuda'.*'triton'"),
    ],
)
def test_bad_arguments_name_the_value_and_the_fix(arguments, raised, message):
    with pytest.raises(raised, match=message):
        pm.Muon(**{"params": [torch.eye(2)], **arguments})


def test_a_step_that_cannot_run_changes_nothing():
    dense, table = params = parameters((4, 4), (6, 4))
    give_gradients(params, 0)
    before = dense.detach().clone()
    with pytest.raises(pm.BackendUnavailableError, match="triton"):
        pm.Muon(params, backend="triton").step()
    table.grad = table.grad.to_sparse()
    with pytest.raises(TypeError, match=r"param1 is sparse.*sparse=False"):
        pm.Muon(params).step()
    assert torch.equal(dense, before)


def test_steps_without_any_gradient_change_nothing():
    optimizer = pm.Muon([weight := torch.nn.Parameter(torch.ones(4, 4))])
    for _ in range(3):
        optimizer.step()
    assert (weight == 1).all()
