"""`MuonAdamW` takes AdamW's arguments and makes `for_model`'s update; `Muon` reads names."""

import copy
import gc
import inspect

import pytest
import torch
from optim_helpers import parameters, run
from torch import nn

import polarmesh as pm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def network():
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(2))
    return nn.ModuleDict({"tokens": nn.Embedding(50, 8), "layers": layers, "out": nn.Linear(8, 50)})


def check_alike(first, second, steps=(0, 1)):
    moves = [
        run(optimizer, list(model.parameters()), steps) for model, optimizer in (first, second)
    ]
    assert all(map(torch.equal, *moves))


def by_decay(model):
    """As timm and the Trainer group them."""
    vectors = [param for param in model.parameters() if param.ndim < 2]
    matrices = [param for param in model.parameters() if param.ndim >= 2]
    return [{"params": vectors, "weight_decay": 0.0}, {"params": matrices}]


def summary(optimizer):
    return {row.name: (row.algorithm, len(row.matrices)) for row in optimizer.plan()}


def test_it_has_adamws_arguments_and_defaults():
    ours, theirs = (inspect.signature(c).parameters for c in (pm.MuonAdamW, torch.optim.AdamW))
    for pair in zip(ours.values(), theirs.values(), strict=False):
        assert len({(each.name, each.kind, each.default) for each in pair}) == 1


@pytest.mark.parametrize(
    "given",
    [
        lambda model: model,
        lambda model: model.parameters(),
        lambda model: list(model.parameters())[::-1],
        lambda model: model.named_parameters(),
        lambda model: [{"params": param} for param in model.parameters()],
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rule": "lion"},
        {"rule": "normuon", "per_head": True, "adamw_lr": 0.5, "no_decay": ["*.bias"]},
        {"roles": {"head": {"lr_scale": 0.1}}, "overrides": {"*.linear1": "adamw"}},
    ],
)
def test_it_makes_the_update_of_for_model(given, options):
    ours, theirs = network(), network()
    optimizer = pm.MuonAdamW(given(ours), 0.02, (0.8, 0.9), 1e-3, fused=True, **options)
    adamws = {"adamw_betas": (0.8, 0.9), "adamw_eps": 1e-3, "weight_decay": 0.01}
    check_alike((ours, optimizer), (theirs, pm.Muon.for_model(theirs, 0.02, **adamws | options)))


def test_one_group_holds_matrices_of_both_rules_on_every_path(path):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20)).to(path.device)

    ours, theirs = build(), build()
    optimizer = pm.MuonAdamW(ours.parameters(), backend=path.backend)
    assert [row.algorithm for row in optimizer.plan()][:2] == ["adamw", "muon"]
    reference = pm.Muon.for_model(theirs, weight_decay=0.01, backend=path.backend)
    check_alike((ours, optimizer), (theirs, reference))


def test_groups_keep_their_places_and_options():
    ours, theirs = network(), network()
    groups = by_decay(ours)
    groups[0] |= {"lr": 0.5, "eps": 0.1, "label": "vectors"}
    optimizer = pm.MuonAdamW(groups, weight_decay=0.2)
    torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0.5, lambda _: 2.0])
    assert [group.get("label") for group in optimizer.param_groups] == ["vectors", None]
    vectors = {"lr": 0.25, "weight_decay": 0.0, "adamw_eps": 0.1}
    roles = {"norm": vectors, "bias": vectors}
    check_alike(
        (ours, optimizer), (theirs, pm.Muon.for_model(theirs, 2e-3, roles=roles, weight_decay=0.2))
    )


