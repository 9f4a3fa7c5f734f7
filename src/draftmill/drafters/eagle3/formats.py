"""EAGLE-3's files: reading the drafters that others saved, and writing the layouts that SGLang and vLLM load.

A saved drafter is recognised by its `architectures` (`LlamaForCausalLMEagle3`, `Eagle3DeepseekV2ForCausalLM`, or vLLM's
names for those), by `LlamaForCausalLM` with a `draft_vocab_size` from EAGLE's own code, or by `speculators_model_type`.
Its layer ids are sorted, as the engines capture them. One with the whole vocabulary and no head takes the target's, and
a `tie_word_embeddings` that is left over from the target's config is ignored.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from draftmill.drafters.eagle3.config import MLA_ROPES, Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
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
    section,
)
from draftmill.engines.registry import SGLANG
from draftmill.errors import DrafterFormatError
from draftmill.nn.rope import ROPE_KEYS
from draftmill.recipe import ExtractionSettings, TrainingSettings
from draftmill.target import Target, defaults
from draftmill.target.description import MLA_KEYS

LLAMA_CLASS = "LlamaForCausalLMEagle3"
MLA_CLASS = "Eagle3DeepseekV2ForCausalLM"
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

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"

_RENAMED = {
    r"^model\.": "",
    r"^layers\.0\.": "midlayer.",
    r"^aux_norm_low\.": "fc_norm.0.",
    r"^aux_norm_mid\.": "fc_norm.1.",
    r"^aux_norm_high\.": "fc_norm.2.",
}
# speculators' copies of the target's weights, which only its loss reads.
_TEACHERS = ("verifier_norm.weight", "verifier_lm_head.weight")

_LAYER_KEYS = {
    "hidden_size": "hidden_size",
    "intermediate_size": "intermediate_size",
    "num_heads": "num_attention_heads",
    "num_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope": "rope_parameters",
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


def is_read_by(saved: Mapping[str, Any], backend: str) -> bool:
    """Each engine finds the layers in a place of its own, and takes its default if they are not there."""
    has_sglangs_ids = bool(section(saved, "eagle_config").get(LAYER_IDS))
    has_vllms_ids = bool(saved.get(LAYER_IDS))
    if backend == "vllm":
        return has_vllms_ids or not has_sglangs_ids
    return not is_speculators(saved) and (has_sglangs_ids or not has_vllms_ids)


def layer_ids(saved: Mapping[str, Any]) -> tuple[list[int] | None, bool]:
    """Gives the ids, if it has any, and whether they are SGLang's. Those outside `eagle_config` are vLLM's, and so
    ours."""
    for_sglang = section(saved, "eagle_config").get(LAYER_IDS)
    ids = checked(LAYER_IDS, list[int] | None, for_sglang or saved.get(LAYER_IDS) or None)
    if ids and not len(ids) == len(set(ids)) == 3:
        raise DrafterFormatError(f"{LAYER_IDS} is {ids[:8]}, and not three layers")
    return ids, bool(for_sglang)


def decode_config(saved: Mapping[str, Any], layers: Sequence[int]) -> Eagle3Config:
    flat = {**saved, **section(saved, "transformer_layer_config"), **section(saved, "eagle_config")}
    flat = {key: value for key, value in flat.items() if value is not None}
    uses_mla = _uses_mla(saved)
    fields = checked("", _Fields, flat)
    check_only(flat, _ONLY | {"target_hidden_size": fields.hidden_size})
    fc_norm = fields.fc_norm or fields.use_aux_norm
    heads = fields.num_attention_heads
    if fc_norm and fields.norm_before_fc:
        raise DrafterFormatError("it has both fc_norm and norm_before_fc")
    kv_heads = fields.num_key_value_heads or heads
    if heads % kv_heads:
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


def decode_weights(config: Eagle3Config, saved: Mapping[str, Tensor], embedding: Tensor | None = None) -> Eagle3Model:
    """`embedding` is the target's, for a drafter that brings one."""
    tensors = {_our_name(name): tensor for name, tensor in saved.items() if name not in _TEACHERS}
    if len(tensors) < len(saved.keys() - _TEACHERS):
        raise DrafterFormatError("it has a tensor under two names")
    if embedding is not None and EMBEDDING in tensors:
        _check_embedding(tensors.pop(EMBEDDING), embedding)
    tensors |= _vocabulary_maps(config, tensors.get("d2t"), tensors.get("t2d"))
    with torch.device("meta"):  # So that a wrong size in the config costs no memory.
        expected = Eagle3Model(config).state_dict()
    check_tensors(tensors, expected)
    model = Eagle3Model(config)
    model.load_state_dict(tensors)
    return model


