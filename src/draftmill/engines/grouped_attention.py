"""A faster decoding step for padded batches, as a transformers attention implementation.

Given a mask, transformers' SDPA copies the whole KV cache once for each query head that shares it, at every token.
With one query a row, those heads can stand in the query dimension instead, and nothing is copied.
"""

from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_NAME = "draftmill_sdpa"


def use_grouped_attention(model: Any) -> None:
    # A model that chose another implementation needs something that SDPA lacks.
    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register(_NAME, _attention)
        AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """`query` is [batch, heads, queries, head_dim], and the result [batch, queries, heads, head_dim]."""
    batch, heads, queries, head_dim = query.shape
    one_mask_for_all_heads = attention_mask is not None and attention_mask.shape[1] == 1
    if queries > 1 or not one_mask_for_all_heads or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(batch, key.shape[1], -1, head_dim)
    output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(batch, 1, heads, -1), None
