import pytest
import torch
from matrices import error
from optim_helpers import give_gradients
from torch import nn
from torch.nn.utils import prune

import polarmesh as pm


def algorithms(model, **options):
    return {row.name: row.algorithm for row in pm.Muon.for_model(model, **options).plan()}


def holding(**members):
    module = nn.Module()
    for name, member in members.items():
        setattr(module, name, member)
    return module


@pytest.mark.parametrize("tied", [False, True])
def test_a_language_model(tied):
    model = holding(
        table=nn.Embedding(50, 8),
        pos_embed=nn.Parameter(torch.ones(1, 12, 8)),
        hidden=nn.Linear(8, 8),
        norm=nn.LayerNorm((4, 8), bias=False),
        anything=nn.Linear(8, 50, bias=False),
    )
    if tied:
        model.anything.weight = model.table.weight
    plan = pm.Muon.for_model(model).plan()
    assert [row.name for row in plan if row.algorithm == "muon"] == ["hidden.weight"]
    assert len(plan) == len(list(model.parameters()))
    assert plan["table.weight"].reason == "embedding" + tied * " tied to output head"
    assert plan[0].owner is None
    assert str(plan).splitlines()[1].split()[:3] == ["hidden.weight", "8x8", "muon"]


def test_a_classifiers_last_layer_is_a_head_and_a_residual_blocks_is_not():
    classifier = nn.Sequential(nn.Conv1d(3, 8, 3), nn.Flatten(), nn.Linear(16, 8), nn.Linear(8, 2))
    plan = pm.Muon.for_model(classifier).plan()
    assert [(r.name, r.matrices) for r in plan if r.algorithm == "muon"] == [
        ("0.weight", ((8, 9),)),
        ("2.weight", ((8, 16),)),
    ]
    assert algorithms(nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8)))["1.weight"] == "muon"
    assert algorithms(nn.Linear(8, 3))["weight"] == "muon"


def mlp():
    return nn.Sequential(nn.Linear(20, 64), nn.Linear(64, 64), nn.Linear(64, 10))


def block():
    return holding(q_head=nn.Linear(8, 8), sa_head=holding(value=nn.Linear(8, 4)))


def blocks():
    return nn.ModuleList(nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8)) for _ in range(2))


def dit():
    final = holding(linear=nn.Linear(8, 12), scales=nn.Sequential(nn.SiLU(), nn.Linear(8, 16)))
    return holding(patches=nn.Conv2d(3, 8, 2, 2), blocks=blocks(), final_layer=final)


HEADS = {
    "compiled": (lambda: torch.compile(mlp(), backend="eager"), ["_orig_mod.2.weight"]),
    "data parallel": (lambda: holding(module=mlp()), ["module.2.weight"]),
    "nested": (lambda: holding(net=mlp()), ["net.2.weight"]),
    "narrowing": (lambda: holding(fc1=nn.Linear(99, 32), fc2=nn.Linear(32, 10)), ["fc2.weight"]),
    "recurrent": (lambda: holding(rnn=nn.LSTM(8, 16), out=nn.Linear(16, 5)), ["out.weight"]),
    "bare": (lambda: holding(W_U=bare(8, 9), lm_head_w=bare(9, 8)), ["W_U", "lm_head_w"]),
    "a list": (
        lambda: holding(lm_heads=nn.ModuleList([nn.Linear(8, 9), nn.Linear(8, 9)])),
        ["lm_heads.0.weight", "lm_heads.1.weight"],
    ),
    "a small network": (
        lambda: holding(iou_head=holding(proj_out=nn.Linear(8, 4), hidden=nn.Linear(8, 8))),
        ["iou_head.proj_out.weight"],
    ),
    "before a DiT's last modulation": (dit, ["final_layer.linear.weight"]),
    "defined before the blocks": (
        lambda: holding(table=nn.Embedding(50, 8), output=nn.Linear(8, 50), blocks=blocks()),
        ["output.weight"],
    ),
    "before the blocks, without a table": (
        lambda: holding(x_in=nn.Linear(6, 8), out_layer=nn.Linear(8, 5), blocks=blocks()),
        ["out_layer.weight"],
    ),
    "a padded vocabulary": (
        lambda: holding(table=nn.Embedding(50, 8), blocks=blocks(), proj=nn.Linear(8, 64)),
        ["proj.weight"],
    ),
    "one for each further token": (
        lambda: holding(
            table=nn.Embedding(50, 8),
            further=nn.ModuleList(holding(b=blocks(), head=nn.Linear(8, 50)) for _ in range(2)),
        ),
        ["further.0.head.weight", "further.1.head.weight"],
    ),
    "an actor and a critic": (
        lambda: holding(trunk=nn.Linear(9, 16), actor=nn.Linear(16, 6), critic=nn.Linear(16, 1)),
        ["actor.weight", "critic.weight"],
    ),
    "a detector's, and an embedded label": (
        lambda: holding(
            class_embed=nn.Linear(5, 8),
            decoder=holding(class_embed=nn.ModuleList([nn.Linear(8, 3)])),
            ref_point_head=nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 8)),
            blocks=blocks(),
        ),
        ["decoder.class_embed.0.weight"],
    ),
    "attention heads": (lambda: holding(blocks=nn.Sequential(block(), block())), []),
}


