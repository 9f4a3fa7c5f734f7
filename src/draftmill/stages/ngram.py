"""The n-gram drafter: its external corpus, its best settings, and its held-out acceptance. No model runs."""

import json
import logging
from collections.abc import Sequence

from draftmill.data.corpus import by_claim
from draftmill.data.dataset import DatasetChain
from draftmill.data.ngram_samples import split_texts
from draftmill.drafters.registry import tune_ngram
from draftmill.engines.registry import SGLANG
from draftmill.registry import NGRAM
from draftmill.store import Artifact, ArtifactWriter, Spec
from draftmill.target import defaults
from draftmill.workspace import Workspace

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
CORPUS_FILE, RESULTS_FILE, SWEEP_FILE = "corpus.jsonl", "acceptance.json", "sweep.json"


def baseline_spec(workspace: Workspace, datasets: Sequence[DatasetChain]) -> Spec:
    recipe = workspace.recipe
    datasets = by_claim(datasets, recipe.weights)
    return Spec(
        stage="ngram",
        stage_version=STAGE_VERSION,
        settings={
            **recipe.ngram.model_dump(mode="json"),
            "draft_length": recipe.evaluation.draft_length,
            "held_out": defaults.held_out(recipe.training, workspace.target.shape),
            "keep_cut_off": recipe.training.keep_cut_off,
            "exclude": workspace.benchmarks.fingerprint if workspace.benchmarks else None,
            "tokenizer": workspace.template.fingerprint,
            "profile": workspace.target.profile.name,
            "datasets": [dataset.name for dataset in datasets],
            "not_learnt": sorted(dataset.name for dataset in recipe.datasets if not dataset.weight),
        },
        upstream=tuple(dataset.generations.link() for dataset in datasets),
    )


def build_baseline(workspace: Workspace, datasets: Sequence[DatasetChain]) -> Artifact:
    return workspace.store.obtain(
        baseline_spec(workspace, datasets), lambda writer: _build(writer, workspace, datasets)
    )


def _build(writer: ArtifactWriter, workspace: Workspace, datasets: Sequence[DatasetChain]) -> Artifact:
    recipe = workspace.recipe
    sides = split_texts(recipe, workspace.checker, workspace.benchmarks, by_claim(datasets, recipe.weights))
    equal_budget = recipe.evaluation.draft_length + 1
    budgets, names = sorted({equal_budget, *recipe.ngram.draft_tokens}), sorted(recipe.weights)
    tuned = tune_ngram(recipe.ngram, budgets, sides, names, workspace.template)

    by_budget = {
        budget: best | {"flags": SGLANG.ngram_flags(best["settings"], CORPUS_FILE, recipe.ngram.corpus_tokens)}
        for budget, best in tuned.by_budget.items()
    }
    results = {
        **by_budget[equal_budget],
        "by_budget": [{key: each[key] for key in ("tau", "settings", "flags")} for each in by_budget.values()],
        "corpus": {"documents": tuned.documents, "tokens": tuned.tokens},
        "tuning_samples": len(sides.tuning),
    }
    logger.info("With no training, the n-gram drafter reaches τ %.2f with %d drafted", results["tau"], equal_budget - 1)

    files = {
        CORPUS_FILE: tuned.corpus,
        RESULTS_FILE: json.dumps(results, indent=2).encode(),
        SWEEP_FILE: json.dumps(tuned.sweep, indent=2).encode(),
    }
    inputs = writer.spec.upstream_content
    shards = [writer.commit(name, inputs, data, suffix=None, rows=0) for name, data in files.items()]
    return writer.finish(shards, rows=len(sides.held_out), stats={NGRAM: results})
