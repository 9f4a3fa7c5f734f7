"""Choosing the n-gram drafter's settings on the training side, and measuring them on the held-out one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product

from draftmill.drafters.acceptance import Acceptance, HeldOutSummary, summary_by_dataset
from draftmill.drafters.baseline import Baseline, Sides, Text, Tokenizer
from draftmill.drafters.ngram.automaton import SuffixAutomaton
from draftmill.drafters.ngram.drafter import NgramConfig, NgramDrafter
from draftmill.drafters.ngram.sglang_format import ExternalCorpus, external_corpus
from draftmill.recipe import NgramSettings
from draftmill.runtime.progress import raise_if_stopped, track

_FILLED = 0.99
"""This share of the token limit is used. SGLang won't start past it, and may count a few tokens more than we do."""


def tune(
    settings: NgramSettings, budgets: Sequence[int], sides: Sides, datasets: Sequence[str], tokenizer: Tokenizer
) -> Baseline:
    def sample_set_of(texts: list[Text]) -> tuple[ExternalCorpus, SuffixAutomaton | None]:
        decoded = (tokenizer.decode(text.output.tolist()) for text in texts)
        corpus = external_corpus(decoded, tokenizer.encode, math.floor(_FILLED * settings.corpus_tokens))
        return corpus, SuffixAutomaton(corpus.documents) if corpus.documents else None

    def replay(
        config: NgramConfig, automaton: SuffixAutomaton | None, texts: list[Text]
    ) -> list[tuple[Text, Acceptance]]:
        counts = NgramDrafter(config, automaton).replay(_samples(texts), settings.concurrency)
        return [(texts[index], each) for index, each in counts]

    def summary(config: NgramConfig, counts: list[tuple[Text, Acceptance]]) -> HeldOutSummary:
        return summary_by_dataset(((text.dataset, each) for text, each in counts), datasets, config.draft_tokens - 1)

    _, automaton = sample_set_of(sides.learnt)
    candidates = list(_candidates(settings, budgets, has_corpus=automaton is not None))
    taus = []
    with track("ngram sweep", "settings", len(candidates)) as meter:
        for config in candidates:
            taus.append((config, summary(config, replay(config, automaton, sides.tuning))["tau"]))
            meter.advance()

    del automaton
    corpus, automaton = sample_set_of([*sides.learnt, *sides.tuning])
    by_budget = {}
    counts = {}
    for budget in budgets:
        # Only some of SGLang's attention back ends verify a draft of breadth 1 rightly, so any other is preferred.
        fitting = (tried for tried in taus if tried[0].draft_tokens == budget)
        best, _ = max(fitting, key=lambda tried: (tried[0].max_breadth > 1, tried[1]))
        counts[budget] = replay(best, automaton, sides.held_out)
        by_budget[budget] = {**summary(best, counts[budget]), "settings": asdict(best)}
    sweep = [{"settings": asdict(config), "tau": tau} for config, tau in taus]
    return Baseline(corpus.jsonl, len(corpus.documents), corpus.tokens, by_budget, counts, sweep)


def _candidates(settings: NgramSettings, budgets: Sequence[int], *, has_corpus: bool) -> Iterator[NgramConfig]:
    """Lists the settings to try. The cheapest to serve come first, and so win a tie."""
    for budget in budgets:
        shares = sorted({math.ceil((budget - 1) * thirds / 3) for thirds in range(4 if has_corpus else 1)})
        for share, breadth, depth, match_type in product(
            shares, sorted(settings.breadths), sorted(settings.depths), settings.match_types
        ):
            yield NgramConfig(budget, depth, breadth, match_type, share)


def _samples(texts: list[Text]) -> Iterator[tuple[list[int], int]]:
    for text in texts:
        raise_if_stopped()
        yield text.tokens.tolist(), text.prompt_length
