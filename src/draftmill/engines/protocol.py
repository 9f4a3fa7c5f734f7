"""What a stage asks of an engine. Only token ids cross this line, never text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # Checking a recipe imports this package, and should not wait for torch.
    from draftmill.store.states import SampleStates

TokenIds = NDArray[np.int32]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0


@dataclass(frozen=True)
class GenerationRequest:
    sample_id: str
    prompt_ids: TokenIds
    max_new_tokens: int
    seed: int = 0
    takes_int8: bool = False
    """This is the same as in `ExtractionRequest`."""


@dataclass(frozen=True)
class Completion:
    sample_id: str
    output_ids: list[int]
    """Exactly as produced: with the stop token if there was one, and never with one that there wasn't."""
    finish_reason: Literal["stop", "length"]
    logprobs: list[float]
    """These are the output tokens' own, before temperature and top-p. The array is empty if they are unknown."""
    verification_steps: int | None = None
    """The steps are known if the engine ran a drafter."""
    revision: str | None = None
    """This names the weights that gave the answer, if it comes from the store."""
    states: "SampleStates | None" = None
    """As `extract` would give them, if they were asked for and could be captured."""
    rivals: Sequence[Mapping[int, float]] = ()
    """These are the logprobs of the likeliest tokens at each output position, if they were asked for."""
    seconds: float = field(default=0, compare=False)
    """This is the time from its request to its reply, on a server."""


@dataclass(frozen=True)
class Refusal:
    """The engine can't take this sample. The others go on."""

    sample_id: str
    reason: str


class OfSample(Protocol):
    @property
    def sample_id(self) -> str: ...


@dataclass(frozen=True)
class ExtractionRequest:
    sample_id: str
    token_ids: TokenIds
    """The prompt, then the output."""
    prompt_length: int
    takes_int8: bool = False
    """The engine may give the states in that codec, if it can encode them on its accelerator."""


class Engine(Protocol):
    """Safe to share between threads. It takes no resources until it is first used.

    Requests come in groups, one for each shard, and are read lazily. Each gets one result or refusal, in any
    order. An engine may work across groups, but finishes early ones early, so that they can be committed.
    """

    @property
    def kind(self) -> str: ...

    def generate(
        self, groups: Iterable[Sequence[GenerationRequest]], sampling: Sampling, *, layers: Sequence[int] = ()
    ) -> Iterator[Completion | Refusal]:
        """Answers the requests. With `layers`, it also captures the states that it computes on the way."""

    def extract(
        self, groups: Iterable[Sequence[ExtractionRequest]], layers: Sequence[int]
    ) -> Iterator["SampleStates | Refusal"]:
        """States on the CPU, in the precision that they were computed in. The final one is after the final norm."""

    def release(self) -> None:
        """Give the accelerators back. A later call takes them again."""


@dataclass(frozen=True)
class MemoryFit:
    """How a launched server will use this host's GPUs."""

    flags: tuple[str, ...]
    """What is added to the recipe's own."""
    concurrency: int
    fraction: float
    weight_bytes: int
    """This is the size of the weights on each card."""
    cache_tokens: int
