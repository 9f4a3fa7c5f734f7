"""The drafter's shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from draftmill.target import Shape

# The kinds of rope, and their keys, that SGLang and transformers compute alike.
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
}


@dataclass(frozen=True)
class Eagle3Config:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    draft_vocab_size: int
    context_length: int
    norm_eps: float
    rope: dict[str, Any]
    layers: Sequence[int]
    """The target's layers, in our numbering."""
    fc_norm: bool
    norm_output: bool

    @classmethod
    def for_target(
        cls, shape: Shape, layers: Sequence[int], draft_vocab_size: int, *, fc_norm: bool, norm_output: bool
    ) -> Self:
        return cls(
            hidden_size=shape.hidden_size,
            intermediate_size=shape.intermediate_size,
            num_heads=shape.num_heads,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            vocab_size=shape.vocab_size,
            draft_vocab_size=draft_vocab_size,
            context_length=shape.context_length,
            norm_eps=shape.norm_eps,
            rope=_servable_rope(shape.rope),
            layers=list(layers),
            fc_norm=fc_norm,
            norm_output=norm_output,
        )


def _servable_rope(rope: Mapping[str, Any]) -> dict[str, Any]:
    """The drafter has its own attention, so its rope must match between training and serving, not the target's."""
    kind = rope["rope_type"] if rope["rope_type"] in _ROPE_KEYS else "default"
    kept = {key: rope[key] for key in _ROPE_KEYS[kind] if rope.get(key)}
    return {"rope_type": kind, "rope_theta": rope["rope_theta"], **kept}
