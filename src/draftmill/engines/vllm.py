"""vLLM as the server of a drafter. draftmill exports for it and prints its command, but does not launch it."""

import json
import shlex
from collections.abc import Sequence

from draftmill.engines.serving import ServingBackend, Speculation
from draftmill.recipe import LaunchSettings
from draftmill.target import Target


class VllmBackend(ServingBackend):
    title = "vLLM"
    export_names_target = True  # speculators opens the target by that name.

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str = "EAGLE3") -> list[int]:
        return list(layers)

    def layers_of(self, target: Target, ids: Sequence[int], algorithm: str = "EAGLE3") -> list[int]:
        return list(ids)

    def command(self, target: Target, speculation: Speculation, launch: LaunchSettings | None = None) -> str:
        config = {
            "method": speculation.algorithm.lower(),
            "model": speculation.path,
            "num_speculative_tokens": speculation.draft_length,
        }
        words = ["vllm", "serve", target.model, "--speculative-config", json.dumps(config)]
        words += ["--revision", target.hub_revision] if target.hub_revision else []
        words += ["--trust-remote-code"] if target.trust_remote_code else []
        words += ["--tensor-parallel-size", str(launch.tp)] if launch and launch.tp > 1 else []
        return shlex.join(words)

    def shape_flags(self, steps: int, topk: int, draft_tokens: int, *, sampled: bool) -> list[str] | None:
        return ["num_speculative_tokens", str(steps)] if topk == 1 and not sampled else None
