"""SGLang, as the rest of draftmill sees it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.server.host import weight_bytes
from draftmill.engines.serving import BLOCK_ALGORITHMS, ServerEngine, ServingBackend, Speculation
from draftmill.engines.sglang.command import (
    PROGRAM,
    SAMPLING_FLAG,
    capture_ids,
    draft_flags,
    launch_command,
    layers_of_sglang_ids,
    ngram_flags,
    sglang_layer_ids,
    throughput_flags,
    verifies_trees,
)
from draftmill.engines.sglang.memory import fit_to_gpus
from draftmill.errors import EngineError, RecipeError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import value_of
from draftmill.runtime.gpus import list_gpus
from draftmill.target import Target


class SGLangBackend(ServingBackend):
    program = PROGRAM
    export_names_target = False

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str) -> list[int]:
        return sglang_layer_ids(target.architecture, layers, algorithm, target.family)

    def layers_of(self, target: Target, ids: Sequence[int], algorithm: str) -> list[int]:
        """Converts its layer numbers to ours."""
        return layers_of_sglang_ids(target.architecture, ids, algorithm, target.family)

    def check_capturable(self, target: Target, layers: Sequence[int]) -> None:
        capture_ids(target, layers)
        if target.state_module != target.family.sglang_state_module:
            raise RecipeError(
                f"engine.kind: SGLang captures other states of {target.family.title} than export.engine would feed the "
                "drafter; extract with transformers, or export for SGLang"
            )

    def command(self, target: Target, speculation: Speculation | None, launch: LaunchSettings | None = None) -> str:
        return launch_command(target, speculation, launch)

    def draft_flags(self, speculation: Speculation) -> list[str]:
        return draft_flags(speculation)

    def ngram_flags(self, settings: Mapping[str, Any], corpus_path: str, corpus_tokens: int) -> list[str]:
        """Gives flags that are safe with SGLang's own choice of back end, for a target without MLA."""
        return ngram_flags({**settings, "max_breadth": max(2, settings["max_breadth"])}, corpus_path, corpus_tokens)

    def verifies_trees(self, target: Target) -> bool:
        return verifies_trees(target)

    def can_draft(self, target: Target, speculation: Speculation) -> bool:
        return verifies_trees(target) or not speculation.is_tree

    def samples_drafts(self, speculation: Speculation, launch: LaunchSettings) -> bool:
        return speculation.sampled or speculation.algorithm in BLOCK_ALGORITHMS or SAMPLING_FLAG in launch.args

    def fit_here(
        self, settings: EngineSettings, target: Target, drafter_bytes: int = 0, layers: Sequence[int] = ()
    ) -> MemoryFit | None:
        gpus = list_gpus() if settings.launch else []
        return fit_to_gpus(settings, target, weight_bytes(target) + drafter_bytes, gpus) if gpus else None

    def serving_launch(self, settings: EngineSettings, target: Target, drafter_bytes: int) -> LaunchSettings | None:
        if settings.launch is None:
            return None
        fit = None
        with suppress(EngineError):  # A cached run prints the command on any host.
            fit = self.fit_here(settings, target, drafter_bytes)
        launch = settings.launch.with_flags(fit.flags if fit else ())
        if not value_of(launch.args, "--max-running-requests"):
            launch = launch.with_flags(
                ["--max-running-requests", str(fit.concurrency if fit else settings.concurrency)]
            )
        is_on_hopper = fit and all(gpu.compute_capability == "9.0" for gpu in list_gpus())
        has_back_end = value_of(launch.args, "--attention-backend")
        if is_on_hopper and target.shape.mla and verifies_trees(target) and not has_back_end:
            # SGLang's own choice there, named so that a tree may keep it.
            return launch.with_flags(["--attention-backend", "fa3"])
        return launch

    def for_generation(self, settings: EngineSettings) -> EngineSettings:
        launch = settings.launch
        if launch is None:
            return settings
        return settings.model_copy(update={"launch": launch.with_flags(throughput_flags(launch.args))})

    def engine(
        self,
        target: Target,
        settings: EngineSettings,
        layers: Sequence[int] | None = None,
        speculation: Speculation | None = None,
        trainer_gpus: int = 0,
    ) -> ServerEngine:
        from draftmill.engines.sglang.engine import SGLangEngine  # Checking a recipe should not wait for torch.

        return SGLangEngine(target, settings, layers, speculation, trainer_gpus)
