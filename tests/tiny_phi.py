"""The Hugging Face model that the tests of trainers share."""

import torch
import transformers


def tiny_phi():
    """Its projections are fused, so the saved state has cuts. ZeRO 3 partitions it as it builds."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    tokens = {"vocab_size": 50, "pad_token_id": None, "eos_token_id": None}
    config = transformers.Phi3Config(num_hidden_layers=1, **sizes, **tokens)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
