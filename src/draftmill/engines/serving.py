"""What draftmill needs to know of a program that serves drafters."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from draftmill.engines.protocol import Completion, Engine, GenerationRequest, Refusal, Sampling
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.target import Target

BLOCK_ALGORITHMS = ("DFLASH", "DSPARK")
"""These draft a chain in one pass."""


@dataclass(frozen=True)
class Speculation:
    """A drafter, as a server is told of it."""

    algorithm: str
    """In SGLang's spelling, such as EAGLE3."""
    path: str
    draft_length: int
    uses_mla: bool = False
    topk: int = 1
    draft_tokens: int | None = None
    """Those of a tree, with the target's newest token. A chain has one more than its length."""
    sampled: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.draft_length, self.topk, self.draft_tokens or self.draft_length + 1


@runtime_checkable
class ServerEngine(Engine, Protocol):
    """An engine whose target runs in other processes."""

    settings: EngineSettings

    def connect(self) -> None:
        """Launches and checks the servers now, and not at the first request."""

    def generate(
        self,
        groups: Iterable[Sequence[GenerationRequest]],
        sampling: Sampling,
        *,
        layers: Sequence[int] = (),
        logprobs: bool = True,
    ) -> Iterator[Completion | Refusal]:
        """Generates as any engine does. Without `logprobs`, the server runs at the speed that its users get."""


class ServingBackend(Protocol):
    title: str
    export_names_target: bool
    """Whether an export for it holds the target's name or folder."""

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str = "EAGLE3") -> list[int]:
        """Converts our layer numbers to its own. Raises a RecipeError for layers that it can't serve."""

    def layers_of(self, target: Target, ids: Sequence[int], algorithm: str = "EAGLE3") -> list[int]:
        """Converts its layer numbers to ours."""

    def command(self, target: Target, speculation: Speculation, launch: LaunchSettings | None = None) -> str:
        """Builds the shell command that serves the drafter, keeping what it can of `launch`."""

    def plain_command(self, target: Target, launch: LaunchSettings | None = None) -> str:
        """Builds the shell command that serves the target alone."""

    def shape_flags(
        self, steps: int, topk: int, draft_tokens: int, *, sampled: bool, algorithm: str = "EAGLE3"
    ) -> list[str] | None:
        """Gives the words that choose a shape of draft, or None if it can't draft in that way."""

    def can_serve(self, settings: EngineSettings) -> bool:
        """Tells whether a run with these settings can launch it, and so put a drafter through the serving gate."""
        return False

    def serve(self, target: Target, settings: EngineSettings, speculation: Speculation) -> ServerEngine:
        """Makes an engine that runs the target with the drafter. It is called only if `can_serve`."""
        raise EngineError(f"draftmill can't launch {self.title}")
