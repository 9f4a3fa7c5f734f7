"""vLLM's command line: its layer numbers, the drafts that it can make, and the flags."""

import json
from collections.abc import Sequence
from typing import Any

from draftmill.engines.serving import BLOCK_ALGORITHMS, MTP_ALGORITHM, Program, Speculation
from draftmill.errors import RecipeError
from draftmill.recipe import LaunchSettings
from draftmill.recipe.flags import as_shell_command, value_of
from draftmill.target import Target
from draftmill.target.profiles import KIMI

PROGRAM = Program("vllm", "vLLM", tested_versions=("0.36.0",), context_flag="--max-model-len", highest_temperature=2)
CAPTURE_METHOD = "extract_hidden_states"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"

_NO_STATES = "gives no hidden states"
_NO_FINAL_STATE = "does not give the last layer's output"
_CLASSES_WITHOUT_CAPTURE = {
    "Gemma3ForCausalLM": _NO_STATES,
    "Gemma3ForConditionalGeneration": _NO_STATES,
    "Glm4MoeForCausalLM": _NO_STATES,
    "Glm4MoeLiteForCausalLM": _NO_STATES,
    "DeepseekV32ForCausalLM": _NO_FINAL_STATE,
    "GlmMoeDsaForCausalLM": _NO_FINAL_STATE,
}
_SHORTEST_LOOKUP = 2
_LONGEST_LOOKUP = 5
"""The n-gram drafter matches the longest of these ends of the text that it can find earlier in the request."""


def vllm_layer_ids(target: Target, layers: Sequence[int], algorithm: str) -> list[int]:
    """vLLM numbers layers as transformers does, but adds one to a block drafter's ids."""
    if layers[0] < 1 and target.shape.mla:  # Its DeepSeek class crashes on the first request.
        raise RecipeError(f"extraction.layers: vLLM serves {target.architecture} from layer 1 up, not {layers[0]}")
    if algorithm not in BLOCK_ALGORITHMS:
        return list(layers)
    if layers[0] < 1:
        raise RecipeError(f"extraction.layers: vLLM serves a block drafter from layer 1 up, not {layers[0]}")
    return [layer - 1 for layer in layers]


def check_class(target: Target) -> None:
    if target.architecture in _CLASSES_WITHOUT_CAPTURE:
        raise RecipeError(
            f"engine.kind: vLLM's own {target.architecture} {_CLASSES_WITHOUT_CAPTURE[target.architecture]}; "
            "extract with sglang or transformers"
        )


def capture_ids(target: Target, layers: Sequence[int]) -> list[int]:
    """The last id gives the last layer's output, which is the final state before the norm."""
    return [*vllm_layer_ids(target, layers, "EAGLE3"), target.shape.num_layers]


def capture_flags(target: Target, layers: Sequence[int], spool: str) -> list[str]:
    stand_in = {"hf_config": {LAYER_IDS: capture_ids(target, layers)}}
    speculation = {"method": CAPTURE_METHOD, "num_speculative_tokens": 1, "draft_model_config": stand_in}
    connector = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": spool},
    }
    return ["--speculative-config", json.dumps(speculation), "--kv-transfer-config", json.dumps(connector)]


def draft_settings(speculation: Speculation) -> dict[str, Any] | None:
    """Gives the keys that shape the draft, or None if vLLM can't draft in that way. It verifies only chains."""
    is_drawn_chain = speculation.sampled and speculation.algorithm not in BLOCK_ALGORITHMS
    if speculation.topk > 1 or speculation.adaptive or is_drawn_chain:
        return None
    sampling = {"draft_sample_method": "probabilistic"} if speculation.sampled else {}
    return {"num_speculative_tokens": speculation.draft_length, **sampling}


def _drafter_settings(target: Target, speculation: Speculation) -> dict[str, Any]:
    if speculation.ngram:
        return {"method": "ngram", "prompt_lookup_min": _SHORTEST_LOOKUP, "prompt_lookup_max": _LONGEST_LOOKUP}
    if speculation.algorithm == MTP_ALGORITHM:  # The head would not inherit the target's --revision.
        return {"method": "mtp", **({"revision": target.hub_revision} if target.hub_revision else {})}
    return {"method": speculation.algorithm.lower(), "model": speculation.path}


def model_flags(target: Target) -> list[str]:
    revision = ["--revision", target.hub_revision] if target.hub_revision else []
    return [target.model, *revision, *(["--trust-remote-code"] if target.trust_remote_code else [])]


def launch_flags(launch: LaunchSettings) -> list[str]:
    return [*(["--tensor-parallel-size", str(launch.tp)] if launch.tp > 1 else []), *launch.args]


def serving_flags(target: Target, speculation: Speculation | None, launch: LaunchSettings | None) -> list[str]:
    """Gives all flags but the model's and the address, both for a server that we launch and for the printed command."""
    args = launch_flags(launch) if launch else []
    flags = []
    if speculation:
        shape = draft_settings(speculation)
        assert shape
        flags += ["--speculative-config", json.dumps(_drafter_settings(target, speculation) | shape)]
    if target.profile.name == KIMI.name and not value_of(args, "--reasoning-parser", "--tool-call-parser"):
        flags += ["--reasoning-parser", "kimi_k2", "--tool-call-parser", "kimi_k2", "--enable-auto-tool-choice"]
    return [*flags, *args]


def launch_command(target: Target, speculation: Speculation | None, launch: LaunchSettings | None) -> str:
    words = ["vllm", "serve", *model_flags(target), *serving_flags(target, speculation, launch)]
    return as_shell_command(words, launch.args if launch else ())
