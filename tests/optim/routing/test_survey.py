"""Real architectures, built on the meta device, against the role of every matrix in them.

The expectations are model-labelled, from each architecture's forward pass. A label maps a role to
patterns for the end of a name, in which numbers of blocks are left out. `/3` says that the weight
is cut into three matrices, and `/16,8,8` gives their outputs. The longest pattern that fits holds.
"""

import re
import warnings
from fnmatch import fnmatchcase

import pytest
import torch
from timm_import import import_timm

import polarmesh as pm

TO_ADAMW = {"embedding", "head", "norm", "bias", "vector"}


def labels(*bases, **own):
    found = {}
    for base in bases:
        found |= base
    for role, patterns in own.items():
        for pattern in patterns.split():
            name, _, cut = pattern.partition("/")
            found[name] = role, cut
    return found


LLAMA = labels(
    embedding="embed_tokens",
    attention="q_proj k_proj v_proj o_proj",
    mlp="gate_proj up_proj down_proj",
    head="lm_head",
)
MOE = labels(
    LLAMA,
    router="mlp.gate router",
    expert="experts.gate_up_proj/8 experts.down_proj/4 shared_expert*.*_proj",
)
LATENT = labels(attention="q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj")
GPT2 = labels(embedding="wte wpe", attention="c_attn/3 attn.c_proj", mlp="c_fc mlp.c_proj")
GPTJ = labels(LLAMA, embedding="wte", attention="out_proj", mlp="fc_in fc_out")
NEOX = labels(
    embedding="embed_in word_embeddings",
    attention="query_key_value dense",
    mlp="dense_h_to_4h dense_4h_to_h",
    head="lm_head",
)
BART = labels(LLAMA, embedding="shared embed_positions", attention="out_proj", mlp="fc1 fc2")
BERT = labels(
    embedding="*_embeddings",
    attention="query key value attention.output.dense",
    mlp="intermediate.dense output.dense",
)
T5 = labels(embedding="shared relative_attention_bias", attention="q k v o", mlp="wi wo")
MAMBA = labels(
    LLAMA,
    embedding="embeddings",
    recurrent="in_proj x_proj dt_proj out_proj",
    depthwise="conv1d",
    vector="A_log",
)
DELTA = labels(attention="linear_attn.out_proj in_proj_[zab] in_proj_ba", depthwise="conv1d")
VIT = labels(BART, embedding="position_embeddings", input="projection", head="classifier")
CLIP = labels(BART, embedding="token_embedding position_embedding", input="patch_embedding")

SMALL = {
    "vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
DENSE = SMALL | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
LOCAL = DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}
SPARSE = DENSE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2}
TWO = {"num_hidden_layers": 2}
FOUR = {"num_hidden_layers": 4}
PAIR = {"encoder_layers": 1, "decoder_layers": 1}
TOWERS = {"text_config": TWO, "vision_config": TWO}
DBRX = {
    "d_model": 32, "n_heads": 4, "n_layers": 2, "vocab_size": 99,
    "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4},
    "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4},
}  # fmt: skip

