"""vLLM, as the rest of draftmill sees it."""

from collections.abc import Sequence
from contextlib import suppress

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.server.host import weight_bytes
from draftmill.engines.serving import MTP_ALGORITHM, NGRAM_ALGORITHM, ServerEngine, ServingBackend, Speculation
from draftmill.engines.vllm.command import (
    PROGRAM,
    capture_ids,
    check_class,
    draft_settings,
    launch_command,
    vllm_layer_ids,
)
from draftmill.engines.vllm.memory import fit_to_gpus
from draftmill.errors import EngineError, RecipeError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.runtime.gpus import list_gpus
from draftmill.target import Target


class VllmBackend(ServingBackend):
    program = PROGRAM
    export_names_target = True  # speculators opens the target by that name.

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str) -> list[int]:
        return vllm_layer_ids(target, layers, algorithm)

    def check_capturable(self, target: Target, layers: Sequence[int]) -> None:
        check_class(target)
        capture_ids(target, layers)
        if target.state_module:
            raise RecipeError(
                f"engine.kind: SGLang would feed the drafter other states of {target.family.title} than vLLM captures"
            )

    def command(self, target: Target, speculation: Speculation | None, launch: LaunchSettings | None = None) -> str:
        return launch_command(target, speculation, launch)

    def draft_flags(self, speculation: Speculation) -> list[str] | None:
        settings = draft_settings(speculation)
        return [str(word) for pair in settings.items() for word in pair] if settings else None

    def verifies_trees(self, target: Target) -> bool:
        return False

    def can_draft(self, target: Target, speculation: Speculation) -> bool:
        return draft_settings(speculation) is not None

    def reads_folder(self, speculation: Speculation) -> bool:
        """Its n-gram drafter looks only within each request, and takes no corpus."""
        return speculation.algorithm not in (MTP_ALGORITHM, NGRAM_ALGORITHM)

    def fit_here(
        self, settings: EngineSettings, target: Target, drafter_bytes: int = 0, layers: Sequence[int] = ()
    ) -> MemoryFit | None:
        gpus = list_gpus() if settings.launch else []
        return fit_to_gpus(settings, target, weight_bytes(target) + drafter_bytes, gpus, layers) if gpus else None

    def serving_launch(self, settings: EngineSettings, target: Target, drafter_bytes: int) -> LaunchSettings | None:
        with suppress(EngineError):  # A cached run prints the command on any host.
            fit = self.fit_here(settings, target, drafter_bytes)
            if fit and settings.launch:
                return settings.launch.with_flags(fit.flags)
        return settings.launch

    def engine(
        self,
        target: Target,
        settings: EngineSettings,
        layers: Sequence[int] | None = None,
        speculation: Speculation | None = None,
        trainer_gpus: int = 0,
    ) -> ServerEngine:
        from draftmill.engines.vllm.engine import VllmEngine  # Checking a recipe should not wait for torch.

        return VllmEngine(target, settings, layers, speculation, trainer_gpus)