def test_a_group_wins_over_routing_and_over_the_models_marks():
    model = network()
    model.no_weight_decay = lambda: {"tokens.weight", "out.weight"}
    groups = [
        {"params": model.tokens.parameters(), "use_muon": True, "weight_decay": 0.3},
        {"params": model.layers[0].parameters(), "rule": "adamw"},
        {"params": [*model.layers[1].parameters(), *model.out.parameters()], "rule": "dion2"},
    ]
    plan = pm.MuonAdamW(groups, overrides={"layers.1.linear2": "muon"}).plan()
    names = "tokens", "layers.0.linear1", "layers.1.linear1", "layers.1.linear2", "out"
    rows = [plan[f"{name}.weight"] for name in names]
    assert [row.algorithm for row in rows] == ["muon", "adamw", "dion2", "muon", "adamw"]
    assert [row.weight_decay for row in rows] == [0.3, 0.01, 0.01, 0.01, 0.0]


def test_parts_of_a_model_are_routed_as_in_the_whole_also_if_they_join_later():
    model = network()
    optimizer = pm.MuonAdamW(model.layers.parameters())
    optimizer.add_param_group({"params": [*model.tokens.parameters(), *model.out.parameters()]})
    assert summary(optimizer) == summary(pm.Muon.for_model(model))


def test_each_of_several_models_is_routed_by_itself():
    first, second = network(), nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    scale = nn.Parameter(torch.ones(()))
    optimizer = pm.MuonAdamW([*first.parameters(), *second.parameters(), scale])
    expected = [*summary(pm.Muon.for_model(first)).items()]
    expected += [(f"model1.{k}", v) for k, v in summary(pm.Muon.for_model(second)).items()]
    assert summary(optimizer) == dict(expected) | {"group0.param33": ("adamw", 0)}


def test_the_model_is_found_after_the_collector_was_frozen():
    model = network()
    gc.freeze()
    try:
        assert summary(pm.MuonAdamW(model.parameters())) == summary(pm.Muon.for_model(model))
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("has_names", [False, True])
def test_without_a_model_it_says_what_it_guessed(has_names):
    shapes = {"wte": (50, 8), "0.qkv": (24, 8), "0.up": (32, 8), "0.down": (8, 32), "cls": (5, 8)}
    params = parameters(*shapes.values())
    names = [f"{name}.weight" for name in shapes]
    with pytest.warns(UserWarning, match=r"no model was found.*\(50, 8\).*\(5, 8\), and Muon 3"):
        plan = pm.MuonAdamW(zip(names, params, strict=True) if has_names else params).plan()
    assert [len(row.matrices) for row in plan] == [0, 3 if has_names else 1, 1, 1, 0]
    assert all(row.guess for row in plan)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_it_resumes(is_pickled):
    first = (model := network()), pm.MuonAdamW(by_decay(model), 0.02)
    run(first[1], list(model.parameters()), 2)
    second = copy.deepcopy(first)
    if not is_pickled:
        second = second[0], pm.MuonAdamW(by_decay(second[0]))
        second[1].load_state_dict(first[1].state_dict())
    check_alike(first, second, [2, 3])


def test_it_goes_on_from_adamws_state():
    ours, theirs = network(), network()
    adamw = torch.optim.AdamW(by_decay(theirs), 0.02, weight_decay=0.3)
    torch.optim.lr_scheduler.ConstantLR(adamw, 0.5)
    run(adamw, list(theirs.parameters()), 3)
    ours.load_state_dict(theirs.state_dict())
    optimizer = pm.MuonAdamW(by_decay(ours))
    with pytest.warns(UserWarning, match="that of torch's AdamW"):
        optimizer.load_state_dict(copy.deepcopy(adamw.state_dict()))
    keys = "lr", "initial_lr", "weight_decay"
    assert [optimizer.param_groups[1][key] for key in keys] == [0.01, 0.02, 0.3]
    momentum = optimizer.state[ours.layers[0].linear1.weight]["momentum_buffer"]
    assert torch.equal(momentum, adamw.state[theirs.layers[0].linear1.weight]["exp_avg"])
    run(optimizer, list(ours.parameters()), [3]), run(adamw, list(theirs.parameters()), [3])
    torch.testing.assert_close(ours.tokens.weight, theirs.tokens.weight)