def _our_name(name: str) -> str:
    for pattern, ours in _RENAMED.items():
        name = re.sub(pattern, ours, name)
    return name


def _check_embedding(own: Tensor, targets: Tensor) -> None:
    if is_same_table(own, targets):
        return
    raise DrafterFormatError(
        f"{EMBEDDING} is not the target's: the drafter is for another model, or it trained an embedding of its own, "
        "which SGLang would replace"
    )


def _vocabulary_maps(config: Eagle3Config, d2t: Tensor | None, t2d: Tensor | None) -> dict[str, Tensor]:
    ids = read_vocabulary(config.draft_vocab_size, config.vocab_size, d2t, t2d)
    drafted = torch.zeros(config.vocab_size, dtype=torch.bool).index_fill_(0, ids, True)
    return {"d2t": ids - torch.arange(len(ids)), "t2d": drafted}


def read_config(saved: Mapping[str, Any], target: Target) -> tuple[Eagle3Config, str | None]:
    shape = target.shape
    check_target_depth({**saved, **section(saved, "eagle_config")}, shape, states=3)
    config = decode_config(saved, _layers(saved, target))
    for size in ("hidden_size", "vocab_size"):
        own = getattr(config, size)
        if own != getattr(shape, size):
            raise DrafterFormatError(f"its {size} is {own}, and the target's {getattr(shape, size)}")
    # The flag is often left over from the target's config. A smaller head can't be the embedding.
    if saved.get("tie_word_embeddings") and config.draft_vocab_size == shape.vocab_size and not target.tied_head:
        raise DrafterFormatError("it has tie_word_embeddings, and the target has not; take it out if it is a leftover")
    # No rope that is read depends on it, and an engine refuses a drafter that covers less than the target.
    config = replace(config, context_length=max(config.context_length, shape.context_length))
    return config, _doubt(saved, config)


def overruled_keys(config: Eagle3Config, training: TrainingSettings, source: str) -> list[str]:
    given_and_taken: dict[str, tuple[Any, Any]] = {
        "draft_vocab_size": (training.draft_vocab_size, config.draft_vocab_size),
        "attention": (training.attention, "mla" if config.mla else "llama"),
    }
    for norm in sorted({"fc_norm", "norm_output"} & training.model_fields_set):
        given_and_taken[norm] = getattr(training, norm), getattr(config, norm)
    notes = [
        f"training.{key} is {taken}, as in {source}, and not {given}"
        for key, (given, taken) in given_and_taken.items()
        if given not in (None, taken)
    ]
    if training.attention_width:
        notes.append(f"training.attention_width is not used: {source} has {config.num_heads} heads")
    return notes


def _layers(saved: Mapping[str, Any], target: Target) -> list[int]:
    ids, are_sglangs = layer_ids(saved)
    if ids is None:  # The engines' default is ours.
        return list(defaults.layers(ExtractionSettings(), target.shape))
    layers = sorted(
        SGLANG.layers_of(target, ids, "EAGLE3") if are_sglangs else ids
    )  # Engines capture in the layers' order.
    for_vllm, _ = layer_ids({LAYER_IDS: saved.get(LAYER_IDS)})
    if for_vllm and sorted(for_vllm) != layers:
        raise DrafterFormatError(
            f"SGLang would read layers {layers} by its eagle_config, and vLLM {for_vllm!s:.80} by its {LAYER_IDS}; "
            "take the wrong one out of config.json"
        )
    if layers[0] < 0 or layers[-1] >= target.shape.num_layers:
        raise DrafterFormatError(f"it reads layers {layers}, and the target has 0 to {target.shape.num_layers - 1}")
    return layers


