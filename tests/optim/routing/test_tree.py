"""Wrappers and adapters change no route."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing

import polarmesh as pm


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = 2
        self.qkv, self.proj = nn.Linear(8, 24), nn.Linear(8, 8)
        self.linear1, self.linear2 = nn.Linear(8, 32), nn.Linear(16, 8)


def network():
    return nn.Sequential(Block(), Block(), nn.Linear(8, 3))


class Timed(nn.Module):
    """A wrapper that polarmesh cannot know, with a second reference as Lightning Fabric keeps."""

    def __init__(self, module):
        super().__init__()
        self._timed, self._first = module, module


def each(wrap, model):
    return nn.Sequential(*map(wrap, model))


def each_layer(model):
    checkpointing.apply_activation_checkpointing(model, check_fn=lambda m: type(m) is nn.Linear)
    return model


WRAPPERS = {
    "checkpointed blocks": lambda m: each(checkpointing.checkpoint_wrapper, m),
    "checkpointed layers": each_layer,
    "checkpointed whole": checkpointing.checkpoint_wrapper,
    "offloaded": lambda m: each(checkpointing.offload_wrapper, m),
    "averaged": torch.optim.swa_utils.AveragedModel,
    "unknown": lambda m: Timed(each(Timed, m)),
    "three deep": lambda m: nn.DataParallel(
        each(lambda b: torch.compile(checkpointing.checkpoint_wrapper(b), backend="eager"), m)
    ),
}


def routes(model, **options):
    plan = pm.Muon.for_model(model, **options).plan()
    return [(row.shape, row.role, row.algorithm, row.matrices, row.reason) for row in plan]


@pytest.mark.parametrize("case", WRAPPERS)
def test_routes_and_overrides_are_the_same_under_wrappers(case):
    options = {"per_head": True, "overrides": {"0.linear1": "adamw", "1.proj.weight": {"split": 2}}}
    expected = routes(network(), **options)
    assert ((32, 8), "mlp", "adamw", (), "override '0.linear1'") in expected
    assert routes(WRAPPERS[case](network()), **options) == expected


@pytest.mark.parametrize("wrap", [lambda m: m, *WRAPPERS.values()])
def test_an_override_may_name_wrappers_that_the_model_lacks(wrap):
    overrides = {"module._orig_mod.0._checkpoint_wrapped_module.linear1": "adamw"}
    plan = pm.Muon.for_model(wrap(network()), overrides=overrides).plan()
    moved = [row.name for row in plan if row.shape == (32, 8) and row.algorithm == "adamw"]
    assert ["0" in name.split(".") for name in moved] == [True]


@pytest.fixture(scope="module")
def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


ROLES = {"embed_tokens": "embedding", "q_proj": "attention", "up_proj": "mlp", "lm_head": "head"}
LINEAR = {"target_modules": ["q_proj", "up_proj", "lm_head"]}
ADAPTERS = {
    "LoRA": ("LoraConfig", {"target_modules": list(ROLES)}),
    "DoRA": ("LoraConfig", {"target_modules": list(ROLES), "use_dora": True}),
    "copies": ("LoraConfig", {"target_modules": ["q_proj"], "modules_to_save": list(ROLES)[2:]}),
    "tokens": ("LoraConfig", {"target_modules": ["q_proj"], "trainable_token_indices": [1, 2]}),
    "AdaLoRA": ("AdaLoraConfig", LINEAR | {"total_step": 9}),
    "LoHa": ("LoHaConfig", LINEAR),
    "LoKr": ("LoKrConfig", LINEAR),
    "OFT": ("OFTConfig", LINEAR | {"oft_block_size": 8}),
    "HRA": ("HRAConfig", LINEAR),
    "MiSS": ("MissConfig", LINEAR | {"r": 4}),
    "IA3": ("IA3Config", LINEAR | {"feedforward_modules": ["up_proj"]}),
    "VeRA": ("VeraConfig", LINEAR | {"r": 4}),
}


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_follows_the_layer_that_it_adapts(llama, case):
    peft = pytest.importorskip("peft")
    kind, options = ADAPTERS[case]
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **options)
    # An adapter's name is the user's, and says nothing of its role.
    model = peft.get_peft_model(copy.deepcopy(llama), config, adapter_name="token_bias_head")
    plan = pm.Muon.for_model(model, overrides={"model.layers.0.mlp.up_proj": {"lr": 0.5}}).plan()
    assert any("token_bias_head" in row.name for row in plan)
    for row in plan:
        role = next((role for layer, role in ROLES.items() if layer in row.name), None)
        if role in ("attention", "mlp") and sum(side > 1 for side in row.shape) < 2:
            role = "vector"
        if role:
            assert row.role == role, row
            assert (row.algorithm == "muon") == (role in ("attention", "mlp")), row
            assert ("override" in row.reason) == ("up_proj" in row.name), row


def test_per_head_warns_that_adapters_stay_whole(llama):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(copy.deepcopy(llama), peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.warns(UserWarning, match="per_head has no effect.*lora_A"):
        pm.Muon.for_model(model, per_head=True)


def test_an_adapter_of_a_stack_of_experts_follows_it():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8}
    config = transformers.MixtralConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    targets = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
    lora = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets)
    plan = pm.Muon.for_model(peft.get_peft_model(transformers.MixtralModel(config), lora)).plan()
    roles = [row.role for row in plan if "lora_" in row.name]
    assert sorted(roles) == ["expert"] * 4 + ["router"] * 2


class Beside(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.frozen = layer
        self.lora_a = nn.Parameter(torch.ones(2, layer.in_features))
        self.lora_b = nn.Linear(2, layer.out_features, bias=False)


def inside(layer):
    layer.lora_a = nn.Linear(layer.in_features, 2, bias=False)
    layer.lora_b = nn.Linear(2, layer.out_features, bias=False)
    return layer


def parametrised(layer):
    update = nn.Module()
    update.lora_a = nn.Parameter(torch.ones(2, layer.in_features))
    update.lora_b = nn.Parameter(torch.ones(layer.out_features, 2))
    update.forward = lambda weight: weight + update.lora_b @ update.lora_a
    return nn.utils.parametrize.register_parametrization(layer, "weight", update)


@pytest.mark.parametrize("adapt", [Beside, inside, parametrised])
def test_a_lora_written_by_hand_follows_its_layer(adapt):
    model = network()
    model[0].qkv, model[2] = adapt(model[0].qkv), adapt(model[2])
    found = [(r.role, len(r.matrices)) for r in pm.Muon.for_model(model).plan() if "lora" in r.name]
    assert found == [("attention", 1)] * 2 + [("head", 0)] * 2
