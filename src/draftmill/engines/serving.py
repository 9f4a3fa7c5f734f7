"""What draftmill needs to know of a program that serves drafters."""

import math
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

from draftmill.engines.protocol import Completion, Engine, GenerationRequest, MemoryFit, Refusal, Sampling
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.target import Target

BLOCK_ALGORITHMS = ("DFLASH", "DSPARK")
"""These draft a chain in one pass."""
NGRAM_ALGORITHM = "NGRAM"
MTP_ALGORITHM = "NEXTN"
"""The target's own head drafts, so there are no other files."""
CORPUS_FILE = "corpus.jsonl"
"""This file lies in the n-gram drafter's folder."""


@dataclass(frozen=True)
class Program:
    """The facts about an engine that the shared code needs."""

    kind: str
    """Its name in a recipe, and that of its package."""
    title: str
    tested_versions: Sequence[str]
    context_flag: str
    """The flag that limits the length of a request."""
    highest_temperature: float = math.inf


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

    program: Program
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
        """Keeps later requests from gaining by what a launched server has cached of earlier ones."""


class ServingBackend(Protocol):
    """A program that serves drafters. It can also run the target for a run's data."""

    program: Program
    export_names_target: bool
    """Whether an export for it holds the target's name or folder."""

    @property
    def title(self) -> str:
        return self.program.title

    def layer_ids(self, target: Target, layers: Sequence[int], algorithm: str) -> list[int]:
        """Converts our layer numbers to its own. Raises a RecipeError for layers that it can't serve."""

    def check_capturable(self, target: Target, layers: Sequence[int]) -> None:
        """Raises a RecipeError if it can't give these layers of this target, and the final state."""

    def command(self, target: Target, speculation: Speculation | None, launch: LaunchSettings | None = None) -> str:
        """Builds the shell command that serves the drafter or the target alone, with the flags of `launch`."""

    def draft_flags(self, speculation: Speculation) -> list[str] | None:
        """Gives the words that choose the shape of the draft, or None if it can't draft in that way."""

    def verifies_trees(self, target: Target) -> bool: ...

    def can_draft(self, target: Target, speculation: Speculation) -> bool: ...

    def reads_folder(self, speculation: Speculation) -> bool:
        """Tells whether the server needs the drafter's files."""
        return speculation.algorithm != MTP_ALGORITHM

    def samples_drafts(self, speculation: Speculation, launch: LaunchSettings) -> bool:
        """Tells whether, above temperature 0, it draws drafts from a drafter that can be drawn from."""
        return speculation.sampled

    def fit_here(
        self, settings: EngineSettings, target: Target, drafter_bytes: int = 0, layers: Sequence[int] = ()
    ) -> MemoryFit | None:
        """Fits a launched server to this host's GPUs, with a drafter or capturing `layers`. Raises an EngineError."""

    def serving_launch(self, settings: EngineSettings, target: Target, drafter_bytes: int) -> LaunchSettings | None:
        """Adds to the recipe's flags those that this host needs, to serve the target with a drafter of that size."""

    def for_generation(self, settings: EngineSettings) -> EngineSettings:
        """Adds flags that trade latency for throughput, since nobody waits for one of the answers that we generate."""
        return settings

    def engine(
        self,
        target: Target,
        settings: EngineSettings,
        layers: Sequence[int] | None = None,
        speculation: Speculation | None = None,
        trainer_gpus: int = 0,
    ) -> ServerEngine:
        """Makes an engine that runs the target: capturing `layers`, with a drafter, or alone."""
