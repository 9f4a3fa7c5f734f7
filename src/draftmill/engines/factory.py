"""The engine that a recipe asks for."""

from collections.abc import Sequence

from draftmill.engines.embedded import TransformersEngine
from draftmill.engines.protocol import Engine
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.recipe import EngineSettings
from draftmill.target import Target


def make_engine(target: Target, settings: EngineSettings, layers: Sequence[int] | None) -> Engine:
    """`layers` are those that will be extracted, if any will. A server must know them when it starts."""
    return SGLangEngine(target, settings, layers) if settings.kind == "sglang" else TransformersEngine(target, settings)
