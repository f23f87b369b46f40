"""Groups and options that come late, or in another library's terms."""

import math
import sys
import warnings

import pytest
import torch
from optim_helpers import parameters, run
from timm_import import import_timm

import polarmesh as pm


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", math.nan),
        ("lr", torch.tensor(-1.0)),
        ("lr", torch.ones(2)),
        ("weight_decay", math.inf),
        ("momentum", 1.5),
        ("adjust_lr_fn", "orginal"),
        ("state_bits", 4),
        ("maximize", True),
        ("split", 2),
    ],
)
def test_a_bad_option_set_late_is_refused_and_nothing_changes(key, value):
    params = parameters((8, 8))
    optimizer = pm.Muon(params)
    run(optimizer, params, 2)
    before = params[0].clone()
    optimizer.param_groups[0][key] = value
    for _ in range(2):
        with pytest.raises(ValueError, match=key):
            optimizer.step()
    assert torch.equal(params[0], before)


def test_an_option_written_in_place_is_checked_too():
    params, decay, betas = parameters((8, 8), (8,)), torch.tensor(0.1), [0.9, 0.99]
    optimizer = pm.Muon(params, weight_decay=decay, adamw_betas=betas)
    run(optimizer, params, 2)
    decay.fill_(math.nan)
    with pytest.raises(ValueError, match="weight_decay is"):
        optimizer.step()
    decay.fill_(0.2)
    optimizer.step()
    betas[1] = 1.0
    with pytest.raises(ValueError, match=r"adamw_betas is 1\.0"):
        optimizer.step()


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_a_group_for_each_parameter_takes_linear_work(lr):
    def calls(count):
        groups, events = [{"params": [p]} for p in parameters(*[(2, 2)] * count)], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            pm.Muon(groups, lr)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(2)  # imports
    assert calls(200) < 4.1 * calls(50)


def test_a_parameter_in_two_groups_is_refused():
    first, tied = parameters((8, 8), (8, 8))
    groups = [{"params": [first]}, {"params": [tied]}]
    with pytest.raises(ValueError, match="more than one parameter group"):
        pm.Muon([*groups, {"params": [tied]}])
    with pytest.raises(ValueError, match="more than one parameter group"):
        pm.Muon(groups).add_param_group({"params": [tied]})


@pytest.mark.parametrize(
    ("use_muon", "late"), [(True, {"schedule": pm.Schedule(((1.5, -0.5),))}), (False, {"eps": 0.5})]
)
def test_an_option_set_late_acts_as_in_the_constructor(use_muon, late):
    params, twins = parameters((8, 8)), parameters((8, 8))
    optimizer = pm.Muon([{"params": params, "use_muon": use_muon}])
    optimizer.param_groups[0].update(late)
    reference = pm.Muon([{"params": twins, "use_muon": use_muon, **late}])
    assert torch.equal(*run(optimizer, params, 2), *run(reference, twins, 2))


def test_trying_an_option_in_plan_leaves_no_trace_in_the_next_step(path):
    moved = []
    for tries in False, True:
        params = parameters((8, 8), device=path.device)
        optimizer = pm.Muon(params, backend=path.backend, max_grad_norm=1e3)
        run(optimizer, params, 2)
        if tries:
            optimizer.max_grad_norm = 1e-3
            optimizer.plan()
            optimizer.max_grad_norm = 1e3
        moved += run(optimizer, params, [2])
    assert torch.equal(*moved)


def test_other_libraries_names_warn_and_name_ours():
    def build(**options):
        return pm.Muon([{"params": parameters((8, 8)), **options}])

    with pytest.warns(UserWarning, match="algorithm='adamw'.*rule"):
        build(algorithm="adamw")
    with pytest.warns(UserWarning, match="cautious_decay"):
        build(cautious_wd=True)
    with pytest.warns(UserWarning, match="max_grad_norm=1.0.*the whole optimizer's"):
        build(max_grad_norm=1.0)
    with pytest.warns(UserWarning, match=r"Lion\(betas\)"):
        build(rule="lion", betas=(0.95, 0.98))
    with pytest.warns(UserWarning, match="adamw_eps"):
        pm.Muon(parameters((8, 8), (8,)), eps=1e-6)
    (late := build()).param_groups[0]["mu"] = 0.9
    with pytest.warns(UserWarning, match="mu=0.9.*momentum"):
        late.step()
    with warnings.catch_warnings(action="error"):
        late.param_groups[0]["weight_decay"] = 0.0
        late.step()
        build(algorithm="muon", cautious_wd=False, label="mine")
        build(algorithm="adamw", use_muon=False)
        pm.Muon(parameters((8, 8)), eps=1e-6)


@pytest.mark.parametrize("was_saved_in_format_1", [False, True])
def test_lr_scale_applies_once_under_timms_schedulers(was_saved_in_format_1):
    import_timm()
    schedulers = pytest.importorskip("timm.scheduler")
    optimizer = pm.Muon([{"params": parameters((8, 8)), "lr_scale": 0.5}], lr=1.0)
    scheduler = schedulers.StepLRScheduler(optimizer, decay_t=1, decay_rate=0.25)
    if was_saved_in_format_1:
        saved = optimizer.state_dict()
        saved["param_groups"][0].update(state_format=1, lr=0.5, lr_scale=0.5)
        optimizer.load_state_dict(saved)
    assert optimizer.plan()[0].lr == 0.5
    scheduler.step(1)
    assert optimizer.plan()[0].lr == 0.125


def test_thawed_layers_join_a_routed_optimizer_without_names():
    head, thawed = torch.nn.Linear(8, 2), parameters((8, 8), (8,))
    optimizer = pm.Muon.for_model(head, lr=0.1)
    optimizer.add_param_group({"params": iter(thawed), "lr": 0.01})
    twins = parameters((8, 8), (8,))
    reference = pm.Muon(twins, 0.01, adjust_lr_fn="match_rms_adamw")
    assert all(map(torch.equal, run(optimizer, thawed, 2), run(reference, twins, 2)))


@pytest.mark.parametrize(
    ("dtype", "fused", "expected"),
    [(torch.float32, None, False), (torch.float32, True, True), (torch.float16, None, True)],
)
def test_grad_scaler_is_taken_over_only_on_request_or_for_fp16_weights(dtype, fused, expected):
    """Lightning refuses to clip for an optimizer that takes it over."""
    optimizer = pm.Muon(parameters((8, 8), dtype=dtype), fused_unscale=fused)
    assert optimizer._step_supports_amp_scaling is expected
