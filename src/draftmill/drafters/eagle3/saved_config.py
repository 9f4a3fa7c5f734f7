"""The `config.json` of a drafter as EAGLE's own code, draftmill or another trainer saved it."""

from collections.abc import Mapping, Sequence
from typing import Any

from draftmill.drafters.eagle3.config import MLA_ROPES, Eagle3Config
from draftmill.drafters.saved_fields import DecoderFields, Size, check_only, checked, read_rope, section
from draftmill.errors import DrafterFormatError
from draftmill.nn.rope import ROPE_KEYS
from draftmill.target.description import MLA_KEYS

LLAMA_CLASS, MLA_CLASS = "LlamaForCausalLMEagle3", "Eagle3DeepseekV2ForCausalLM"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"

_USES_MLA = {LLAMA_CLASS: False, "Eagle3LlamaForCausalLM": False, MLA_CLASS: True, "Eagle3DeepseekV3ForCausalLM": True}
# Keys that change the maths somewhere, and the only value of each that is reproduced here.
_ONLY = {
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "bias": False,
    "logit_scale": 1,
    "partial_rotary_factor": 1,
    "rope_interleave": True,
    "quantization_config": None,
    "num_aux_hidden_states": 3,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "eh_proj_before_attn": False,
}


class _Fields(DecoderFields):
    fc_norm: bool = False
    use_aux_norm: bool = False
    norm_output: bool = False
    norm_before_fc: bool = False
    norm_before_residual: bool = False


def is_speculators(saved: Mapping[str, Any]) -> bool:
    return "speculators_model_type" in saved


def has_plain_name(saved: Mapping[str, Any]) -> bool:
    """EAGLE's own drafters call themselves Llamas. Only the third version has a draft vocabulary."""
    return saved.get("architectures") == ["LlamaForCausalLM"] and "draft_vocab_size" in saved


def layer_ids(saved: Mapping[str, Any]) -> tuple[list[int] | None, bool]:
    """The ids, if it has any, and whether they are SGLang's. Those outside `eagle_config` are vLLM's, and so ours."""
    for_sglang = section(saved, "eagle_config").get(LAYER_IDS)
    ids = checked(LAYER_IDS, list[int] | None, for_sglang or saved.get(LAYER_IDS) or None)
    if ids and not len(ids) == len(set(ids)) == 3:
        raise DrafterFormatError(f"{LAYER_IDS} is {ids[:8]}, and not three layers")
    return ids, bool(for_sglang)


def decode_config(saved: Mapping[str, Any], layers: Sequence[int]) -> Eagle3Config:
    flat = {**saved, **section(saved, "transformer_layer_config"), **section(saved, "eagle_config")}
    flat = {key: value for key, value in flat.items() if value is not None}
    uses_mla, fields = _uses_mla(saved), checked("", _Fields, flat)
    check_only(flat, _ONLY | {"target_hidden_size": fields.hidden_size})
    fc_norm, heads = fields.fc_norm or fields.use_aux_norm, fields.num_attention_heads
    if fc_norm and fields.norm_before_fc:
        raise DrafterFormatError("it has both fc_norm and norm_before_fc")
    if heads % (kv_heads := fields.num_key_value_heads or heads):
        raise DrafterFormatError(f"{heads} attention heads can't share {kv_heads} key and value heads")
    mla = {key: checked(key, Size, flat.get(key)) for key in (*MLA_KEYS, "v_head_dim") if uses_mla}
    slides = "sliding_attention" in fields.layer_types if fields.layer_types else fields.use_sliding_window
    return Eagle3Config(
        hidden_size=fields.hidden_size,
        intermediate_size=fields.intermediate_size,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=mla.pop("v_head_dim", None) or fields.head_dim or fields.hidden_size // heads,
        vocab_size=fields.vocab_size,
        draft_vocab_size=fields.draft_vocab_size or fields.vocab_size,
        context_length=fields.max_position_embeddings,
        norm_eps=fields.rms_norm_eps,
        rope=read_rope(fields, MLA_ROPES if uses_mla else ROPE_KEYS),
        layers=list(layers),
        fc_norm=fc_norm,
        norm_output=fields.norm_output,
        mla=mla or None,
        norm_before_fc=fields.norm_before_fc,
        norm_before_residual=fields.norm_before_residual,
        window=fields.sliding_window if slides else None,
    )


def _uses_mla(saved: Mapping[str, Any]) -> bool:
    if is_speculators(saved):
        # A Qwen3 layer, which is what no type means there, also normalises its queries and keys.
        kinds = {"model_type": "qwen3", **section(saved, "transformer_layer_config")}
        check_only({**saved, **kinds}, {"speculators_model_type": "eagle3", "model_type": "llama"})
        return False
    if has_plain_name(saved):
        return False
    name = next(iter(checked("architectures", list[str], saved.get("architectures"))), None)
    if name not in _USES_MLA:
        raise DrafterFormatError(f"its architecture is {name!s:.80}, and those known are {', '.join(_USES_MLA)}")
    return _USES_MLA[name]
