"""SGLang as the server of a drafter."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.serving import BLOCK_ALGORITHMS, DraftShape, ServerEngine, ServingBackend, Speculation
from draftmill.engines.sglang.command import (
    SAMPLING_FLAG,
    draft_flags,
    launch_command,
    layers_of_sglang_ids,
    ngram_flags,
    sglang_layer_ids,
    shape_flags,
    verifies_trees,
)
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import value_of
from draftmill.runtime.gpus import list_gpus
from draftmill.target import Target


class SGLangBackend(ServingBackend):
    title = "SGLang"
    export_names_target = False

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str) -> list[int]:
        return sglang_layer_ids(target.architecture, layers, algorithm, target.family)

    def layers_of(self, target: Target, ids: Sequence[int], algorithm: str) -> list[int]:
        return layers_of_sglang_ids(target.architecture, ids, algorithm, target.family)

    def command(self, target: Target, speculation: Speculation, launch: LaunchSettings | None = None) -> str:
        return launch_command(target, speculation, launch)

    def plain_command(self, target: Target, launch: LaunchSettings | None = None) -> str:
        return launch_command(target, None, launch)

    def serving_launch(self, settings: EngineSettings, target: Target, drafter_bytes: int) -> LaunchSettings | None:
        if settings.launch is None:
            return None
        fit = None
        with suppress(EngineError):  # A cached run prints the command on any host.
            fit = self.fit_here(settings, target, drafter_bytes)
        args = (*settings.launch.args, *(fit.flags if fit else ()))
        if not value_of(args, "--max-running-requests"):
            args += ("--max-running-requests", str(fit.concurrency if fit else settings.concurrency))
        is_on_hopper = fit and all(gpu.compute_capability == "9.0" for gpu in list_gpus())
        if is_on_hopper and target.shape.mla and verifies_trees(target) and not value_of(args, "--attention-backend"):
            args += ("--attention-backend", "fa3")  # SGLang's own choice there, named so that a tree may keep it.
        return settings.launch.model_copy(update={"args": args})

    def verifies_trees(self, target: Target) -> bool:
        return verifies_trees(target)

    # These import torch, which checking a recipe should not wait for.

    def fit_here(self, settings: EngineSettings, target: Target, drafter_bytes: int = 0) -> MemoryFit | None:
        from draftmill.engines.sglang.host import fit_here

        return fit_here(settings, target, drafter_bytes)

    def installed_version(self, settings: EngineSettings) -> str:
        from draftmill.engines.sglang.host import installed_version

        return installed_version(settings)

    def spool_place(self, settings: EngineSettings) -> Path:
        from draftmill.engines.sglang.host import spool_place

        return spool_place(settings)

    def ngram_flags(self, settings: Mapping[str, Any], corpus_path: str, corpus_tokens: int) -> list[str]:
        """Gives flags that are safe with SGLang's own choice of back end, for a target without MLA."""
        return ngram_flags({**settings, "max_breadth": max(2, settings["max_breadth"])}, corpus_path, corpus_tokens)

    def draft_flags(self, speculation: Speculation) -> list[str]:
        return draft_flags(speculation)

    def shape_flags(self, shape: DraftShape, algorithm: str, *, sampled: bool) -> list[str]:
        return shape_flags(shape, algorithm, sampled=sampled)

    def samples_drafts(self, speculation: Speculation, launch: LaunchSettings) -> bool:
        return speculation.sampled or speculation.algorithm in BLOCK_ALGORITHMS or SAMPLING_FLAG in launch.args

    def can_serve(self, settings: EngineSettings) -> bool:
        return settings.kind == "sglang" and settings.launch is not None

    def serve(self, target: Target, settings: EngineSettings, speculation: Speculation | None) -> ServerEngine:
        from draftmill.engines.sglang.engine import SGLangEngine

        return SGLangEngine(target, settings, speculation=speculation)
