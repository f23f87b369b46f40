"""QK-clip on Hugging Face's models, against the logits that their eager attention makes."""

import copy

import pytest
import torch
from attention_models import factors
from torch.overrides import TorchFunctionMode

import polarmesh as pm
from polarmesh.integrations import hf_attention

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:QKClip")

SIZES = {"hidden_size": 64, "num_attention_heads": 8, "num_hidden_layers": 1, "vocab_size": 50}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 8}
LATENT = {"num_key_value_heads": 8, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
LATENT |= {"kv_lora_rank": 8, "intermediate_size": 8}
MODELS = {
    "llama": ("llama", 2, GROUPED | {"attention_bias": True}),
    "mistral": ("mistral", 2, GROUPED | {"sliding_window": 3}),
    "phi3": ("phi3", 2, GROUPED),
    "gpt2": ("gpt2", 8, {}),
    "gpt_neox": ("gpt_neox", 8, {"intermediate_size": 8}),
    "bigcode": ("gpt_bigcode", 1, {}),
    "bigcode, multi-head": ("gpt_bigcode", 8, {"multi_query": False}),
    "deepseek": ("deepseek_v3", 8, LATENT | {"q_lora_rank": 8}),
    "deepseek, whole queries": ("deepseek_v3", 8, LATENT | {"q_lora_rank": None}),
    "bert": ("bert", 8, {"intermediate_size": 8}),
}


def build(kind, options, implementation="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    return model


class SoftmaxInputs(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ == "softmax":
            self.logits = arguments[0].where(arguments[0] > -1e30, -torch.inf)
        return function(*arguments, **options or {})


@torch.no_grad()
def eager_logits(model, **inputs):
    with SoftmaxInputs() as seen:
        model(**inputs, use_cache=False)
    return seen.logits


@pytest.mark.parametrize("name", MODELS)
def test_each_heads_logits_are_scaled_by_its_factor(name):
    kind, kv_heads, options = MODELS[name]
    model, tokens = build(kind, options), torch.randint(3, 50, (2, 12))
    before = eager_logits(model, input_ids=tokens)
    largest = before.amax((0, 2, 3))
    clip = pm.QKClip(model, largest.view(kv_heads, -1).amax(1).mean().item() * 0.99)
    model(tokens)
    clip.step()
    gamma = factors(largest, kv_heads, clip.threshold)[:, None, None]
    torch.testing.assert_close(*clip.max_logits().values(), largest)
    torch.testing.assert_close(eager_logits(model, input_ids=tokens), before * gamma)


def stand_in(name, masking):
    """Gets the masks of a kernel that needs a GPU. With one layer, its result does not matter."""
    transformers.AttentionInterface.register(name, lambda _, q, *a, **k: (q.transpose(1, 2), None))
    transformers.AttentionMaskInterface.register(
        name, transformers.AttentionMaskInterface()[masking]
    )
    return name


@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flash_attention_2", "flex_attention"])
@pytest.mark.parametrize("window", [None, 3])
def test_every_kind_of_attention_is_seen_with_its_mask(implementation, window, monkeypatch):
    options = GROUPED | {"sliding_window": window, "num_attention_heads": 32, "head_dim": 4}
    reference, flash = build("mistral", options), implementation == "flash_attention_2"
    if implementation == "flex_attention":
        monkeypatch.setattr(hf_attention, "MASK_BYTES", 60 if window else 2**27)
        # Or transformers would compile the making of its mask.
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    if implementation.startswith("fl"):
        implementation = stand_in(f"like_{len(implementation)}", implementation)
    model, tokens = build("mistral", options, implementation), torch.randint(3, 50, (2, 12))
    clip = pm.QKClip(model)
    real = torch.stack([torch.arange(12) < 7, torch.arange(12) >= 4])
    packed = {"input_ids": tokens[:1], "position_ids": torch.tensor([[*range(5), *range(7)]])}
    bounds = {"cu_seq_lens_q": torch.tensor([0, 5, 12], dtype=torch.int32)}
    padded = {"input_ids": tokens, "attention_mask": real}
    for inputs in {"input_ids": tokens}, padded, packed, packed | bounds:
        model(**inputs, use_cache=False)
        clip.step()
        logits = eager_logits(reference, **inputs)
        if flash and inputs is padded:  # it computes nothing for padding
            logits = logits.where(real[:, None, :, None], -torch.inf)
        torch.testing.assert_close(*clip.max_logits().values(), logits.amax((0, 2, 3)))


def test_results_are_unchanged_under_checkpointing_and_nothing_is_left_behind(tmp_path):
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    users = getattr(registry.get_interface, "users", 0)
    model, tokens = build("llama", GROUPED, "sdpa").train(), torch.randint(3, 50, (2, 12))
    model.gradient_checkpointing_enable()
    largest = eager_logits(build("llama", GROUPED), input_ids=tokens).amax((0, 2, 3))
    with pm.QKClip(model) as clip:
        other = copy.deepcopy(model)
        for each in model, other:
            each(tokens).last_hidden_state[..., 0].sum().backward()
        other(tokens.flip(1))
        clip.step()
        model.save_pretrained(tmp_path)
    torch.testing.assert_close(clip.max_logits(), {"layers.0.self_attn": largest})
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    assert "polarmesh" not in (tmp_path / "config.json").read_text()
    assert getattr(registry.get_interface, "users", 0) <= users


def test_a_compiled_model_is_observed_without_a_break_in_its_graph():
    model, tokens = build("llama", GROUPED, "sdpa").train(), torch.randint(3, 50, (2, 12))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    clip = pm.QKClip(compiled)
    compiled(tokens, use_cache=False)
    clip.step()
    largest = eager_logits(build("llama", GROUPED), input_ids=tokens).amax((0, 2, 3))
    torch.testing.assert_close(clip.max_logits(), {"layers.0.self_attn": largest})


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("qwen3", GROUPED, r"'layers.0.self_attn': normalises"),
        ("bloom", {}, r"'h.0.self_attention': does not use Hugging Face's attention interface"),
    ],
)
def test_models_that_cannot_be_clipped_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        pm.QKClip(build(kind, options))


@pytest.mark.gpu
def test_the_kernels_see_a_model_under_autocast_and_torch_compile():
    options = GROUPED | {"head_dim": 64}
    tokens = torch.randint(3, 50, (2, 640), device="cuda")
    largest = eager_logits(build("llama", options).cuda(), input_ids=tokens).amax((0, 2, 3))
    model = build("llama", options, "sdpa").train()
    clip = pm.QKClip(model)
    for run in model.cuda(), torch.compile(model, backend="aot_eager", fullgraph=True):
        with torch.autocast("cuda", torch.bfloat16):
            run(tokens, use_cache=False)
        clip.step()
        torch.testing.assert_close(*clip.max_logits().values(), largest, rtol=0.02, atol=0)
