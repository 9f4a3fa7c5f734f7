"""The drafter as SGLang's `LlamaForCausalLMEagle3` loads it: `config.json` and `model.safetensors`."""

from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model

_CONFIG_KEYS = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "draft_vocab_size": "draft_vocab_size",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope": "rope_parameters",
    "fc_norm": "fc_norm",
    "norm_output": "norm_output",
}


def encode_config(config: Eagle3Config, sglang_layer_ids: Sequence[int], dtype: str) -> dict[str, Any]:
    scaling = {key: value for key, value in config.rope.items() if key != "rope_theta"}
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        **{theirs: getattr(config, ours) for ours, theirs in _CONFIG_KEYS.items()},
        "dtype": dtype,
        # transformers 4's spellings. A reader that misses its own falls back to a default without a word.
        "torch_dtype": dtype,
        "rope_theta": config.rope["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": list(sglang_layer_ids)},
        "draftmill": {"layers": list(config.layers)},
    }


def encode_weights(weights: Mapping[str, torch.Tensor], dtype: str) -> bytes:
    cast = {name: w.to(getattr(torch, dtype)) if w.is_floating_point() else w for name, w in weights.items()}
    return safetensors.torch.save(cast, metadata={"format": "pt"})


def decode_model(config: Mapping[str, Any], weights: bytes) -> Eagle3Model:
    """Unlike SGLang's loader, this refuses a missing or an unknown tensor."""
    fields = {ours: config[theirs] for ours, theirs in _CONFIG_KEYS.items()}
    model = Eagle3Model(Eagle3Config(layers=config["draftmill"]["layers"], **fields))
    model.load_state_dict(safetensors.torch.load(weights), strict=True)
    return model
