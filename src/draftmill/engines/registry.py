"""The engines that run a target, and the back ends that serve a drafter, by their names in a recipe."""

from collections.abc import Sequence
from dataclasses import replace

from draftmill.engines.protocol import Engine
from draftmill.engines.serving import ServingBackend
from draftmill.engines.sglang.backend import SGLangBackend
from draftmill.engines.vllm.backend import VllmBackend
from draftmill.recipe import EngineSettings
from draftmill.target import Target

SGLANG = SGLangBackend()
"""It alone serves trees, and reads the n-gram drafter's corpus."""
SERVING_BACKENDS: dict[str, ServingBackend] = {"sglang": SGLANG, "vllm": VllmBackend()}
DEFAULT_BACKEND = "sglang"


def make_engine(
    target: Target, settings: EngineSettings, layers: Sequence[int] | None, trainer_gpus: int = 0
) -> Engine:
    """Makes the recipe's engine.

    A server must know at its start which `layers` will be extracted, and on how many GPUs a trainer will run beside it.
    """
    if backend := SERVING_BACKENDS.get(settings.kind):
        return backend.engine(target, backend.for_generation(settings), layers, trainer_gpus=trainer_gpus)

    from draftmill.engines.embedded import TransformersEngine

    return TransformersEngine(target, settings)


def check_runnable(target: Target, settings: EngineSettings) -> None:
    """Raises a RecipeError if the recipe's engine lacks a package that the target needs."""
    if settings.kind == "transformers":
        from draftmill.engines.transformers_model import check_loadable

        check_loadable(target)


def check_capturable(target: Target, settings: EngineSettings, layers: Sequence[int]) -> None:
    """Raises a RecipeError if the recipe's engine can't give these layers of this target."""
    if settings.kind in SERVING_BACKENDS:
        SERVING_BACKENDS[settings.kind].check_capturable(target, layers)


def as_served_by(target: Target, backend: str | None) -> Target:
    """Gives the target with the kind of state that this back end feeds a drafter."""
    is_sglang = SERVING_BACKENDS[backend or DEFAULT_BACKEND] is SGLANG
    return replace(target, state_module=target.family.sglang_state_module if is_sglang else None)