TRANSFORMERS = {
    "LlamaForCausalLM": (DENSE, LLAMA),
    "Qwen3ForCausalLM": (DENSE, LLAMA),
    "Gemma2ForCausalLM": (DENSE, LLAMA),
    "Olmo2ForSequenceClassification": (DENSE, labels(LLAMA, head="score")),
    "Phi3ForCausalLM": (DENSE, labels(LLAMA, attention="qkv_proj/32,16,16", mlp="gate_up_proj/2")),
    "Glm4ForCausalLM": (DENSE, labels(LLAMA, mlp="gate_up_proj/2")),
    "GPT2LMHeadModel": (SMALL, GPT2),
    "GPTBigCodeForCausalLM": (SMALL, labels(GPT2, attention="c_attn/32,8,8")),
    "GPTJForCausalLM": (SMALL | {"rotary_dim": 4}, GPTJ),
    "CodeGenForCausalLM": (SMALL | {"rotary_dim": 4}, labels(GPTJ, attention="qkv_proj")),
    "GPTNeoXForCausalLM": (SMALL, NEOX),
    "BloomForCausalLM": (SMALL, NEOX),
    "FalconForCausalLM": (SMALL, labels(NEOX, attention="query_key_value/32,8,8")),
    "MptForCausalLM": (SMALL, labels(GPTJ, attention="Wqkv/3")),
    "OPTForCausalLM": (TWO, BART),
    "MixtralForCausalLM": (LOCAL, MOE),
    # Its linear attention stores each head's query, key and value together.
    "MiniMaxForCausalLM": (LOCAL, labels(MOE, attention="qkv_proj out_proj output_gate")),
    "Qwen2MoeForCausalLM": (SPARSE, MOE),
    "Qwen3MoeForCausalLM": (SPARSE, MOE),
    "GraniteMoeForCausalLM": (LOCAL, MOE),
    "Llama4ForCausalLM": (LOCAL, MOE),
    "GptOssForCausalLM": (LOCAL, labels(MOE, expert="experts.gate_up_proj/4", bias="*_bias")),
    "DbrxForCausalLM": (
        DBRX,
        labels(GPTJ, attention="Wqkv/32,16,16", router="layer", expert="w1/4 v1/4 w2/4"),
    ),
    "JetMoeForCausalLM": (
        TWO,
        labels(
            LLAMA,
            attention="kv_proj/2",
            router="router.layer",
            expert="mlp.input_linear/16 input_linear/8 output_linear/8",
        ),
    ),
    "DeepseekV3ForCausalLM": (
        TWO | ROUTED | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
        labels(MOE, LATENT),
    ),
    "DeepseekV4ForCausalLM": (
        FOUR | ROUTED,
        labels(
            MOE,
            LATENT,
            attention="kv_proj o_a_proj/8 o_b_proj compressor.gate_proj indexer.gate_proj "
            "weights_proj attn_hc.fn",
            mlp="ffn_hc.fn",
            hidden="hc_fn",
            bias="position_bias",
        ),
    ),
    "MiniCPM3ForCausalLM": (TWO, labels(LLAMA, LATENT)),
    "Qwen3_5ForCausalLM": (FOUR, labels(LLAMA, DELTA, attention="in_proj_qkv/2048,2048,4096")),
    "Qwen3NextForCausalLM": (SPARSE | FOUR, labels(MOE, DELTA, attention="in_proj_qkvz")),
    "MambaForCausalLM": (TWO, MAMBA),
    "Mamba2ForCausalLM": (TWO, MAMBA),
    "JambaForCausalLM": (SPARSE | {"attn_layer_offset": 1}, labels(MOE, MAMBA)),
    "RwkvForCausalLM": (
        TWO,
        labels(embedding="embeddings", attention="attention.*", mlp="feed_forward.*", head="head"),
    ),
    "BertForPreTraining": (
        TWO,
        labels(BERT, hidden="pooler.dense transform.dense", head="seq_relationship"),
    ),
    "RobertaForSequenceClassification": (
        TWO,
        labels(BERT, hidden="classifier.dense", head="out_proj"),
    ),
    "DistilBertForSequenceClassification": (
        TWO,
        labels(BERT, attention="*_lin", mlp="lin?", hidden="pre_classifier", head="classifier"),
    ),
    "ModernBertForMaskedLM": (
        TWO,
        labels(BERT, attention="Wqkv/3 attn.Wo", mlp="Wi/2 mlp.Wo", hidden="head.dense"),
    ),
    "T5ForConditionalGeneration": ({"num_layers": 1}, T5),
    "SwitchTransformersForConditionalGeneration": (
        {"num_layers": 4, "num_decoder_layers": 4, "num_experts": 2},
        labels(T5, router="router.classifier", expert="expert_?.w?"),
    ),
    "BartForConditionalGeneration": (PAIR, BART),
    "WhisperForConditionalGeneration": (PAIR, labels(BART, input="conv1", convolution="conv2")),
    "ViTForImageClassification": (TWO, VIT),
    "ViTMAEForPreTraining": (
        TWO | {"decoder_num_hidden_layers": 1},
        labels(VIT, embedding="decoder_pos_embed", hidden="decoder_embed", head="decoder_pred"),
    ),
    "CLIPModel": (TOWERS, labels(CLIP, hidden="visual_projection text_projection")),
    "SiglipModel": (TOWERS, labels(CLIP, attention="in_proj_weight/3", head="text_model.head")),
    "LlavaForConditionalGeneration": (
        TOWERS,
        labels(CLIP, hidden="multi_modal_projector.linear_?"),
    ),
    "ConvNextForImageClassification": (
        {"depths": [1, 1, 1, 1]},
        labels(
            input="patch_embeddings",
            depthwise="dwconv",
            mlp="pwconv?",
            convolution="downsampling_layer",
            head="classifier",
        ),
    ),
}

