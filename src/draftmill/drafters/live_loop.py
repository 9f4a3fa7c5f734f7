"""Speculative decoding, greedy or sampled: what a drafter and a verifier each provide, and the loop that joins them."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from draftmill.drafters.acceptance import Acceptance


@dataclass(frozen=True)
class Draft:
    tokens: list[int]
    parents: list[int] | None = None
    """In a tree, this is the earlier index that each token follows, or -1 for the text itself. None makes a chain."""
    proposal: torch.Tensor | None = None
    """For a chain that was sampled, what each token was drawn from: [tokens, vocabulary]."""

    def accepted(self, wanted: Callable[[list[int]], int | None]) -> list[int]:
        """Gives the indices along the path that the target takes. `wanted` gives its next token after such a path."""
        path: list[int] = []
        end = -1
        token = wanted(path)
        for index, parent in enumerate(self.parents or range(-1, len(self.tokens) - 1)):
            if parent == end and self.tokens[index] == token:
                end = index
                path.append(end)
                token = wanted(path)
        return path


@dataclass(frozen=True)
class Sampler:
    temperature: float
    distribution: Callable[[torch.Tensor], torch.Tensor]
    """This maps the target's logits to what it samples from, with that temperature and any top-p."""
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
        """Gives the target's layers whose states the drafter reads."""

    def session(self) -> AbstractContextManager[DraftSession]:
        """Gives the drafter's state for one request."""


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
        """Does what `append` does, but gives logits [predictions, vocabulary] for the choices. Only sampling needs
        it."""

    def keep(self, indices: Sequence[int]) -> None:
        """Of the tokens that were read last, forget all but these, which are a path from the first."""


def speculate(
    target: Verifier,
    drafter: Drafter,
    prompt_ids: Sequence[int],
    *,
    max_new_tokens: int,
    stop_token_ids: Collection[int],
    draft_length: int,
    sampler: Sampler | None = None,
) -> tuple[list[int], Acceptance]:
    """The output is the target's own, or has its distribution, so a drafter changes only how many steps it takes."""
    acceptance = Acceptance(draft_length, samples=1)
    output, aux = _choose(target, prompt_ids, 1, None, sampler)

    def finished() -> bool:
        return output[-1] in stop_token_ids or len(output) >= max_new_tokens

    with drafter.session() as session:
        while not finished():
            draft = session.propose([*prompt_ids, *output], aux, draft_length)
            produced, aux = _verify(target, output[-1], draft, sampler)
            matched = len(produced) - 1
            before = len(output)
            for token in produced:
                output.append(token)
                if finished():
                    break
            acceptance.record_step(matched, produced=len(output) - before, context=len(prompt_ids) + before)
    return output, acceptance


def _verify(target: Verifier, newest: int, draft: Draft, sampler: Sampler | None) -> tuple[list[int], Tensor]:
    """Runs the newest token and the draft, and gives the accepted tokens and the target's own, with their states."""
    parents = [-1, *(parent + 1 for parent in draft.parents)] if draft.parents else None
    tokens = [newest, *draft.tokens]
    if sampler and draft.proposal is not None:
        logits, aux = target.logits(tokens, len(tokens))
        choices = _by_rejection(sampler.distribution(logits), draft.tokens, draft.proposal, sampler)
    else:
        choices, aux = _choose(target, tokens, len(tokens), parents, sampler)
    # choices[i] is what the target would put after row i, and stands if the path to that row was right.
    rows = [0, *(index + 1 for index in draft.accepted(lambda path: choices[path[-1] + 1 if path else 0]))]
    target.keep(rows)
    return [choices[row] for row in rows], aux[rows]


def _choose(
    target: Verifier, tokens: Sequence[int], predictions: int, parents: list[int] | None, sampler: Sampler | None
) -> tuple[list[int], Tensor]:
    """To sample from the target, and follow a fixed draft while it agrees, rejects at just the right rate."""
    if sampler is None:
        return target.append(tokens, predictions, parents)
    logits, aux = target.logits(tokens, predictions, parents)
    return sampler.draw(sampler.distribution(logits)).tolist(), aux


def _by_rejection(p: Tensor, drafted: list[int], q: Tensor, sampler: Sampler) -> list[int]:
    """A token that was drawn from q stands with chance p / q, so min(p, q) of it gets through. The rest of p is drawn
    when it falls. `p` has one more row than `q`, for the token after the draft.
    """
    choices = []
    for token, wanted, offered in zip(drafted, p[:-1].cpu(), q.cpu(), strict=True):
        lacking = (wanted - offered).clamp(min=0)
        stands = sampler.uniform() * offered[token] < wanted[token] or not lacking.any()
        choices.append(token if stands else int(sampler.draw(lacking[None])))
    return [*choices, int(sampler.draw(p[-1:]))]
