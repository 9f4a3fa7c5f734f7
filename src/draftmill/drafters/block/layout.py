"""The one folder that both SGLang and vLLM load: a flat Qwen3 config, and the model's own tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from draftmill.drafters.block.config import DFLASH, DFLASH2, DSPARK, BlockConfig
from draftmill.nn.rope import rope_fields
from draftmill.target import Target

ARCHITECTURES = {DFLASH: "DFlashDraftModel", DFLASH2: "DFlash2DraftModel", DSPARK: "Qwen3DSparkModel"}
SIZE_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "norm_eps": "rms_norm_eps",
}
"""Our name of each, and transformers'."""
DFLASH2_KEYS = {
    "conv_taps": "conv_kernel_size",
    "conv_group": "conv_group_size",
    "rank": "selector_rank",
    "candidates": "selector_top_k",
}
VLLM_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
HEAD = "lm_head.weight"


def ignored_options(config: BlockConfig, backend: str) -> list[str]:
    if backend == "vllm":
        return ["scaled embedding"] if config.scaled_embedding else []
    lacking = {
        "draft_vocab_size": config.draft_vocab_size,
        "sample_from_anchor": config.anchor_drafts and config.kind != DSPARK,
    }
    return [option for option, is_used in lacking.items() if is_used]


def encode_config(config: BlockConfig, mask_token: int, target: Target, layer_ids: Sequence[int]) -> dict[str, Any]:
    """`layer_ids` are in the engine's numbering."""
    fields = {"architectures": [ARCHITECTURES[config.kind]], **_decoder_fields(config, target.dtype)}
    nested: dict[str, Any] = {"target_layer_ids": list(layer_ids), "mask_token_id": mask_token}
    if config.kind == DFLASH2:
        nested |= {theirs: getattr(config, ours) for ours, theirs in DFLASH2_KEYS.items()}
    if config.kind == DSPARK:  # The engines read these at the top level, and SpecForge in `dflash_config`.
        heads = {"markov_rank": config.rank, "markov_head_type": "vanilla"}
        heads["enable_confidence_head"] = bool(config.confidence_inputs)
        heads["confidence_head_with_markov"] = config.confidence_inputs > config.hidden_size
        fields |= heads
        nested |= heads | {"attention_mode": "mha" if config.num_kv_heads == config.num_heads else "gqa"}
    if [each + 1 for each in layer_ids] != list(config.layers):  # vLLM adds one, unless it is given these.
        fields[VLLM_LAYER_IDS] = list(config.layers)
    return fields | {
        **({"draft_vocab_size": config.draft_vocab_size} if config.draft_vocab_size else {}),
        # DSpark counts drafts, and DFlash rows.
        "block_size": config.drafts if config.kind == DSPARK else config.block_rows(config.drafts),
        "sample_from_anchor": config.anchor_drafts,
        "num_target_layers": target.shape.num_layers,
        "dflash_config": nested,
    }


def _decoder_fields(config: BlockConfig, dtype: str) -> dict[str, Any]:
    windows = [config.visibility(layer)[0] for layer in range(config.depth)]
    return {
        "model_type": "qwen3",
        **{theirs: getattr(config, ours) for ours, theirs in SIZE_KEYS.items()},
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context_length,
        "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
        "use_sliding_window": any(windows),
        "sliding_window": config.window,
        **({} if config.causal is None else {"is_causal": config.causal}),
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        **rope_fields(config.rope),
        "dtype": dtype,
        "torch_dtype": dtype,
    }


def encode_weights(weights: Mapping[str, Tensor], dtype: str, head: Tensor | None) -> bytes:
    """`head` is the target's, and is given if the drafter has a smaller vocabulary."""
    tensors = {name: weight for name, weight in weights.items() if "." in name}  # The others are our buffers.
    tensors["fc.weight"] = weights["fc.weight"] * weights["aux_scale"]
    if head is not None:
        tensors[HEAD] = head[weights["vocabulary"]]
    tensors = {name: weight.to(getattr(torch, dtype)) for name, weight in tensors.items()}
    if head is not None:
        tensors["d2t"] = weights["vocabulary"] - torch.arange(len(weights["vocabulary"]))
    return safetensors.torch.save(tensors, metadata={"format": "pt"})