def test_adamws_state_brings_its_betas_and_names_and_leaves_the_rates_tensor():
    ours, theirs = network(), network()
    adamw = torch.optim.AdamW(reversed([*theirs.named_parameters()]), 0.02, (0.5, 0.6), eps=0.1)
    run(adamw, list(theirs.parameters()), 3)
    ours.load_state_dict(theirs.state_dict())
    optimizer = pm.MuonAdamW(ours, lr := torch.tensor(1.0))
    with pytest.warns(UserWarning, match="that of torch's AdamW"):
        optimizer.load_state_dict(copy.deepcopy(adamw.state_dict()))
    assert lr == pytest.approx(0.02)
    adamw.param_groups[0]["lr"] = lr.fill_(0.05).item()
    run(optimizer, list(ours.parameters()), [3]), run(adamw, list(theirs.parameters()), [3])
    for name, parameter in ours.named_parameters():
        if optimizer.plan()[name].algorithm == "adamw":
            torch.testing.assert_close(parameter, theirs.get_parameter(name))


@pytest.mark.parametrize(
    ("option", "message"),
    [({"weight_decay": 0.1}, "decoupled"), ({"amsgrad": True}, "amsgrad")],
)
def test_an_adam_that_it_cannot_continue_is_refused(option, message):
    model = network()
    adam = torch.optim.Adam(model.parameters(), **option)
    with pytest.raises(ValueError, match=message):
        pm.MuonAdamW(model).load_state_dict(adam.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"amsgrad": True}, "does not support amsgrad"),
        ({"maximize": True}, "does not support maximize"),
        ({"params": []}, "no parameters"),
        ({"params": ["weight"]}, "has a str"),
        ({"betas": (0.9, 1.0)}, "betas"),
        ({"overrides": {"nothing": "adamw"}}, "matches no parameter"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pm.MuonAdamW(**{"params": network()} | arguments)


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [
        ("model.embed_tokens.weight", "adamw"),
        ("_orig_mod.transformer.wpe.weight", "adamw"),
        ("bert.embeddings.word_embeddings.weight", "adamw"),
        ("pos_embed", "adamw"),
        ("lm_head.weight", "adamw"),
        ("base_model.model.lm_head.lora_B.default.weight", "adamw"),
        ("output.weight", "adamw"),
        ("layers.3.output.weight", "muon"),
        ("layers.3.attn.q_head.weight", "muon"),
        ("patch_embed.proj.weight", "muon"),
        ("time_embed.0.weight", "muon"),
    ],
)
def test_muon_reads_the_names_that_it_is_given(name, algorithm):
    hidden, param = parameters((8, 8), (12, 8))
    named = [("layers.0.fc.weight", hidden), (name, param)]
    optimizer = pm.Muon(named)
    assert [row.algorithm for row in optimizer.plan()] == ["muon", algorithm]
    assert len(optimizer.param_groups) == 1
    for choice in {"use_muon": True}, {"rule": "muon"}:
        assert pm.Muon([{"params": named, **choice}]).plan()[name].algorithm == "muon"


def test_a_named_embedding_takes_adamws_step_unless_it_was_saved_under_muon():
    ours, theirs = parameters((8, 8), (12, 8)), parameters((8, 8), (12, 8))
    named = [*zip(("fc1.weight", "wte.weight"), ours, strict=True)]
    optimizer = pm.Muon(named)
    reference = pm.Muon([{"params": theirs[:1]}, {"params": theirs[1:], "use_muon": False}])
    assert all(map(torch.equal, run(optimizer, ours, 2), run(reference, theirs, 2)))
    assert optimizer.plan()["wte.weight"].reason == "named as an embedding or a head"
    optimizer.load_state_dict(pm.Muon([{"params": named, "use_muon": True}]).state_dict())
    assert optimizer.plan()["wte.weight"].algorithm == "muon"