@pytest.mark.parametrize("case", HEADS)
def test_output_heads_and_only_they_are_found(case):
    build, expected = HEADS[case]
    plan = pm.Muon.for_model(build()).plan()
    assert [row.name for row in plan if row.reason == "output head"] == expected


def test_overrides_see_through_wrappers():
    model = torch.compile(mlp(), backend="eager")
    assert algorithms(model, overrides={"0": "adamw"})["_orig_mod.0.weight"] == "adamw"


def test_a_parametrised_weight_is_routed_as_its_layer():
    model = holding(conv=nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 8, 3)))
    plan = pm.Muon.for_model(model).plan()
    assert plan["conv.parametrizations.weight.original1"].matrices == ((8, 12),)
    assert plan["conv.parametrizations.weight.original0"].algorithm == "adamw"


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "rename",
    [nn.utils.weight_norm, nn.utils.spectral_norm, lambda layer: prune.identity(layer, "weight")],
)
def test_a_weight_that_a_hook_renamed_is_cut_as_its_layer(rename):
    plan = pm.Muon.for_model(holding(qkv=rename(nn.Linear(4, 12)))).plan()
    assert [row.matrices for row in plan if row.matrices] == [((4, 4),) * 3]


def test_tables_in_a_list_of_parameters_are_embeddings():
    model = holding(
        pos_embeds=nn.ParameterList([bare(6, 8)]),
        prompts=nn.ParameterDict({"task": bare(4, 8)}),
        weights=nn.ParameterList([bare(8, 8)]),
    )
    assert [name for name, rule in algorithms(model).items() if rule == "muon"] == ["weights.0"]


def exported(model):
    return torch.export.export(model, (torch.tensor([1]),)).module()


def scripted(model):
    class Scripted(torch.jit.ScriptModule):  # newer torch has no jit.script or jit.trace
        def __init__(self, layer):
            super().__init__()
            self.weight, self.bias = layer.weight, getattr(layer, "bias", None)

    return nn.Sequential(*map(Scripted, model))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("convert", [exported, scripted])
def test_a_model_without_its_layers_classes_is_warned_of(convert):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    converted = convert(model)
    with pytest.warns(UserWarning, match="2 layer.*give for_model the original module"):
        pm.Muon.for_model(converted)
    assert set(converted.parameters()) == set(model.parameters())


def conv1d(inputs, outputs):
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(outputs, inputs)


def bare(*shape):
    return nn.Parameter(torch.randn(shape))


def stacked_linear(count, inputs, outputs):
    layer = nn.Linear(inputs, outputs, bias=False)
    layer.weight = bare(count, outputs, inputs)
    return layer


