"""The KV cache of a transformers model: a plain one that is cut in place where that is sound, or the model's own."""

from typing import Any

from transformers import DynamicCache

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def has_plain_attention(model: Any) -> bool:
    """Tells whether each layer keeps only a key and a value for every token, under a causal mask or a window.

    A linear layer keeps a running state, an indexed one more keys, and a chunked one has another mask.
    """
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ()) <= _PLAIN_LAYERS


def new_cache(model: Any) -> Any:
    return DynamicCache() if has_plain_attention(model) else DynamicCache(config=model.config)
