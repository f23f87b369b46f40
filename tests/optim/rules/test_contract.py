"""One contract for every rule, on the torch path and on the kernels."""

import copy
import io
import math

import pytest
import torch
from matrices import error
from optim.rules_for_tests import RULES, by_hand, options_for
from optim_helpers import give_gradients, parameters, run

import polarmesh as pm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
every_rule = pytest.mark.parametrize("name", RULES)


def muon(path, name, params, lr=0.05, **options):
    return pm.Muon(params, lr, backend=path.backend, **options_for(name), **options)


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_against_the_paper(path, name, params, matrices, spoil=lambda g: None, **options):
    """`matrices` takes a list of tensors like the parameters to their (outputs, inputs) views."""
    optimizer = muon(path, name, params, **options)
    flat = [p for group in optimizer.param_groups for p in group["params"]]
    starts, history = matrices([p.detach().cpu().clone() for p in flat]), []
    for step in range(2):
        give_gradients(flat, step)
        for gradient in matrices([p.grad for p in flat]):
            spoil(gradient)
        history.append(matrices([p.grad.cpu().clone() for p in flat]))
        optimizer.step()
    ends = matrices([p.detach().cpu() for p in flat])
    for start, end, *gradients in zip(starts, ends, *history, strict=True):
        decay, cautious = options.get("weight_decay", 0.1), options.get("cautious_decay", False)
        expected = by_hand(name, start, gradients, 0.05, decay, cautious)
        assert error(end - start, expected - start) < path.rounding


@every_rule
def test_it_is_the_papers_update_for_every_cut(path, name):
    wide, fused, stack = parameters((12, 40), (16, 48), (2, 24, 10), device=path.device)
    groups = [{"params": [wide, stack]}, {"params": [fused], "split": (32, 16), "transposed": True}]

    def matrices(tensors):
        return [tensors[0], *tensors[1], *tensors[2].T.split((32, 16))]

    check_against_the_paper(path, name, groups, matrices)


@every_rule
def test_cautious_decay_and_dead_rows(path, name):
    def spoil(gradient):
        gradient[3], gradient[:, 5] = 0.0, 0.0

    params = parameters((16, 24), (24, 16), device=path.device, dtype=torch.float32)
    check_against_the_paper(path, name, params, list, spoil, cautious_decay=True, weight_decay=0.3)


def test_dion2_selects_rows_and_columns_across_tiles(path):
    params = parameters((70, 267), (272, 264), device=path.device)
    check_against_the_paper(path, "dion2", params, list)


def test_cautious_decay_spares_the_weights_that_the_update_pushes_outwards(path):
    weights = torch.tensor([1.0, 1.0, -1.0, -1.0, 1.0], device=path.device)
    weights.grad = torch.tensor([1.0, -1.0, 1.0, -1.0, 0.0], device=path.device)
    muon(path, "lion", [weights], 0.25, weight_decay=2.0, cautious_decay=True).step()
    assert weights.tolist() == [0.25, 1.25, -1.25, -0.25, 0.5]


@every_rule
def test_zeros_move_nothing_and_a_nan_skips_its_matrix(path, name):
    params, twins = (parameters((8, 16), (8, 16), device=path.device) for _ in range(2))
    optimizer, reference = (muon(path, name, own, weight_decay=0.0) for own in (params, twins))
    assert max(moved.abs().max() for moved in run(optimizer, params, 1, scale=0.0)) < 1e-7
    run(reference, twins, 1, scale=0.0)
    give_gradients(params, 1)
    params[0].grad[2, 3] = torch.nan
    optimizer.step()
    run(optimizer, params, [2]), run(reference, twins, [2])
    assert torch.equal(params[0], twins[0])
    assert not torch.equal(params[1], twins[1])
    assert optimizer.skipped_steps() == {"group0.param0": 1}


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"adamw", "preconditioned", "muown"}))
@pytest.mark.parametrize("bits", [32, 8])
def test_the_gradients_scale_does_not_matter(path, name, bits):
    moved = []
    for scale in 1.0, 2.0**-90, 2.0**90:
        params = parameters((8, 16), device=path.device)
        moved += run(muon(path, name, params, state_bits=bits), params, 2, scale)
    assert max(error(own, moved[0]) for own in moved) < path.rounding