# A module, for_model's options, and how to take its first weight apart into Linear layers' weights.
FUSED = {
    "Conv1D": (lambda: holding(c_fc=conv1d(16, 40)), {}, lambda w: [w.T]),
    "qkv": (lambda: holding(qkv=nn.Linear(16, 48)), {}, lambda w: w.chunk(3)),
    "Conv1D qkv": (lambda: holding(c_attn=conv1d(16, 48)), {}, lambda w: w.T.chunk(3)),
    "bare qkv, inputs first": (lambda: holding(wqkv=bare(16, 48)), {}, lambda w: w.T.chunk(3)),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(16, 2), {}, lambda w: w.chunk(3)),
    "grouped queries": (
        lambda: holding(qkv_proj=nn.Linear(20, 30), num_heads=4, num_key_value_heads=1),
        {},
        lambda w: w.split([20, 5, 5]),
    ),
    "query groups": (
        lambda: holding(qkv=nn.Linear(8, 48), n_head=8, n_query_groups=2),
        {},
        lambda w: w.split([32, 8, 8]),
    ),
    "gated MLP": (
        lambda: holding(Wi=nn.Linear(16, 48), Wo=nn.Linear(24, 16)),
        {},
        lambda w: w.chunk(2),
    ),
    "width, heads, head size": (lambda: holding(r=bare(32, 4, 8)), {}, lambda w: [w.flatten(1)]),
    "gate and up": (lambda: holding(gate_up_proj=nn.Linear(16, 80)), {}, lambda w: w.chunk(2)),
    "Conv1D gate and up": (lambda: holding(w13=conv1d(16, 80)), {}, lambda w: w.T.chunk(2)),
    "per head": (
        lambda: holding(q_proj=nn.Linear(32, 32), head_dim=8),
        {"per_head": True},
        lambda w: w.chunk(4),
    ),
    "per head, by inputs": (
        lambda: holding(o_proj=nn.Linear(32, 32)),
        {"overrides": {"o_proj": {"split": 4, "split_axis": "in"}}},
        lambda w: w.chunk(4, dim=1),
    ),
    "experts": (
        lambda: holding(gate_up_proj=bare(2, 48, 16), down_proj=bare(2, 16, 24)),
        {},
        lambda w: [half for expert in w for half in expert.chunk(2)],
    ),
    "gate and up, stacked": (
        lambda: holding(w13=stacked_linear(2, 16, 24), w2=nn.Linear(24, 16)),
        {},
        lambda w: list(w),
    ),
    "experts, gate and up stacked": (
        lambda: holding(
            experts=holding(
                w13=holding(weight=bare(2, 2, 24, 16)), w2=holding(weight=bare(2, 16, 24))
            )
        ),
        {},
        lambda w: list(w.flatten(0, 1)),
    ),
    "qkv, interleaved by group": (
        lambda: holding(wqkv=nn.Linear(16, 48), head_dim=8, heads_per_kv=1),
        {},
        lambda w: [w],
    ),
    "qkv, interleaved by head": (
        lambda: holding(qkv=nn.Linear(16, 48), head_first=True),
        {},
        lambda w: [w],
    ),
    "two queries and two keys": (
        lambda: holding(to_qkv=nn.Linear(16, 80), to_out=nn.Linear(16, 16)),
        {},
        lambda w: w.chunk(5),
    ),
    "experts side by side, inputs first": (
        lambda: holding(experts=holding(w2=bare(72, 16), num_experts=3, ffn_hidden_size=24)),
        {},
        lambda w: [expert.T for expert in w.chunk(3)],
    ),
    "experts, inputs first": (
        lambda: holding(gate_up_proj=bare(2, 16, 48), down_proj=bare(2, 24, 16)),
        {},
        lambda w: [half for expert in w for half in expert.T.chunk(2)],
    ),
}


@pytest.mark.parametrize("case", FUSED)
def test_fused_weights_get_the_update_of_the_equal_linear_layers(path, case):
    build, options, apart = FUSED[case]
    model = build().to(path.device)
    fused = next(model.parameters())
    start = [part.clone() for part in apart(fused.detach())]
    separate = [nn.Parameter(part.contiguous().clone()) for part in start]
    # "original" is not symmetric in rows and columns, so it shows a wrong orientation.
    optimizer = pm.Muon.for_model(
        model, 0.1, adjust_lr_fn="original", backend=path.backend, **options
    )
    reference = pm.Muon(separate, 0.1, backend=path.backend)
    for step in range(2):
        give_gradients([fused], step)
        for param, gradient in zip(separate, apart(fused.grad), strict=True):
            param.grad = gradient.contiguous()
        optimizer.step()
        reference.step()
    for ours, theirs, before in zip(apart(fused.detach()), separate, start, strict=True):
        assert error(ours - before, theirs - before) < path.rounding


