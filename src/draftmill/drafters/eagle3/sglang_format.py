"""The drafter as SGLang loads it: `config.json` and `model.safetensors`."""

from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.saved_config import LAYER_IDS, LLAMA_CLASS, MLA_CLASS

_LAYER_KEYS = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope": "rope_parameters",
}


def ignored_options(config: Eagle3Config) -> list[str]:
    return config.turned_on("norm_before_residual", "window", *(["norm_before_fc"] if config.mla else []))


def encode_config(config: Eagle3Config, sglang_layer_ids: Sequence[int], dtype: str) -> dict[str, Any]:
    return {
        "architectures": [MLA_CLASS if config.mla else LLAMA_CLASS],
        **layer_config(config, dtype),
        **drafter_options(config),
        "eagle_config": {"use_aux_hidden_state": True, LAYER_IDS: list(sglang_layer_ids)},
        "draftmill": {"layers": list(config.layers)},
    }


def drafter_options(config: Eagle3Config) -> dict[str, Any]:
    keys = "draft_vocab_size", "fc_norm", "norm_output", *config.turned_on("norm_before_fc", "norm_before_residual")
    return {key: getattr(config, key) for key in keys}


def layer_config(config: Eagle3Config, dtype: str) -> dict[str, Any]:
    """The part that transformers knows."""
    scaling = {key: value for key, value in config.rope.items() if key != "rope_theta"}
    if config.mla:
        # Both engines read this type as DeepSeek-V3's config. vLLM would take `deepseek_v3` itself for an MTP layer.
        kind = {"model_type": "kimi_k2", **config.mla, "v_head_dim": config.head_dim, "first_k_dense_replace": 1}
    else:
        kind = {"model_type": "llama", "head_dim": config.head_dim}
    return {
        **kind,
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        **{theirs: getattr(config, ours) for ours, theirs in _LAYER_KEYS.items()},
        "dtype": dtype,
        # transformers 4's spellings. A reader that misses its own falls back to a default without a word.
        "torch_dtype": dtype,
        "rope_theta": config.rope["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else {**scaling, "type": scaling["rope_type"]},
    }


def encode_weights(weights: Mapping[str, torch.Tensor], dtype: str) -> bytes:
    cast = {name: w.to(getattr(torch, dtype)) if w.is_floating_point() else w for name, w in weights.items()}
    return safetensors.torch.save(cast, metadata={"format": "pt"})