@every_rule
@pytest.mark.parametrize(
    ("bits", "dtype"), [(32, torch.float32), (16, torch.bfloat16), (8, torch.bfloat16)]
)
def test_a_resumed_run_is_the_uninterrupted_one(path, name, bits, dtype):
    params = parameters((8, 16), (9, 7), (11,), device=path.device, dtype=dtype)
    optimizer = muon(path, name, params, state_bits=bits)
    run(optimizer, params, 1)
    copies = [torch.nn.Parameter(torch.zeros_like(param)) for param in params]
    resumed = muon(path, name, copies, state_bits=bits)
    resumed.load_state_dict(stored(optimizer.state_dict()))  # before the weights are there
    for ours, theirs in zip(copies, params, strict=True):
        ours.data.copy_(theirs)
    run(optimizer, params, [1]), run(resumed, copies, [1])
    assert all(map(torch.equal, params, copies))
    torch.testing.assert_close(
        resumed.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_skipped_steps_statistics_have_no_update_and_the_present_weights(path, dtype):
    params = parameters((7, 19), (11,), device=path.device, dtype=dtype)
    optimizer = muon(path, "muon", params, track_stats=True)
    run(optimizer, params, [0])
    for param in params:
        param.data.fill_(2.0**-20)  # far below the residuals, which must not count now
        param.grad.view(-1)[0] = math.nan
    optimizer.step()
    found = [(own["update_rms"], own["weight_rms"]) for own in optimizer.stats().values()]
    assert found == [(0.0, pytest.approx(2.0**-20, rel=1e-2))] * 2


@every_rule
def test_clipping_loss_scaling_and_statistics(path, name):
    params, twins = (parameters((8, 16), (2, 16, 8), (11,), device=path.device) for _ in range(2))
    optimizer = muon(path, name, params, max_grad_norm=2.0, track_stats=True)
    reference, start = muon(path, name, twins), [param.detach().clone() for param in params]
    for step, scale in enumerate([1e-2, 50.0]):
        give_gradients(params, step, 4 * scale), give_gradients(twins, step, scale)
        norms, before = [twin.grad.norm() for twin in twins], copy.deepcopy(params)
        norm = torch.nn.utils.clip_grad_norm_(twins, 2.0)
        optimizer.grad_scale = torch.tensor(4.0, device=path.device)
        optimizer.step(), reference.step()
        torch.testing.assert_close(optimizer.grad_norm, norm)
        for param, old, size, stats in zip(
            params, before, norms, optimizer.stats().values(), strict=True
        ):
            torch.testing.assert_close(param.grad.norm(), size)
            expected = size, (param - old).square().mean().sqrt(), param.square().mean().sqrt()
            assert list(stats.values()) == pytest.approx([own.item() for own in expected], rel=1e-4)
    for param, twin, first in zip(params, twins, start, strict=True):
        assert error(param - first, twin - first) < path.rounding


def test_a_gradient_that_is_not_finite_spoils_no_other_ones_clipping(path):
    params, twins = (parameters((8, 16), (8,), (8, 16), device=path.device) for _ in range(2))
    optimizer, reference = (
        muon(path, "muon", own, max_grad_norm=1.0) for own in (params, twins[:2])
    )
    for step in range(2):
        give_gradients(params, step, 10.0**step), give_gradients(twins, step, 10.0**step)
        params[2].grad[0, 0] = torch.inf
        optimizer.step(), reference.step()
    torch.testing.assert_close(params, twins)
    torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm)


@pytest.mark.parametrize(
    ("adjust", "factor"), [("spectral", 0.5), ("none", 1.0), (lambda rows, cols: rows + cols, 40.0)]
)
def test_the_learning_rates_adjustments(path, adjust, factor):
    params, twins = (parameters((8, 32), device=path.device) for _ in range(2))
    optimizer = muon(path, "muon", params, weight_decay=0.0, adjust_lr_fn=adjust)
    optimizer.load_state_dict(stored(optimizer.state_dict()))
    plain = run(muon(path, "muon", twins, weight_decay=0.0), twins, 1)[0]
    assert error(run(optimizer, params, 1)[0], factor * plain) < 1e-5


def test_saved_state_names_its_rule_and_format():
    params = parameters((8, 8))
    normuon = pm.Muon(params, rule=pm.rules.NorMuon(beta2=0.5))
    saved, loader = stored(normuon.state_dict()), pm.Muon(params, rule="normuon")
    loader.load_state_dict(saved)
    assert loader.param_groups[0]["rule"] == 'normuon {"beta2": 0.5, "per": "output"}'
    assert saved["param_groups"][0]["state_format"] == 3
    assert [
        loader.plan()[0].algorithm,
        pm.Muon(params, rule=RULES["hyperball"]).plan()[0].algorithm,
    ] == ["normuon", "hyperball"]
    for ours, theirs in (
        ("normuon", "dion2"),
        ("dion2", "muon"),
        ("lion", "adamw"),
        ("muon", "hyperball"),
    ):
        with pytest.raises(ValueError, match=f"rule '{theirs}'.*has '{ours}'"):
            pm.Muon(params, rule=RULES[ours]).load_state_dict(
                pm.Muon(params, rule=RULES[theirs]).state_dict()
            )
    with pytest.raises(ValueError, match="with that function"):
        pm.Muon(params).load_state_dict(pm.Muon(params, adjust_lr_fn=max).state_dict())


@pytest.mark.parametrize(
    ("build", "raised", "message"),
    [
        (lambda p: pm.Muon(p, rule="shampoo"), ValueError, "'shampoo'.*'normuon'"),
        (lambda p: pm.Muon(p, rule=pm.rules.Lion), TypeError, r"pass Lion\(\)"),
        (lambda p: pm.rules.NorMuon(per="row"), ValueError, "'row'.*'long_side'"),
        (lambda p: pm.rules.NorMuon(beta2=1), ValueError, "beta2 is 1"),
        (lambda p: pm.rules.Dion2(0), ValueError, "fraction is 0"),
        (lambda p: pm.rules.Lion(0.9), ValueError, "betas is 0.9"),
        (lambda p: pm.Muon(p, state_bits=4), ValueError, "state_bits is 4"),
        (lambda p: pm.Muon(p, cautious_decay="yes"), TypeError, "cautious_decay is 'yes'"),
        (lambda p: pm.Muon(p, max_grad_norm=0), ValueError, "max_grad_norm is 0"),
        (lambda p: pm.Muon(p, adjust_lr_fn=lambda *_: -1).plan(), ValueError, r"\(8, 8\) is -1"),
        (lambda p: pm.Muon(p).stats(), RuntimeError, "track_stats=True"),
    ],
)
def test_bad_options_name_the_value_and_the_fix(build, raised, message):
    with pytest.raises(raised, match=message):
        build(parameters((8, 8)))