def test_a_linear_layer_with_a_stack_for_its_weight_is_no_guess():
    (row,) = pm.Muon.for_model(stacked_linear(5, 4, 3)).plan()
    assert (row.matrices, row.guess) == (((3, 4),) * 5, False)


def test_a_compressor_of_keys_and_values_has_one_matrix_and_a_table_of_positions():
    model = holding(ape=bare(4, 16), wkv=nn.Linear(32, 16), norm=nn.RMSNorm(8), head_dim=8)
    plan = pm.Muon.for_model(model).plan()
    assert (plan["wkv.weight"].matrices, plan["ape"].role) == (((16, 32),), "embedding")


SIZES = {
    "vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
MLP = {"intermediate_size": 48, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("family", "sizes", "expected"),
    [
        ("gpt2", {}, {"c_attn": ((32, 32),) * 3, "c_fc": ((128, 32),)}),
        ("llama", MLP, {"k_proj": ((16, 32),), "down_proj": ((32, 48),)}),
        ("phi3", MLP, {"qkv_proj": ((32, 32), (16, 32), (16, 32)), "gate_up": ((48, 32),) * 2}),
        ("mixtral", MLP, {"gate_up_proj": ((48, 32),) * 16, "down_proj": ((32, 48),) * 8}),
        ("gpt_neox", MLP, {"query_key_value": ((96, 32),)}),
        ("codegen", {"rotary_dim": 4}, {"qkv_proj": ((96, 32),)}),
        ("gpt_bigcode", {"multi_query": False}, {"c_attn": ((96, 32),)}),
        ("gpt_bigcode", {}, {"c_attn": ((32, 32), (8, 32), (8, 32))}),
        ("falcon", {}, {"query_key_value": ((32, 32), (8, 32), (8, 32))}),
        ("gpt_oss", MLP | {"num_local_experts": 4}, {"gate_up_proj": ((96, 32),) * 4}),
    ],
)
def test_hugging_face_models(family, sizes, expected):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SIZES, **sizes)
    plan = pm.Muon.for_model(transformers.AutoModelForCausalLM.from_config(config)).plan()
    for row in plan:
        hidden = len(row.shape) > 1 and "bias" not in row.name and ".0." in row.name
        assert row.algorithm == ("muon" if hidden else "adamw"), row
    for part, matrices in expected.items():
        assert [r.matrices for r in plan if part in r.name and r.matrices] == [matrices]


def test_hugging_face_trainer_trains_and_resumes(tmp_path):
    transformers = pytest.importorskip("transformers")
    data = [{"input_ids": ids, "labels": ids} for ids in torch.arange(64).view(8, 8)]

    def train(checkpoint):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model("llama", **SIZES, **MLP)
        model = transformers.AutoModelForCausalLM.from_config(config)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=8, save_steps=4, logging_steps=1, use_cpu=True, report_to=[]
        )
        optimizers = pm.Muon.for_model(model, lr=0.02), None
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(checkpoint)
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    whole, losses = train(None)
    assert losses[-1] < losses[0] - 1
    resumed, _ = train(str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=2e-3)


