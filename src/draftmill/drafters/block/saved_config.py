"""The `config.json` of a block drafter: the flat one of z-lab, DeepSpec, SpecForge and draftmill, or speculators'."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from draftmill.drafters.block.config import DFLASH, DSPARK, BlockConfig
from draftmill.drafters.block.layout import ARCHITECTURES, DFLASH2_KEYS, SIZE_KEYS, VLLM_LAYER_IDS
from draftmill.drafters.saved_fields import DecoderFields, Size, check_only, checked, read_rope, section
from draftmill.errors import DrafterFormatError
from draftmill.target import Shape

_KINDS = {name: kind for kind, name in ARCHITECTURES.items()} | {"DSparkDraftModel": DSPARK}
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
    **dict.fromkeys(("attention_bias", "attention_sink_bias", "use_gemma_norm", "use_hc", "use_swa"), False),
    **dict.fromkeys(("has_own_lm_head", "mtp_t1_residual"), False),
}
_Few = Annotated[int, Field(ge=1, le=64)]


class _Fields(DecoderFields):
    num_hidden_layers: _Few
    block_size: _Few
    mask_token_id: NonNegativeInt
    head_dim: Size
    sample_from_anchor: bool | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False


def kind_of(saved: Mapping[str, Any]) -> str | None:
    if (kind := saved.get("speculators_model_type")) is not None:
        return str(kind) if kind in list(ARCHITECTURES) else None
    names = saved.get("architectures")
    return _KINDS.get(str(names[0])) if isinstance(names, list) and names else None


def decode_config(saved: Mapping[str, Any], kind: str, shape: Shape) -> BlockConfig:
    if (found := kind_of(saved)) != kind:
        name = found or saved.get("speculators_model_type") or saved.get("architectures")
        raise DrafterFormatError(f"it is a drafter of the kind {name!s:.80}, and this entry of drafters is {kind}")
    is_speculators = "speculators_model_type" in saved
    sections = (section(saved, key) for key in ("transformer_layer_config", "dflash_config", "dspark_config"))
    flat = {key: value for each in (saved, *sections) for key, value in each.items() if value is not None}
    if is_speculators:  # Its layer is Qwen3's, whatever type the config names.
        flat["model_type"] = "qwen3"
    fields = checked("", _Fields, flat)
    check_only(flat, _ONLY | {"target_hidden_size": fields.hidden_size, "projector_type": kind})
    kv_heads = _check_sizes(fields, shape)

    anchor_drafts = kind == DSPARK if fields.sample_from_anchor is None else fields.sample_from_anchor
    counts_drafts = anchor_drafts or (kind == DSPARK and not is_speculators)
    config = BlockConfig(
        kind=kind,
        layers=_layers(flat, shape),
        drafts=checked("block_size", _Few, fields.block_size - (not counts_drafts)),
        anchor_drafts=anchor_drafts,
        # No rope that is read depends on it, and an engine refuses a drafter that covers less than the target.
        context_length=max(fields.max_position_embeddings, shape.context_length),
        num_kv_heads=kv_heads,
        head_dim=fields.head_dim,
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
    if (heads := fields.num_attention_heads) % (kv_heads := fields.num_key_value_heads or heads):
        raise DrafterFormatError(f"{heads} attention heads can't share {kv_heads} key and value heads")
    return kv_heads


def _layers(flat: Mapping[str, Any], shape: Shape) -> list[int]:
    """A flat config names the layers whose outputs are read. speculators and vLLM number them as we do."""
    key = "aux_hidden_state_layer_ids" if "aux_hidden_state_layer_ids" in flat else VLLM_LAYER_IDS
    outputs, ours = (checked(each, list[int], flat.get(each, [])) for each in ("target_layer_ids", key))
    layers: list[int] = ours or [each + 1 for each in outputs]
    if outputs and layers not in (outputs, [each + 1 for each in outputs]):
        raise DrafterFormatError(f"its target_layer_ids and its {key} name different layers; take the wrong one out")
    if not layers or sorted(set(layers)) != layers:
        raise DrafterFormatError(f"its target_layer_ids are {outputs or layers!s:.80}, and not layers in rising order")
    if layers[0] < 1 or layers[-1] >= shape.num_layers:
        raise DrafterFormatError(f"it reads layers {layers!s:.80}, and the target has 1 to {shape.num_layers - 1}")
    return layers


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
