"""Reading a decoder's sizes from its transformers config."""

from math import prod
from typing import Any

from draftmill.errors import RecipeError, first_line
from draftmill.target.description import MLA_KEYS, Shape
from draftmill.target.families import UNKNOWN, Family


def read_shape(config: Any, family: Family, model: str) -> Shape:
    """`config` is the language model's."""
    if config.is_heterogeneous:
        if family is UNKNOWN:
            sizes = ", ".join(sorted(config.per_layer_attributes))
            raise RecipeError(f"target.model: {model} sets {sizes} layer by layer, and its class is not a known one")
        config = config.per_layer_config[0]  # Gemma 4's few global layers have wider heads than a drafter needs.
    try:
        heads = config.num_attention_heads
        mla: dict[str, Any] = {key: getattr(config, key, None) for key in MLA_KEYS}
        return Shape(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=prod(getattr(config, key) for key in family.mlp_width_keys),
            num_heads=heads,
            num_kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            # Under MLA, `head_dim` is only the rotated part of a head.
            head_dim=getattr(config, "v_head_dim", None)
            or getattr(config, "head_dim", None)
            or config.hidden_size // heads,
            vocab_size=config.vocab_size,
            context_length=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            rope=_rope(dict(config.rope_parameters), model),
            mla=mla if all(mla.values()) else None,
            logit_cap=getattr(config, "final_logit_softcapping", None),
            logit_scale=(getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1),
        )
    except (AttributeError, TypeError) as error:
        raise RecipeError(f"target.model: {model} is no Llama-like decoder: {first_line(error)}") from None


def _rope(given: dict[str, Any], model: str) -> dict[str, Any]:
    # Per-layer rope comes as one mapping for each kind of layer. The drafter's one layer attends to everything.
    rope: dict[str, Any] = given.get("full_attention", given)
    if not {"rope_type", "rope_theta"} <= rope.keys():
        names = ", ".join(sorted(given))
        raise RecipeError(f"target.model: {model} has no single rope for a drafter to take; its rope has {names:.200}")
    return rope