def test_overrides_by_name():
    model = holding(embed=nn.Embedding(9, 8), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    overrides = {
        "embed": "muon",
        "*.weight": {"lr": 0.5},
        "b": "adamw",
        "*.bias": {"weight_decay": 0},
    }
    optimizer = pm.Muon.for_model(model, overrides=overrides, adamw_lr=0.25)
    found = {
        name: (group["use_muon"], group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for name in group["param_names"]
    }
    assert found == {
        "embed.weight": (True, 0.5, 0.1),
        "a.weight": (True, 0.5, 0.1),
        "b.weight": (False, 0.5, 0.1),
        "a.bias": (False, 0.25, 0),
        "b.bias": (False, 0.25, 0),
    }
    assert optimizer.plan()["b.weight"].reason == "override 'b'"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"layr.weight": "adamw"}, "'layr.weight' matches no parameter.*'layer.weight'"),
        ({"layer": "adam"}, "'adam'; pass 'muon', .*'adamw'"),
        ({"layer": {"splits": 2}}, "splits.*'split'"),
        ({"layer.bias": "muon"}, "under 2-D"),
        ({"layer": {"split": [4, 5]}}, r"8 outputs of layer.weight \(8, 4\) by \[4, 5\]"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        pm.Muon.for_model(holding(layer=nn.Linear(4, 8)), overrides=overrides)


def attention(rows, label="qkv_proj", values=None, **sizes):
    """Its heads have 8 columns, and its output layer takes `values`."""
    layers = {label: nn.Linear(24, 8 * rows, bias=False)}
    layers |= {"o_proj": nn.Linear(8 * values, 24, bias=False)} if values else {}
    return holding(table=nn.Embedding(50, 24), attn=holding(**layers, **sizes))


@pytest.mark.parametrize(("heads", "kv_heads"), [(16, 8), (16, 2), (32, 8), (16, 16), (12, 12)])
@pytest.mark.parametrize("told_by", ["head_dim", "o_proj", "both"])
def test_a_fused_projection_is_cut_only_if_its_parts_have_the_declared_sizes(
    heads, kv_heads, told_by
):
    sizes = {"num_heads": heads, "num_key_value_heads": kv_heads}
    sizes |= {} if told_by == "o_proj" else {"head_dim": 8}
    sizes |= {} if told_by == "head_dim" else {"values": heads}
    plain, gated = (
        pm.Muon.for_model(attention(rows + 2 * kv_heads, **sizes)).plan()["attn.qkv_proj.weight"]
        for rows in (heads, 2 * heads)
    )
    assert [rows for rows, _ in plain.matrices] == [8 * heads, 8 * kv_heads, 8 * kv_heads]
    assert (plain.guess, gated.guess, len(gated.matrices)) == (False, True, 1)


@pytest.mark.parametrize(
    ("rows", "label", "sizes", "expected"),
    [
        (24, "qkv", {"num_heads": 6, "head_dim": 8}, [192]),
        (24, "qkv", {"num_heads": 6, "values": 6}, [192]),
        (12, "qkv", {"num_heads": 8, "values": 8}, [96]),
        (18, "qkv", {"num_heads": 6, "values": 6}, [48, 48, 48]),
        (12, "kv_proj", {"num_heads": 8, "num_kv_heads": 2, "head_dim": 8}, [96]),
        (4, "kv_proj", {"num_heads": 8, "num_kv_heads": 2, "head_dim": 8}, [16, 16]),
        (6, "kv_proj", {"num_kv_heads": 2, "head_dim": 8, "v_head_dim": 16}, [16, 32]),
    ],
    ids=["gate", "gate by output", "shared keys", "plain", "kv gate", "kv", "wider values"],
)
def test_equal_parts_must_have_the_declared_sizes_too(rows, label, sizes, expected):
    row = pm.Muon.for_model(attention(rows, label, **sizes)).plan()[f"attn.{label}.weight"]
    assert ([outputs for outputs, _ in row.matrices], row.guess) == (expected, len(expected) == 1)


@pytest.mark.parametrize(
    ("name", "shape", "role", "guess"),
    [
        ("norm.scale", (6, 8), "norm", False),
        ("q_norm.weight", (6, 8), "norm", False),
        ("k_norm_weight", (6, 8), "norm", False),
        ("logit_scale", (6, 8), "vector", False),
        ("gamma", (2, 24), "vector", False),
        ("r_k", (4, 8), "vector", False),
        ("index_kpool_compress_ape", (16, 8), "embedding", False),
        ("mem_kv", (2, 4, 3, 8), "embedding", False),
        ("relative_logits.proj", (16, 64), "embedding", False),
        ("scale_proj", (6, 24), "attention", False),
        ("compress_gate", (8, 24), "attention", True),
    ],
)
def test_a_bare_parameter_in_attention_need_not_be_a_matrix(name, shape, role, guess):
    model = attention(12, values=4, num_heads=4, head_dim=8)
    holder, _, own = name.rpartition(".")
    parameter = nn.Parameter(torch.ones(shape))
    setattr(model.attn, holder or own, holding(**{own: parameter}) if holder else parameter)
    row = pm.Muon.for_model(model).plan()[f"attn.{name}"]
    assert (row.role, row.guess) == (role, guess)
