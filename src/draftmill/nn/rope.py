"""Rotary positions, as far as SGLang, vLLM and transformers compute them alike."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

Rope = tuple[Tensor, Tensor]
"""Cosines and sines, each [rows, rotated dimensions]."""

ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
}
"""The kinds of rope, and their keys, that all three compute alike."""
_SLOW_SHARE = 5 / 8


def servable_rope(rope: Mapping[str, Any], kinds: Collection[str] = tuple(ROPE_KEYS)) -> dict[str, Any]:
    """The drafter has its own attention, so its rope must match between training and serving, not the target's."""
    kind = rope["rope_type"] if rope["rope_type"] in kinds else "default"
    kept = {key: rope[key] for key in ROPE_KEYS[kind] if rope.get(key)}
    if not {"mscale", "mscale_all_dim"} <= kept.keys():  # With only one, the engines and transformers differ.
        kept = {key: value for key, value in kept.items() if not key.startswith("mscale")}
    return {"rope_type": kind, "rope_theta": rope["rope_theta"], **kept}


def rotary_embedding(rope: Mapping[str, Any], width: int, context_length: int) -> LlamaRotaryEmbedding:
    fields = {"head_dim": width, "max_position_embeddings": context_length, "rope_parameters": dict(rope)}
    return LlamaRotaryEmbedding(LlamaConfig.from_dict(fields))


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Llama's half-split rope on [rows, heads, head_dim]."""
    first, second = x.chunk(2, dim=-1)
    return x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def slow_dimensions(width: int, device: torch.device) -> Tensor:
    """Marks those of a head's dimensions that rope turns least, so that a match in them holds at any distance."""
    return torch.arange(width, device=device) % (width // 2) >= round((1 - _SLOW_SHARE) * width / 2)


def rope_fields(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Spells it for transformers 5 and 4. A reader that misses its own keys takes a default without a word."""
    scaling = {"type": rope["rope_type"], **{key: value for key, value in rope.items() if key != "rope_theta"}}
    is_scaled = rope["rope_type"] != "default"
    return {
        "rope_parameters": dict(rope),
        "rope_theta": rope["rope_theta"],
        "rope_scaling": scaling if is_scaled else None,
    }
