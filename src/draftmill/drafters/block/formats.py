"""A block drafter's files: writing the folder that SGLang and vLLM load, and reading those that others saved."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import safetensors.torch
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from draftmill.drafters.block.config import DFLASH, DFLASH2, DSPARK, BlockConfig
from draftmill.drafters.block.layouts import ARCHITECTURES, flattened, kind_of, read_block, tensor_name
from draftmill.drafters.block.model import BlockModel
from draftmill.drafters.saved import (
    DecoderFields,
    Size,
    check_only,
    check_target_depth,
    check_tensors,
    checked,
    is_same_table,
    read_rope,
    read_vocabulary,
)
from draftmill.errors import DrafterFormatError
from draftmill.nn.rope import rope_fields
from draftmill.target import Shape, Target
from draftmill.target.weights import read_embedding, read_head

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

# Keys that change the maths in an engine, and the only value of each that is reproduced here.
_ONLY = {
    "model_type": "qwen3",
    "hidden_act": "silu",
    "markov_head_type": "vanilla",
    "quantization_config": None,
    "final_logit_softcapping": None,
    "nope_layer_period": None,
    **dict.fromkeys(("output_multiplier", "logit_scale", "partial_rotary_factor", "attention_value_scale"), 1),
    **dict.fromkeys(("rope_is_neox_style", "is_neox_style"), True),
    **dict.fromkeys(("attention_sink_bias", "use_gemma_norm", "use_hc", "use_swa"), False),
    **dict.fromkeys(("has_own_lm_head", "mtp_t1_residual"), False),
}
_Few = Annotated[int, Field(ge=1, le=64)]

_EMBEDDING = "embed_tokens.weight"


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
        "attention_bias": config.attention_bias,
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


class _Fields(DecoderFields):
    num_hidden_layers: _Few
    block_size: _Few
    mask_token_id: NonNegativeInt
    attention_bias: bool = False
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False


def decode_config(saved: Mapping[str, Any], kind: str, shape: Shape) -> BlockConfig:
    found = kind_of(saved)
    if found != kind:
        name = found or saved.get("speculators_model_type") or saved.get("architectures")
        raise DrafterFormatError(f"it is a drafter of the kind {name!s:.80}, and this entry of drafters is {kind}")
    is_speculators = "speculators_model_type" in saved
    flat = flattened(saved)
    fields = checked("", _Fields, flat)
    check_only(flat, _ONLY | {"target_hidden_size": fields.hidden_size})
    if flat.get("projector_type") not in list(ARCHITECTURES):
        check_only(flat, {"projector_type": kind})
    kv_heads = _check_sizes(fields, shape)

    anchor_drafts, drafts = read_block(saved, fields.block_size)
    config = BlockConfig(
        kind=kind,
        layers=_layers(flat, fields.num_hidden_layers, shape),
        drafts=checked("block_size", _Few, drafts),
        anchor_drafts=anchor_drafts,
        # No rope that is read depends on it, and an engine refuses a drafter that covers less than the target.
        context_length=max(fields.max_position_embeddings, shape.context_length),
        num_kv_heads=kv_heads,
        head_dim=fields.head_dim or fields.hidden_size // fields.num_attention_heads,
        attention_bias=fields.attention_bias,
        rope=read_rope(fields),
        mask_token_id=fields.mask_token_id,
        draft_vocab_size=None if fields.draft_vocab_size == fields.vocab_size else fields.draft_vocab_size,
        **{ours: getattr(fields, theirs) for ours, theirs in SIZE_KEYS.items()},
    )
    return _with_heads(_with_attention(config, fields, is_speculators), fields, flat)


def _check_sizes(fields: _Fields, shape: Shape) -> int:
    """Gives the number of key and value heads."""
    for size in ("hidden_size", "vocab_size"):
        if getattr(fields, size) != getattr(shape, size):
            raise DrafterFormatError(f"its {size} is {getattr(fields, size)}, and the target's {getattr(shape, size)}")
    if fields.mask_token_id >= shape.vocab_size:
        raise DrafterFormatError(f"its mask_token_id is {fields.mask_token_id}, past the target's vocabulary")
    heads = fields.num_attention_heads
    kv_heads = fields.num_key_value_heads or heads
    if heads % kv_heads:
        raise DrafterFormatError(f"{heads} attention heads can't share {kv_heads} key and value heads")
    return kv_heads


def _layers(flat: Mapping[str, Any], depth: int, shape: Shape) -> list[int]:
    """A flat config names the layers whose outputs are read. speculators and vLLM number them as we do."""
    key = "aux_hidden_state_layer_ids" if "aux_hidden_state_layer_ids" in flat else VLLM_LAYER_IDS
    outputs, ours = (checked(each, list[int], flat.get(each, [])) for each in ("target_layer_ids", key))
    check_target_depth(flat, shape, states=len(ours or outputs))
    if not (ours or outputs) and "num_target_layers" in flat:
        outputs = _evenly_spaced(depth, shape.num_layers)
    layers: list[int] = ours or [each + 1 for each in outputs]
    if outputs and layers not in (outputs, [each + 1 for each in outputs]):
        raise DrafterFormatError(f"its target_layer_ids and its {key} name different layers; take the wrong one out")
    if not layers or sorted(set(layers)) != layers:
        raise DrafterFormatError(f"its target_layer_ids are {outputs or layers!s:.80}, and not layers in rising order")
    if layers[0] < 1 or layers[-1] >= shape.num_layers:
        raise DrafterFormatError(f"it reads layers {layers!s:.80}, and the target has 1 to {shape.num_layers - 1}")
    return layers


def _evenly_spaced(count: int, target_depth: int) -> list[int]:
    """Gives the ids that DFlash's authors, SpecForge and SGLang take for a config that names none."""
    if count == 1:
        return [target_depth // 2]
    return [round(1 + step * (target_depth - 4) / (count - 1)) for step in range(count)]


def _with_attention(config: BlockConfig, fields: _Fields, is_speculators: bool) -> BlockConfig:
    kinds = fields.layer_types or ["full_attention"] * config.depth
    if len(kinds) != config.depth or set(kinds) - {"full_attention", "sliding_attention"}:
        raise DrafterFormatError(f"its layer_types are not {config.depth} of full_attention and sliding_attention")
    sliding = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    if sliding and not fields.sliding_window:
        raise DrafterFormatError("it has sliding layers, and no sliding_window")
    causal = fields.causal if fields.is_causal is None else fields.is_causal
    if is_speculators and sliding and fields.sliding_window_non_causal:
        causal = False
    return replace(
        config, window=fields.sliding_window if sliding else None, sliding_layers=sliding or None, causal=causal
    )


def _with_heads(config: BlockConfig, fields: _Fields, flat: Mapping[str, Any]) -> BlockConfig:
    if config.kind == DFLASH:
        return config
    if config.kind == DSPARK:
        rank = checked("markov_rank", Size, flat.get("markov_rank"))
        inputs = config.hidden_size + rank * fields.confidence_head_with_markov
        return replace(config, rank=rank, confidence_inputs=inputs * fields.enable_confidence_head)
    config = replace(config, **{ours: checked(key, Size, flat.get(key)) for ours, key in DFLASH2_KEYS.items()})
    if config.hidden_size % config.conv_group or config.candidates > config.vocab_size or config.draft_vocab_size:
        raise DrafterFormatError("its conv_group_size, selector_top_k or draft_vocab_size does not fit the target")
    return config


def decode_weights(config: BlockConfig, saved: Mapping[str, Tensor], target: Target) -> BlockModel:
    # speculators may keep copies of the target's weights, which only its loss reads.
    kept = {name: tensor for name, tensor in saved.items() if not name.startswith("verifier_")}
    tensors = {tensor_name(name): tensor for name, tensor in kept.items()}
    if len(tensors) < len(kept):
        raise DrafterFormatError("it has a tensor under two names")
    if not config.confidence_inputs:  # A head that the config turns off changes no draft.
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("confidence_head.")}
    size = config.draft_vocab_size or config.vocab_size
    vocabulary = read_vocabulary(size, config.vocab_size, tensors.pop("d2t", None), tensors.pop("t2d", None))
    for name, read in ((_EMBEDDING, read_embedding), (HEAD, lambda target: read_head(target)[vocabulary])):
        if name in tensors and not is_same_table(tensors.pop(name), read(target)):
            raise DrafterFormatError(
                f"{name} is not the target's: the drafter is for another model, or it trained that table too, "
                "which draftmill can't reproduce"
            )
    with torch.device("meta"):  # So that a wrong size in the config costs no memory.
        check_tensors(tensors, dict(BlockModel(config).named_parameters()))
    model = BlockModel(config)
    model.load_state_dict(tensors | {"vocabulary": vocabulary}, strict=False)
    return model
