"""The drafter as vLLM loads it. That is speculators' layout, but for MLA, which speculators does not have."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from draftmill.drafters.eagle3 import sglang_format
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.saved_config import LAYER_IDS, MLA_CLASS
from draftmill.target import Target


def ignored_options(config: Eagle3Config) -> list[str]:
    return config.turned_on("norm_before_fc", "window") if config.mla else []


def encode_config(config: Eagle3Config, target: Target, draft_length: int) -> dict[str, Any]:
    layer = sglang_format.layer_config(config, target.dtype)
    # vLLM takes a missing norm_before_residual for true.
    own = {"norm_before_residual": False, **sglang_format.drafter_options(config), LAYER_IDS: list(config.layers)}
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


def encode_weights(weights: Mapping[str, Tensor], dtype: str) -> bytes:
    # With the whole vocabulary, neither loader has a place for the maps.
    unwanted = ("d2t", "t2d") if len(weights["d2t"]) == len(weights["t2d"]) else ()
    renamed = {name.replace("midlayer.", "layers.0."): w for name, w in weights.items() if name not in unwanted}
    return sglang_format.encode_weights(renamed, dtype)
