"""What draftmill needs to know of a program that serves drafters."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from draftmill.engines.protocol import Completion, Engine, GenerationRequest, Refusal, Sampling
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.target import Target

BLOCK_ALGORITHMS = ("DFLASH", "DSPARK")
"""These draft a chain in one pass."""
NGRAM_ALGORITHM = "NGRAM"
CORPUS_FILE = "corpus.jsonl"
"""This file lies in the n-gram drafter's folder."""


@dataclass(frozen=True)
class DraftShape:
    """The size of a chain or a tree of drafted tokens, in the terms of SGLang's flags."""

    steps: int
    topk: int
    draft_tokens: int
    """One more than are drafted: the token that the target has just produced counts too."""


@dataclass(frozen=True)
class Speculation:
    """A drafter, as a server is told of it."""

    algorithm: str
    """It is written in SGLang's spelling, such as EAGLE3."""
    path: str
    draft_length: int
    uses_mla: bool = False
    topk: int = 1
    draft_tokens: int | None = None
    """This is a tree's size, with the target's newest token. A chain has one more than its length."""
    sampled: bool = False
    adaptive: bool = False
    """The server varies the draft's length with the load, and with what it accepts."""
    ngram: Mapping[str, Any] | None = field(default=None, hash=False)
    """The n-gram drafter's settings, and the limit of its `corpus_tokens`."""

    @property
    def is_tree(self) -> bool:
        """An n-gram draft joins several matches, so it can be one at any breadth."""
        return self.topk > 1 or self.ngram is not None

    @property
    def shape(self) -> DraftShape:
        return DraftShape(self.draft_length, self.topk, self.draft_tokens or self.draft_length + 1)

    def with_shape(self, shape: DraftShape) -> "Speculation":
        return replace(self, draft_length=shape.steps, topk=shape.topk, draft_tokens=shape.draft_tokens)


def ngram_speculation(settings: Mapping[str, Any], folder: str, corpus_tokens: int) -> Speculation:
    """`settings` are the fields of an `NgramConfig`."""
    with_limit = {**settings, "corpus_tokens": corpus_tokens}
    return Speculation(NGRAM_ALGORITHM, folder, settings["draft_tokens"] - 1, ngram=with_limit)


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
        rivals: int = 0,
        in_flight: int | None = None,
    ) -> Generator[Completion | Refusal, None, None]:
        """Generates as any engine does, with at most `in_flight` requests at a time.

        Without `logprobs` and `rivals`, the server runs at the speed that its users get.
        """

    def forget(self) -> None:
        """Empties the caches of a server that this engine launched, once it is idle."""


class ServingBackend(Protocol):
    title: str
    export_names_target: bool
    """Whether an export for it holds the target's name or folder."""

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str) -> list[int]:
        """Converts our layer numbers to its own. Raises a RecipeError for layers that it can't serve."""

    def layers_of(self, target: Target, ids: Sequence[int], algorithm: str) -> list[int]:
        """Converts its layer numbers to ours."""

    def command(self, target: Target, speculation: Speculation, launch: LaunchSettings | None = None) -> str:
        """Builds the shell command that serves the drafter, keeping what it can of `launch`."""

    def plain_command(self, target: Target, launch: LaunchSettings | None = None) -> str:
        """Builds the shell command that serves the target alone."""

    def serving_launch(self, settings: EngineSettings, target: Target, drafter_bytes: int) -> LaunchSettings | None:
        """Adds to the recipe's flags those that this host needs, to serve the target with a drafter of that size."""
        return settings.launch

    def shape_flags(self, shape: DraftShape, algorithm: str, *, sampled: bool) -> list[str] | None:
        """Gives the words that choose a shape of draft, or None if it can't draft in that way."""

    def samples_drafts(self, speculation: Speculation, launch: LaunchSettings) -> bool:
        """Tells whether, above temperature 0, it draws drafts from a drafter that can be drawn from."""
        return speculation.sampled

    def can_serve(self, settings: EngineSettings) -> bool:
        """Tells whether a run with these settings can launch it, and so put a drafter through the serving gate."""
        return False

    def serve(self, target: Target, settings: EngineSettings, speculation: Speculation | None) -> ServerEngine:
        """Makes an engine that runs the target with the drafter, or alone. It is called only if `can_serve`."""
        raise EngineError(f"draftmill can't launch {self.title}")