def _doubt(saved: Mapping[str, Any], config: Eagle3Config) -> str | None:
    is_known = config.mla or is_speculators(saved) or {"draftmill", "_torchspec_version"} & saved.keys()
    if is_known or "norm_output" not in saved:
        return None
    return (
        "The saved drafter's norm_output is read as SGLang and vLLM read it: the normed state feeds the next step. "
        "SpecForge 0.2.0 means the norm before the head, so if it trained this drafter, take the key out of config.json"
    )


def options_ignored_by_sglang(config: Eagle3Config) -> list[str]:
    return config.turned_on("norm_before_residual", "window", *(["norm_before_fc"] if config.mla else []))


def sglang_config(config: Eagle3Config, sglang_layer_ids: Sequence[int], dtype: str) -> dict[str, Any]:
    return {
        "architectures": [MLA_CLASS if config.mla else LLAMA_CLASS],
        **layer_config(config, dtype),
        **drafter_options(config),
        "eagle_config": {"use_aux_hidden_state": True, LAYER_IDS: list(sglang_layer_ids)},
        "draftmill": {"layers": list(config.layers)},
    }


def drafter_options(config: Eagle3Config) -> dict[str, Any]:
    keys = "draft_vocab_size", "fc_norm", "norm_output", *config.turned_on("norm_before_fc", "norm_before_residual")
    return {key: getattr(config, key) for key in keys}


def layer_config(config: Eagle3Config, dtype: str) -> dict[str, Any]:
    """Gives the part that transformers knows."""
    scaling = {key: value for key, value in config.rope.items() if key != "rope_theta"}
    if config.mla:
        # Both engines read this type as DeepSeek-V3's config. vLLM would take `deepseek_v3` itself for an MTP layer.
        kind = {"model_type": "kimi_k2", **config.mla, "v_head_dim": config.head_dim, "first_k_dense_replace": 1}
    else:
        kind = {"model_type": "llama", "head_dim": config.head_dim}
    return {
        **kind,
        "num_hidden_layers": 1,
        "hidden_act": "silu",
        "attention_bias": False,
        "tie_word_embeddings": False,
        **{theirs: getattr(config, ours) for ours, theirs in _LAYER_KEYS.items()},
        "dtype": dtype,
        # transformers 4's spellings. A reader that misses its own falls back to a default without a word.
        "torch_dtype": dtype,
        "rope_theta": config.rope["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else {**scaling, "type": scaling["rope_type"]},
    }


def sglang_weights(weights: Mapping[str, torch.Tensor], dtype: str) -> bytes:
    cast = {name: w.to(getattr(torch, dtype)) if w.is_floating_point() else w for name, w in weights.items()}
    return safetensors.torch.save(cast, metadata={"format": "pt"})


def options_ignored_by_vllm(config: Eagle3Config) -> list[str]:
    return config.turned_on("norm_before_fc", "window") if config.mla else []


def vllm_config(config: Eagle3Config, target: Target, layer_ids: Sequence[int], draft_length: int) -> dict[str, Any]:
    layer = layer_config(config, target.dtype)
    # vLLM takes a missing norm_before_residual for true.
    own = {"norm_before_residual": False, **drafter_options(config), LAYER_IDS: list(layer_ids)}
    if config.mla:
        return {"architectures": [MLA_CLASS], **layer, **own}
    if config.window:
        layer |= {"layer_types": ["sliding_attention"], "sliding_window": config.window}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": draft_length}],
            "verifier": {"name_or_path": target.model, "architectures": [target.architecture]},
        },
        "transformer_layer_config": layer,
        "dtype": target.dtype,
        **own,
    }


def vllm_weights(weights: Mapping[str, Tensor], dtype: str) -> bytes:
    # With the whole vocabulary, neither loader has a place for the maps.
    unwanted = ("d2t", "t2d") if len(weights["d2t"]) == len(weights["t2d"]) else ()
    renamed = {name.replace("midlayer.", "layers.0."): w for name, w in weights.items() if name not in unwanted}
    return sglang_weights(renamed, dtype)
