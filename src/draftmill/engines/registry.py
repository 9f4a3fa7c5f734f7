"""The engines that run a target, and the back ends that serve a drafter, by their names in a recipe."""

from collections.abc import Sequence

from draftmill.engines.protocol import Engine
from draftmill.engines.serving import ServingBackend
from draftmill.engines.sglang.backend import SGLangBackend
from draftmill.engines.vllm import VllmBackend
from draftmill.recipe import EngineSettings
from draftmill.target import Target

SGLANG = SGLangBackend()
"""It alone serves the n-gram drafter, and trees."""
SERVING_BACKENDS: dict[str, ServingBackend] = {"sglang": SGLANG, "vllm": VllmBackend()}
DEFAULT_BACKEND = "sglang"


def make_engine(target: Target, settings: EngineSettings, layers: Sequence[int] | None) -> Engine:
    """Makes the recipe's engine. A server must know at its start which `layers` will be extracted, if any will."""
    if settings.kind == "sglang":
        from draftmill.engines.sglang.engine import SGLangEngine

        return SGLangEngine(target, settings, layers)

    from draftmill.engines.embedded import TransformersEngine

    return TransformersEngine(target, settings)


def check_capturable(target: Target, settings: EngineSettings, layers: Sequence[int]) -> None:
    """Raises a RecipeError if the recipe's engine can't give these layers of this target."""
    if backend := SERVING_BACKENDS.get(settings.kind):
        backend.layer_ids(target, layers)