ATTENTION = labels(attention="to_[qkv] to_out add_?_proj to_add_out")
DIT = labels(
    ATTENTION,
    input="pos_embed.proj patch_embed.proj x_embedder context_embedder *_embedder.linear_1",
    hidden="*_embedder.linear_2 linear",
    mlp="net.proj net",
    embedding="scale_shift_table",
    head="proj_out",
)
UNET = labels(
    ATTENTION,
    input="conv_in time_embedding.linear_1",
    hidden="time_embedding.linear_2 time_emb_proj",
    convolution="conv conv? conv_shortcut *quant_conv",
    head="conv_out",
)
ONE = {"num_layers": 1}
LEVELS = {"block_out_channels": (32, 64), "layers_per_block": 1}

DIFFUSERS = {
    "FluxTransformer2DModel": (
        ONE | {"num_single_layers": 1},
        # A single block's `proj_out` takes the heads and the MLP's activations together.
        labels(DIT, mlp="proj_mlp", hidden="single_transformer_blocks.proj_out"),
    ),
    "Flux2Transformer2DModel": (
        ONE | {"num_single_layers": 1},
        labels(
            DIT,
            attention="to_qkv_mlp_proj/6144,6144,6144,18432,18432",
            mlp="linear_in/2 linear_out",
        ),
    ),
    "SD3Transformer2DModel": ({"num_layers": 2}, DIT),
    "PixArtTransformer2DModel": (ONE, DIT),
    "SanaTransformer2DModel": (
        ONE,
        labels(
            DIT,
            input="caption_projection.linear_1",
            hidden="caption_projection.linear_2",
            mlp="conv_inverted/2 conv_point",
            depthwise="conv_depth",
        ),
    ),
    "WanTransformer3DModel": (ONE, labels(DIT, input="patch_embedding", hidden="time_proj")),
    "CogVideoXTransformer3DModel": (
        ONE,
        labels(DIT, input="text_proj time_embedding.linear_1", hidden="time_embedding.linear_2"),
    ),
    "UNet2DModel": ({"layers_per_block": 1}, UNET),
    "UNet2DConditionModel": (
        LEVELS
        | {
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        },
        labels(UNET, mlp="net.proj/2 net", attention="proj_in proj_out"),
    ),
    "AutoencoderKL": ({}, UNET),
    "VQModel": ({}, labels(UNET, embedding="quantize.embedding")),
}

TIMM_VIT = labels(
    embedding="pos_embed",
    input="patch_embed.proj",
    attention="qkv/3 attn.proj",
    mlp="fc1 fc2",
    head="head head.fc head_dist",
)
MOBILE = labels(
    input="conv_stem",
    depthwise="conv_dw",
    convolution="conv_pw conv_pwl conv_reduce conv_expand conv conv_head",
    head="classifier",
)
TIMM = {
    "vit_tiny_patch16_224": ({"depth": 2}, TIMM_VIT),
    "deit_tiny_distilled_patch16_224": ({"depth": 2}, TIMM_VIT),
    "vit_base_patch16_siglip_224": (
        {"depth": 1},
        labels(TIMM_VIT, attention="attn_pool.q attn_pool.kv/2 attn_pool.proj"),
    ),
    "eva02_tiny_patch14_224": ({"depth": 2}, labels(TIMM_VIT, mlp="fc1/2")),
    "swin_tiny_patch4_window7_224": (
        {"depths": (1, 1, 1, 1)},
        labels(TIMM_VIT, bias="relative_position_bias_table", hidden="reduction"),
    ),
    "mixer_s16_224": ({}, labels(TIMM_VIT, input="stem.proj")),
    "convnext_atto": (
        {},
        labels(TIMM_VIT, input="stem", depthwise="conv_dw", convolution="downsample"),
    ),
    "resnet18": ({}, labels(input="conv1", convolution="layer?.*", head="fc")),
    "efficientnet_b0": ({}, MOBILE),
    "mobilenetv3_small_050": ({}, MOBILE),
    "legacy_seresnet18": (
        {},
        labels(input="layer0.conv1", convolution="layer?.*", head="last_linear"),
    ),
    "dla34": (
        {},
        labels(input="base_layer", convolution="level? level?.*", head="fc"),
    ),
}


def build(name, **changes):
    options = (TRANSFORMERS | DIFFUSERS | TIMM)[name][0] | changes
    if name in TIMM:
        timm = import_timm()
        with torch.device("meta"):
            return timm.create_model(name, **options)
    library = pytest.importorskip("diffusers" if name in DIFFUSERS else "transformers")
    kind = getattr(library, name)
    with torch.device("meta"):
        return kind(**options) if name in DIFFUSERS else kind(kind.config_class(**options))


def label_of(name, expected):
    plain = "." + re.sub(r"\.\d+(?=\.)|\.weight$", "", name)
    fitting = [pattern for pattern in expected if fnmatchcase(plain, f"*.{pattern}")]
    return expected[max(fitting, key=len)] if fitting else ("no label", "")


