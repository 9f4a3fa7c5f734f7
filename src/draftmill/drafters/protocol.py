"""The two sides of a draft-and-verify loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch


@dataclass(frozen=True)
class Draft:
    tokens: list[int]
    """A chain: each token follows the one before it."""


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

    def append(self, tokens: Sequence[int], predictions: int) -> tuple[list[int], torch.Tensor]:
        """Read `tokens`. Return the greedy choice after each of the last `predictions`, and aux states for all."""

    def drop(self, count: int) -> None:
        """Forget the last `count` tokens."""
