"""vLLM as the server of a drafter. draftmill exports for it and prints its command, but does not launch it."""

import json
import shlex
from collections.abc import Sequence

from draftmill.engines.serving import BLOCK_ALGORITHMS, DraftShape, ServingBackend, Speculation
from draftmill.errors import RecipeError
from draftmill.recipe import LaunchSettings
from draftmill.target import Target


class VllmBackend(ServingBackend):
    title = "vLLM"
    export_names_target = True  # speculators opens the target by that name.

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str) -> list[int]:
        if algorithm not in BLOCK_ALGORITHMS:
            return list(layers)
        if layers[0] < 1:
            raise RecipeError(f"extraction.layers: vLLM serves a block drafter from layer 1 up, not {layers[0]}")
        return [layer - 1 for layer in layers]

    def layers_of(self, target: Target, ids: Sequence[int], algorithm: str) -> list[int]:
        return [each + (algorithm in BLOCK_ALGORITHMS) for each in ids]

    def command(self, target: Target, speculation: Speculation, launch: LaunchSettings | None = None) -> str:
        config = {
            "method": speculation.algorithm.lower(),
            "model": speculation.path,
            "num_speculative_tokens": speculation.draft_length,
        }
        config |= {"draft_sample_method": "probabilistic"} if speculation.sampled else {}
        return self._command_with(target, ["--speculative-config", json.dumps(config)], launch)

    def plain_command(self, target: Target, launch: LaunchSettings | None = None) -> str:
        return self._command_with(target, [], launch)

    def _command_with(self, target: Target, flags: Sequence[str], launch: LaunchSettings | None) -> str:
        words = ["vllm", "serve", target.model, *flags]
        if target.profile.name == "kimi-k2.5":
            words += ["--reasoning-parser", "kimi_k2", "--tool-call-parser", "kimi_k2", "--enable-auto-tool-choice"]
        words += ["--revision", target.hub_revision] if target.hub_revision else []
        words += ["--trust-remote-code"] if target.trust_remote_code else []
        words += ["--tensor-parallel-size", str(launch.tp)] if launch and launch.tp > 1 else []
        return shlex.join(words)

    def shape_flags(self, shape: DraftShape, algorithm: str, *, sampled: bool) -> list[str] | None:
        if sampled and algorithm in BLOCK_ALGORITHMS:
            return ["num_speculative_tokens", str(shape.steps), "draft_sample_method", "probabilistic"]
        return ["num_speculative_tokens", str(shape.steps)] if shape.topk == 1 and not sampled else None
