"""Fitting a saved EAGLE-3 drafter's config to the target, and telling the user how it was taken."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.saved_config import LAYER_IDS, decode_config, is_speculators, layer_ids
from draftmill.engines.registry import SGLANG
from draftmill.errors import DrafterFormatError
from draftmill.recipe import ExtractionSettings, TrainingSettings
from draftmill.target import Target, defaults


def read_config(saved: Mapping[str, Any], target: Target) -> tuple[Eagle3Config, str | None]:
    config, shape = decode_config(saved, _layers(saved, target)), target.shape
    for size in ("hidden_size", "vocab_size"):
        if (own := getattr(config, size)) != getattr(shape, size):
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
    layers = sorted(SGLANG.layers_of(target, ids) if are_sglangs else ids)  # Engines capture in the layers' order.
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
