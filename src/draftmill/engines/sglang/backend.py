"""SGLang as the server of a drafter."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.serving import BLOCK_ALGORITHMS, ServerEngine, ServingBackend, Speculation
from draftmill.engines.sglang.command import launch_command, ngram_flags, shape_flags, speculative_flags
from draftmill.engines.sglang.layers import layers_of_sglang_ids, sglang_layer_ids
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.target import Target


class SGLangBackend(ServingBackend):
    title = "SGLang"
    export_names_target = False

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str = "EAGLE3") -> list[int]:
        return sglang_layer_ids(target.architecture, layers, algorithm, target.family)

    def layers_of(self, target: Target, ids: Sequence[int], algorithm: str = "EAGLE3") -> list[int]:
        return layers_of_sglang_ids(target.architecture, ids, algorithm, target.family)

    def command(self, target: Target, speculation: Speculation, launch: LaunchSettings | None = None) -> str:
        flags = speculative_flags(
            target,
            speculation.path,
            speculation.draft_length,
            drafter_uses_mla=speculation.uses_mla,
            algorithm=speculation.algorithm,
            shape=self._shape_of(speculation),
        )
        return self.command_with(target, flags, launch)

    def plain_command(self, target: Target, launch: LaunchSettings | None = None) -> str:
        return self.command_with(target, [], launch)

    def _shape_of(self, speculation: Speculation) -> list[str]:
        return self.shape_flags(*speculation.shape, sampled=speculation.sampled, algorithm=speculation.algorithm)

    def command_with(self, target: Target, flags: Sequence[str], launch: LaunchSettings | None) -> str:
        if launch is None:
            return launch_command(target, flags)
        fit = None
        with suppress(EngineError):  # A cached run prints the command on any host.
            fit = self.fit_here(EngineSettings(kind="sglang", launch=launch), target)
        return launch_command(target, [*flags, "--tp-size", str(launch.tp), *launch.args, *(fit.flags if fit else ())])

    # These import torch, which checking a recipe should not wait for.

    def fit_here(self, settings: EngineSettings, target: Target) -> MemoryFit | None:
        from draftmill.engines.sglang.host import fit_here

        return fit_here(settings, target)

    def installed_version(self, settings: EngineSettings) -> str:
        from draftmill.engines.sglang.host import installed_version

        return installed_version(settings)

    def spool_place(self, settings: EngineSettings) -> Path:
        from draftmill.engines.sglang.host import spool_place

        return spool_place(settings)

    def ngram_flags(self, settings: Mapping[str, Any], corpus_path: str, corpus_tokens: int) -> list[str]:
        return ngram_flags(settings, corpus_path, corpus_tokens)

    def shape_flags(
        self, steps: int, topk: int, draft_tokens: int, *, sampled: bool, algorithm: str = "EAGLE3"
    ) -> list[str]:
        asks_to_sample = sampled and algorithm not in BLOCK_ALGORITHMS  # DSpark and DFlash2 always do.
        return (
            shape_flags(steps, topk, draft_tokens, algorithm)
            + ["--speculative-use-rejection-sampling"] * asks_to_sample
        )

    def can_serve(self, settings: EngineSettings) -> bool:
        return settings.kind == "sglang" and settings.launch is not None

    def serve(self, target: Target, settings: EngineSettings, speculation: Speculation) -> ServerEngine:
        from draftmill.engines.sglang.engine import ServedDrafter, SGLangEngine

        path, length = Path(speculation.path), speculation.draft_length
        drafter = ServedDrafter(path, length, speculation.uses_mla, speculation.algorithm, self._shape_of(speculation))
        return SGLangEngine(target, settings, drafter=drafter)
