"""The two sides of a draft-and-verify loop."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass(frozen=True)
class Draft:
    tokens: list[int]
    parents: list[int] | None = None
    """For a tree, the earlier index that each token follows, or -1 for the text itself. None makes a chain."""
    proposal: torch.Tensor | None = None
    """For a chain that was sampled, what each token was drawn from: [tokens, vocabulary]."""

    def accepted(self, wanted: Callable[[list[int]], int | None]) -> list[int]:
        """The indices along the path that the target takes. `wanted` gives its next token after such a path."""
        path: list[int] = []
        end, token = -1, wanted(path)
        for index, parent in enumerate(self.parents or range(-1, len(self.tokens) - 1)):
            if parent == end and self.tokens[index] == token:
                path.append(end := index)
                token = wanted(path)
        return path


@dataclass(frozen=True)
class DraftShape:
    """As SGLang's flags have it."""

    steps: int
    topk: int
    draft_tokens: int
    """One more than are drafted: the token that the target has just produced counts too."""


@dataclass(frozen=True)
class Sampler:
    temperature: float
    distribution: Callable[[torch.Tensor], torch.Tensor]
    """From the target's logits to what it samples from, with that temperature and any top-p."""
    generator: torch.Generator

    def draw(self, weights: torch.Tensor) -> torch.Tensor:
        """[rows, choices] -> [rows], on the host."""
        return torch.multinomial(weights.cpu(), 1, generator=self.generator)[:, 0]

    def uniform(self, *size: int) -> torch.Tensor:
        return torch.rand(size, generator=self.generator)


class DraftSession(Protocol):
    def propose(self, tokens: Sequence[int], aux: torch.Tensor, length: int) -> Draft:
        """Guess up to `length` tokens after `tokens`, which are the prompt and all output so far.

        `aux` is [new, len(layers) * hidden]: the target's states for the tokens that it has accepted since the last
        call. They end at `tokens[-2]`, because the target has produced the last token but not yet read it.
        """


class Drafter(Protocol):
    @property
    def layers(self) -> Sequence[int]:
        """The target's layers whose states the drafter reads."""

    def session(self) -> AbstractContextManager[DraftSession]:
        """The drafter's state for one request."""


class Verifier(Protocol):
    """The target, with one request's KV cache."""

    def append(
        self, tokens: Sequence[int], predictions: int, parents: Sequence[int] | None = None
    ) -> tuple[list[int], torch.Tensor]:
        """Read `tokens`. Return the greedy choice after each of the last `predictions`, and aux states for all.

        With `parents` they are a tree, as in a `Draft`, and each sees only the earlier text and its own ancestors.
        """

    def logits(
        self, tokens: Sequence[int], predictions: int, parents: Sequence[int] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """As `append`, with [predictions, vocabulary] for the choices. Only sampling needs it."""

    def keep(self, indices: Sequence[int]) -> None:
        """Of the tokens that were read last, forget all but these, which are a path from the first."""
