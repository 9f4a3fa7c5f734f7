"""The n-gram corpus at work: it learns as SGLang's worker makes it, in a live loop or replayed over stored tokens."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

from torch import Tensor

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.live_loop import Draft
from draftmill.drafters.ngram.automaton import SuffixAutomaton
from draftmill.drafters.ngram.corpus import MatchType, NgramCorpus

PROMPT_WINDOW = 1024
"""SGLang learns this much of the end of each prompt."""


@dataclass(frozen=True)
class NgramConfig:
    draft_tokens: int
    """As SGLang counts them, with the token that the target has just produced."""
    max_depth: int = 18
    max_breadth: int = 10
    match_type: MatchType = "BFS"
    external_budget: int = 0


@dataclass(eq=False)
class _Replayed:
    index: int
    tokens: Sequence[int]
    known: int
    acceptance: Acceptance = field(repr=False)

    def advance(self, draft: Draft) -> None:
        ahead = self.tokens[self.known : self.known + len(draft.tokens) + 1]
        matched = len(draft.accepted(lambda path: ahead[len(path)] if len(path) < len(ahead) else None))
        produced = min(matched + 1, len(ahead))
        self.acceptance.record_step(matched, produced, context=self.known)
        self.known += produced


class NgramDrafter:
    """Its trie starts empty, as a server's does, and keeps what it learns from one request to the next."""

    layers: Sequence[int] = ()

    def __init__(self, config: NgramConfig, external: SuffixAutomaton | None = None) -> None:
        self.config = config
        settings: dict[str, Any] = asdict(config)
        self.corpus = NgramCorpus(**settings, external=external if config.external_budget else None)

    @contextmanager
    def session(self) -> Iterator["NgramSession"]:
        session = NgramSession(self)
        try:
            yield session
        finally:
            self.corpus.erase_match_state([session])

    def learn_prompt(self, tokens: Sequence[int], prompt_length: int) -> None:
        self.corpus.batch_put([tokens[max(0, prompt_length - PROMPT_WINDOW) : prompt_length]])

    def step(self, requests: Sequence[object], texts: Sequence[Sequence[int]], lengths: Sequence[int]) -> list[Draft]:
        """Drafts after the first `lengths` tokens of each text. Their tails are learnt only afterwards."""
        tails = [text[max(0, end - self.config.max_depth) : end] for text, end in zip(texts, lengths, strict=True)]
        trees = self.corpus.batch_get(requests, tails, lengths)
        self.corpus.batch_put(tails)
        rows = zip(trees.tokens.tolist(), (trees.parents - 1).tolist(), trees.sizes.tolist(), strict=True)
        return [Draft(tokens[1:size], parents[1:size]) for tokens, parents, size in rows]

    def replay(
        self, samples: Iterable[tuple[Sequence[int], int]], concurrency: int
    ) -> Iterator[tuple[int, Acceptance]]:
        """Gives what a server with that many requests in flight would count, by each sample's index.

        A sample is its tokens and its prompt's length, and has an output of two tokens or more.
        """
        waiting = enumerate(samples)
        running = list[_Replayed]()
        while True:
            for index, (tokens, prompt_length) in islice(waiting, concurrency - len(running)):
                self.learn_prompt(tokens, prompt_length)
                acceptance = Acceptance(self.config.draft_tokens - 1, samples=1)
                running.append(_Replayed(index, tokens, prompt_length + 1, acceptance))
            if not running:
                return
            drafts = self.step(running, [request.tokens for request in running], [request.known for request in running])
            for request, draft in zip(running, drafts, strict=True):
                request.advance(draft)
            if ended := [request for request in running if request.known == len(request.tokens)]:
                self.corpus.erase_match_state(ended)
                running = [request for request in running if request not in ended]
                yield from ((request.index, request.acceptance) for request in ended)


class NgramSession:
    def __init__(self, drafter: NgramDrafter) -> None:
        self._drafter = drafter
        self._started = False

    def propose(self, tokens: Sequence[int], aux: Tensor, length: int) -> Draft:
        if not self._started:
            self._drafter.learn_prompt(tokens, len(tokens) - 1)
            self._started = True
        (draft,) = self._drafter.step([self], [tokens], [len(tokens)])
        return Draft(draft.tokens[:length], draft.parents and draft.parents[:length])