@pytest.mark.parametrize("name", TRANSFORMERS | DIFFUSERS | TIMM)
def test_every_parameter_has_its_role_and_its_matrices(name):
    expected, wrong = (TRANSFORMERS | DIFFUSERS | TIMM)[name][1], {}
    optimizer = pm.Muon.for_model(build(name))
    # What a model marks for no decay has groups of its own.
    decayed = [group for group in optimizer.param_groups if group["weight_decay"]]
    assert [group["use_muon"] for group in decayed] == [True, False]
    for row in optimizer.plan():
        assert row.algorithm == ("adamw" if row.role in TO_ADAMW else "muon"), row
        if sum(side > 1 for side in row.shape) < 2:
            assert row.algorithm == "adamw", row
            continue
        role, cut = label_of(row.name, expected)
        outputs = ",".join(str(outputs) for outputs, _ in row.matrices)
        found = outputs if "," in cut else str(len(row.matrices) or 1)
        if (row.role, found) != (role, cut or "1"):
            wrong[row.name] = f"{row.role}/{found}, not {role}/{cut or 1}"
    assert wrong == {}


def matrices(name, part, per_head=True, **changes):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "per_head")
        plan = pm.Muon.for_model(build(name, **changes), per_head=per_head).plan()
    return next(row.matrices for row in plan if part in row.name and row.matrices)


@pytest.mark.parametrize(
    ("name", "changes", "part", "expected"),
    [
        ("DeepseekV3ForCausalLM", {}, "q_b_proj", ((192, 1536),) * 128),
        ("DeepseekV3ForCausalLM", {}, "kv_b_proj", ((256, 512),) * 128),
        ("DeepseekV3ForCausalLM", {}, "kv_a_proj", ((576, 7168),)),
        ("DeepseekV3ForCausalLM", {"q_lora_rank": None}, "q_proj", ((192, 7168),) * 128),
        ("DeepseekV4ForCausalLM", {}, "self_attn.q_b_proj", ((512, 1024),) * 64),
        ("DeepseekV4ForCausalLM", {}, "compressor.kv_proj", ((512, 4096),)),
        ("Qwen3_5ForCausalLM", {}, "in_proj_qkv", ((128, 4096),) * 64),
        ("GPTNeoXForCausalLM", {}, "query_key_value", ((8, 32),) * 12),
        ("UNet2DConditionModel", {}, "attn2.to_k", ((4, 1280),) * 8),
        ("FluxTransformer2DModel", {}, "add_q_proj", ((128, 3072),) * 24),
    ],
)
def test_per_head(name, changes, part, expected):
    assert matrices(name, part, **changes) == expected


def test_experts_in_one_matrix_keep_their_orientation():
    assert matrices("DbrxForCausalLM", "w1", per_head=False) == ((48, 32),) * 4
    assert matrices("DbrxForCausalLM", "w2", per_head=False) == ((32, 48),) * 4


def test_per_head_warns_of_attention_that_it_could_not_split():
    with pytest.warns(UserWarning, match=r"per_head has no effect on 3 attention.*linear_attn"):
        pm.Muon.for_model(build("Qwen3NextForCausalLM"), per_head=True)


@pytest.mark.parametrize(
    ("family", "part", "end", "role"),
    [
        ("Inkling2", "norm", "scale", "norm"),
        ("Inkling2", "relative_position_bias", "proj", "embedding"),
        ("Glm5Next", "indexer", "index_kpool_compress_ape", "embedding"),
    ],
)
def test_gains_and_tables_inside_attention_go_to_adamw(family, part, end, role):
    kind = getattr(pytest.importorskip("transformers"), f"{family}TextModel", None)
    if kind is None:
        pytest.skip("needs a later transformers")
    with torch.device("meta"):
        model = kind(kind.config_class())
    rows = [row for row in pm.Muon.for_model(model).plan() if row.name.endswith(f"{part}.{end}")]
    assert {(row.role, row.algorithm) for row in rows} == {(role, "adamw")}


def test_timms_list_is_spared_from_decay_inside_a_model_of_ones_own():
    with torch.device("meta"):
        backbone = import_timm().create_model("vit_tiny_patch16_224", depth=1)
    optimizer = pm.Muon.for_model(torch.nn.ModuleDict({"backbone": backbone}))
    (spared,) = [g["param_names"] for g in optimizer.param_groups if not g["weight_decay"]]
    assert spared == ["backbone.cls_token", "backbone.pos_embed"]
