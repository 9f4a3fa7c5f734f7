"""Loading the target with transformers, and adapting its cache and attention to padded batches and to trees.

Given a mask, transformers' SDPA copies the whole KV cache once for each query head that shares it, at every token.
With one query a row, those heads can stand in the query dimension instead, and nothing is copied.
"""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DynamicCache,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from draftmill.errors import EngineError, RecipeError, first_line
from draftmill.target import Target
from draftmill.target.weight_files import download_weights

_NAME = "draftmill_sdpa"

_QUANTIZATION_NEEDS = {
    "fp8": ("accelerate",),
    "mxfp4": ("accelerate",),
    "compressed-tensors": ("accelerate", "compressed_tensors"),
}

_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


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


def check_loadable(target: Target) -> None:
    if not all(find_spec(module) for module in _QUANTIZATION_NEEDS.get(target.quantization or "", ())):
        raise RecipeError(
            f"target.model: {target.model} is quantized with {target.quantization}, and transformers needs more "
            "packages to load that; install draftmill with its `quantized` extra, as in pip install '.[quantized]'"
        )


def load_model(target: Target, dtype: torch.dtype, **options: Any) -> Any:
    # Kimi-K2.5's language model, like several others, comes inside a model that also sees.
    sees = target.architecture.endswith("ForConditionalGeneration")
    download_weights(target)  # transformers would report a fault that may pass like any other.
    try:
        loaded: Any = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(
            target.model, dtype=dtype, use_safetensors=True, output_loading_info=True, **target.load_options, **options
        )
    except Exception as error:  # transformers and safetensors raise many kinds, and each means the same here.
        raise EngineError(f"can't load {target.model}: {first_line(error)}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        # transformers would fill these with random numbers, and only warn.
        raise EngineError(f"{target.model} lacks {len(missing)} weights, such as {missing[0]}")
    if target.state_module:
        _report_module_outputs(model, target.state_module)
    return model


def _report_module_outputs(model: Any, name: str) -> None:
    """Makes `hidden_states[i]` the output of that module in layer i - 1. The first and the final state stay."""
    outputs: list[torch.Tensor] = []

    def swap(module: Any, inputs: Any, result: Any) -> None:
        if result.hidden_states:
            result.hidden_states = (result.hidden_states[0], *outputs[:-1], result.hidden_states[-1])
        outputs.clear()

    for layer in model.get_decoder().layers:
        layer.get_submodule(name).register_forward_hook(lambda module, inputs, output: outputs.append(output))
    model.register_forward_pre_hook(lambda module, inputs: outputs.clear())
    model.register_forward_hook(swap)


def has_plain_attention(model: Any) -> bool:
    """Tells whether each layer keeps only a key and a value for every token, under a causal mask or a window.

    A linear layer keeps a running state, an indexed one more keys, and a chunked one has another mask.
    """
    return set(getattr(model.config.get_text_config(), "layer_types", None) or ()) <= _PLAIN_LAYERS


def new_cache(model: Any) -> Any:
    return DynamicCache() if has_plain_attention(model) else DynamicCache(config=model.config)


def tree_inputs(model: Any, parents: Sequence[int], cached: int) -> dict[str, Any]:
    """Each token sits one place after its parent, and sees the `cached` tokens, its ancestors and itself."""
    lineage = torch.eye(len(parents), dtype=torch.bool)
    for index, parent in enumerate(parents):
        if parent >= 0:
            lineage[index] |= lineage[parent]
    positions = cached + lineage.sum(-1) - 1
    sees = torch.cat([lineage.new_ones(len(parents), cached), lineage], dim=-1)  # [tree, cached + tree]

    def additive(visible: torch.Tensor) -> torch.Tensor:
        hidden = torch.finfo(model.dtype).min
        return torch.zeros(visible.shape, dtype=model.dtype).masked_fill(~visible, hidden)[None, None].to(model.device)

    mask: Any = additive(sees)
    config = model.config.get_text_config()
    if window := getattr(config, "sliding_window", None):  # transformers applies none to a mask that it is given.
        near = additive(sees & (positions[:, None] - torch.cat([torch.arange(cached), positions]) < window))
        mask = {"full_attention": mask, "sliding_attention": near} if getattr(config, "layer_types", None) else near
    return {"attention_mask": mask, "position_ids": positions[None].to(model.device)}
