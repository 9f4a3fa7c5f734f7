"""The n-gram drafter: its external corpus, its best settings, and its held-out acceptance. No model runs."""

import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from typing import TYPE_CHECKING, Any

from draftmill.drafters.acceptance import summary_by_dataset
from draftmill.drafters.ngram.sglang_format import ExternalCorpus, external_corpus
from draftmill.engines.sglang.command import ngram_flags
from draftmill.progress import raise_if_stopped, track
from draftmill.recipe import Recipe
from draftmill.stages.corpus import by_claim
from draftmill.stages.ngram_samples import Sides, Text
from draftmill.stages.preflight import Checked
from draftmill.stages.stored_samples import Answered
from draftmill.store import Artifact, ArtifactWriter, Spec
from draftmill.target import defaults

if TYPE_CHECKING:  # numba takes a second to import, which a cached run is spared.
    from draftmill.drafters.ngram.automaton import SuffixAutomaton

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
CORPUS_FILE, RESULTS_FILE, SWEEP_FILE = "corpus.jsonl", "acceptance.json", "sweep.json"

_FILLED = 0.99
"""Of the token limit. SGLang won't start past it, and it calls a slow tokenizer in another way than we do."""


def ngram_spec(recipe: Recipe, checked: Checked, datasets: Sequence[Answered]) -> Spec:
    datasets = by_claim(datasets, recipe.weights)
    return Spec(
        stage="ngram",
        stage_version=STAGE_VERSION,
        settings={
            **recipe.ngram.model_dump(mode="json"),
            "draft_length": recipe.evaluation.draft_length,
            "held_out": defaults.held_out(recipe.training, checked.target.shape),
            "keep_cut_off": recipe.training.keep_cut_off,
            "exclude": checked.benchmarks.fingerprint if checked.benchmarks else None,
            "tokenizer": checked.template.fingerprint,
            "profile": checked.target.profile.name,
            "datasets": [dataset.name for dataset in datasets],
            "not_learnt": sorted(dataset.name for dataset in recipe.datasets if not dataset.weight),
        },
        upstream=tuple(dataset.generations.link() for dataset in datasets),
    )


def ngram(recipe: Recipe, checked: Checked, datasets: Sequence[Answered]) -> Artifact:
    spec = ngram_spec(recipe, checked, datasets)
    return checked.store.obtain(
        spec, lambda writer: _build(writer, recipe, checked, by_claim(datasets, recipe.weights))
    )


def _build(writer: ArtifactWriter, recipe: Recipe, checked: Checked, datasets: list[Answered]) -> Artifact:
    from draftmill.drafters.ngram.automaton import SuffixAutomaton

    settings, sides, template = recipe.ngram, Sides.of(recipe, checked, datasets), checked.template

    def corpus_of(texts: list[Text]) -> tuple[ExternalCorpus, SuffixAutomaton | None]:
        decoded = (template.decode(text.output.tolist()) for text in texts)
        corpus = external_corpus(decoded, template.encode, math.floor(_FILLED * settings.corpus_tokens))
        return corpus, SuffixAutomaton(corpus.documents) if corpus.documents else None

    equal_budget = recipe.evaluation.draft_length + 1
    budgets = sorted({equal_budget, *settings.draft_tokens})
    sweep = _sweep(recipe, budgets, sides.tuning, corpus_of(sides.learnt)[1])
    corpus, automaton = corpus_of([*sides.learnt, *sides.tuning])

    by_budget = {}
    for budget in budgets:
        config = max((tried for tried in sweep if tried["settings"]["draft_tokens"] == budget), key=lambda t: t["tau"])
        by_budget[budget] = {
            **_replay(recipe, config["settings"], automaton, sides.held_out),
            "settings": config["settings"],
            "flags": ngram_flags(config["settings"], CORPUS_FILE, settings.corpus_tokens),
        }
    results = {
        **by_budget[equal_budget],
        "by_budget": [{key: each[key] for key in ("tau", "settings", "flags")} for each in by_budget.values()],
        "corpus": {"documents": len(corpus.documents), "tokens": corpus.tokens},
        "tuning_samples": len(sides.tuning),
    }
    logger.info("With no training, the n-gram drafter reaches τ %.2f with %d drafted", results["tau"], equal_budget - 1)

    files = {CORPUS_FILE: corpus.jsonl}
    files |= {
        name: json.dumps(value, indent=2).encode() for name, value in ((RESULTS_FILE, results), (SWEEP_FILE, sweep))
    }
    inputs = writer.spec.upstream_content
    shards = [writer.commit(name, inputs, data, suffix=None, rows=0) for name, data in files.items()]
    return writer.finish(shards, rows=len(sides.held_out), stats={"ngram": results})


def _sweep(
    recipe: Recipe, budgets: list[int], texts: list[Text], automaton: "SuffixAutomaton | None"
) -> list[dict[str, Any]]:
    candidates, sweep = list(_candidates(recipe, budgets, has_corpus=automaton is not None)), []
    with track("ngram sweep", "settings", len(candidates)) as meter:
        for candidate in candidates:
            sweep.append({"settings": candidate, "tau": _replay(recipe, candidate, automaton, texts)["tau"]})
            meter.advance()
    return sweep


def _candidates(recipe: Recipe, budgets: list[int], *, has_corpus: bool) -> Iterator[dict[str, Any]]:
    """The cheapest to serve come first, and so win a tie."""
    from draftmill.drafters.ngram.drafter import NgramConfig

    settings = recipe.ngram
    for budget in budgets:
        shares = sorted({math.ceil((budget - 1) * thirds / 3) for thirds in range(4 if has_corpus else 1)})
        for share, breadth, depth, match_type in product(
            shares, sorted(settings.breadths), sorted(settings.depths), settings.match_types
        ):
            yield asdict(NgramConfig(budget, depth, breadth, match_type, share))


def _replay(
    recipe: Recipe, settings: dict[str, Any], automaton: "SuffixAutomaton | None", texts: list[Text]
) -> dict[str, Any]:
    from draftmill.drafters.ngram.drafter import NgramConfig, NgramDrafter

    def samples() -> Iterator[tuple[list[int], int]]:
        for text in texts:
            raise_if_stopped()
            yield text.tokens.tolist(), text.prompt_length

    counts = NgramDrafter(NgramConfig(**settings), automaton).replay(samples(), recipe.ngram.concurrency)
    names = sorted(dataset.name for dataset in recipe.datasets)
    return summary_by_dataset(
        ((texts[index].dataset, each) for index, each in counts), names, settings["draft_tokens"] - 1
    )
