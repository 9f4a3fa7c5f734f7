"""The n-gram drafter's stage: its external corpus, its best settings, and its held-out acceptance."""

import json
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from draftmill.drafters.baseline import Sides, Text
from draftmill.drafters.registry import tune_ngram
from draftmill.engines.registry import SGLANG
from draftmill.engines.serving import CORPUS_FILE
from draftmill.errors import DataError
from draftmill.evaluation.counts import COUNTS, SCHEMA
from draftmill.recipe import parse_recipe
from draftmill.registry import NGRAM
from draftmill.runtime.children import Child, follow, reporting_to_parent
from draftmill.runtime.folders import scratch_folder
from draftmill.runtime.progress import raise_if_stopped
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.split import in_priority_order, overlaps, split_boundary, why_unfit
from draftmill.samples.stats import answer_stats
from draftmill.samples.tables import encode_frame
from draftmill.stages.own_answers import Answers, own_answers, own_answers_identity
from draftmill.stages.step import Stage
from draftmill.stages.workspace import Workspace, open_workspace
from draftmill.store import Artifact, ArtifactWriter, Spec
from draftmill.store.artifact import RESULTS_FILE
from draftmill.store.tables import PARQUET, read_rows

logger = logging.getLogger(__name__)


TUNING_SHARE = 0.15
MOST_TUNING_TOKENS = 20_000

STAGE_VERSION = 1
SWEEP_FILE = "sweep.json"
MIN_TOKENS_FOR_A_PROCESS = 20_000
"""With fewer tokens, the sweep takes less time than a process takes to start."""


def split_texts(workspace: Workspace, datasets: Sequence[DatasetChain]) -> Sides:
    """Splits the sound samples three ways. `datasets` are in the order of `in_priority_order`."""
    share = workspace.held_out_share
    texts = _sound_texts(workspace, datasets)
    boundary = split_boundary({text.split_key for text in texts}, share)
    training = [text for text in texts if text.split_key >= boundary]
    by_key = sorted(training, key=lambda text: text.split_key)
    sizes = np.cumsum([len(text.output) for text in by_key])
    last = by_key[np.searchsorted(sizes, min(MOST_TUNING_TOKENS, TUNING_SHARE * sizes[-1]))].split_key
    return Sides(
        [text for text in training if text.split_key > last],
        [text for text in training if text.split_key <= last],
        [text for text in texts if text.split_key < boundary],
    )


def _sound_texts(workspace: Workspace, datasets: Sequence[DatasetChain]) -> list[Text]:
    """Takes from each dataset in turn: all that is held out, and as much else as is used. A loop would flatter τ."""
    recipe = workspace.recipe
    texts = []
    tokens_left = recipe.ngram.corpus_tokens + MOST_TUNING_TOKENS
    weights = recipe.weights
    owners = {row["sample_id"]: data for data in datasets[::-1] for row in read_rows(data.generations, ["sample_id"])}
    for samples in zip_longest(*(dataset.samples() for dataset in datasets)):
        raise_if_stopped()
        for dataset, sample in zip(datasets, samples, strict=True):
            if sample is None or owners[sample.sample_id] is not dataset:
                continue
            trains = sample.split_key >= workspace.held_out_share
            if (
                (trains and (tokens_left <= 0 or not weights[dataset.name]))
                or why_unfit(len(sample.output_ids), sample.finish_reason, keep_cut_off=recipe.training.keep_cut_off)
                or overlaps(sample.prompt, workspace.benchmarks)
                or any(f.severity == "error" for f in workspace.checker.check_tokens(sample).findings)
            ):
                continue
            tokens_left -= trains * len(sample.output_ids)
            tokens = np.concatenate([sample.prompt_ids, sample.output_ids])
            texts.append(Text(dataset.name, sample.split_key, tokens, len(sample.prompt_ids), sample.sample_id))
    return texts


def baseline_spec(workspace: Workspace, datasets: Sequence[DatasetChain]) -> Spec:
    recipe = workspace.recipe
    datasets = in_priority_order(datasets, recipe.weights)
    return Spec(
        stage="ngram",
        stage_version=STAGE_VERSION,
        settings={
            **recipe.ngram.model_dump(mode="json"),
            "draft_length": recipe.evaluation.draft_length,
            "held_out": workspace.held_out_share,
            "keep_cut_off": recipe.training.keep_cut_off,
            "exclude": workspace.benchmarks.fingerprint if workspace.benchmarks else None,
            "tokenizer": workspace.template.fingerprint,
            "profile": workspace.target.profile.name,
            "datasets": [dataset.name for dataset in datasets],
            "not_learnt": sorted(dataset.name for dataset in recipe.datasets if not dataset.weight),
            **own_answers_identity(workspace, datasets),
        },
        upstream=tuple(dataset.generations.link() for dataset in datasets),
    )


def build_baseline(workspace: Workspace, datasets: Sequence[DatasetChain]) -> Artifact:
    spec = baseline_spec(workspace, datasets)
    store = workspace.store
    tokens = sum(answer_stats(dataset.generations)["output_tokens"] for dataset in datasets)
    if workspace.until == "ngram" or tokens < MIN_TOKENS_FOR_A_PROCESS:  # Nothing runs beside it, or not for long.
        return store.obtain_verified(spec, lambda writer: _build(writer, workspace, datasets))
    return store.obtain_verified(spec, lambda writer: _build_aside(writer, workspace, datasets))


def _build_aside(writer: ArtifactWriter, workspace: Workspace, datasets: Sequence[DatasetChain]) -> Artifact:
    """Builds it in a process of its own, since it holds the GIL, and would slow the client that feeds the GPUs."""
    own_answers(workspace, datasets)  # That process has no engine, and finds them in the store.
    # The commit, so that a push to the hub meanwhile can't give the process another tokenizer.
    target = workspace.pinned_target
    recipe = workspace.recipe.revised(target=target, drafters=(NGRAM,))
    paths = {dataset.name: [dataset.prompts.path, dataset.generations.path] for dataset in datasets}
    with ExitStack() as stack:
        request = stack.enter_context(scratch_folder()) / "request.json"
        request.write_text(
            json.dumps({"recipe": recipe.model_dump(mode="json", exclude_unset=True), "datasets": paths})
        )
        follow([Child("the n-gram drafter's process", [sys.executable, "-P", "-m", __name__, str(request)], stack)])
    built = workspace.store.find(writer.spec)
    if built is None:
        raise DataError("the target's tokenizer or a file in training.exclude changed during the run; run again")
    return replace(built, cached=False)


def _build_for_parent(request: dict[str, Any]) -> None:
    workspace = open_workspace(parse_recipe(request["recipe"]), "ngram")
    datasets = request["datasets"].items()
    build_baseline(workspace, [DatasetChain(name, list(map(workspace.store.open, paths))) for name, paths in datasets])


def _build(writer: ArtifactWriter, workspace: Workspace, datasets: Sequence[DatasetChain]) -> Artifact:
    recipe = workspace.recipe
    sides = split_texts(workspace, in_priority_order(datasets, recipe.weights))
    sides = replace(sides, held_out=_with_own_answers(sides.held_out, own_answers(workspace, datasets)))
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
    logger.info(
        "With no training, the n-gram drafter reaches τ %.2f with %d tokens drafted", results["tau"], equal_budget - 1
    )

    files = {
        CORPUS_FILE: tuned.corpus,
        RESULTS_FILE: json.dumps(results, indent=2).encode(),
        SWEEP_FILE: json.dumps(tuned.sweep, indent=2).encode(),
    }
    inputs = writer.spec.upstream_content
    shards = [writer.commit(name, inputs, data, suffix=None, rows=0) for name, data in files.items()]
    rows = [(t.sample_id, t.dataset, t.split_key, each.tokens, each.steps) for t, each in tuned.counts[equal_budget]]
    counts = encode_frame(pl.DataFrame(rows, SCHEMA, orient="row"))
    shards.append(writer.commit(COUNTS, inputs, counts, suffix=PARQUET, rows=len(rows)))
    return writer.finish(shards, rows=len(sides.held_out), stats={NGRAM: results})


def _with_own_answers(held_out: Sequence[Text], answers: Mapping[str, Answers]) -> list[Text]:
    texts = []
    for text in held_out:
        if text.dataset not in answers:
            texts.append(text)
        elif answer := answers[text.dataset].get(text.sample_id):
            texts.append(replace(text, tokens=np.concatenate(answer)))
    if not texts:
        raise DataError("none of the target's answers to the held-out prompts is sound; raise training.held_out")
    return texts


if __name__ == "__main__":
    os.nice(10)
    with reporting_to_parent():
        _build_for_parent(json.loads(Path(sys.argv[1]).read_text()))


STAGE = Stage(
    "ngram",
    per="baseline",
    after="generate",
    spec=lambda step: baseline_spec(step.workspace, step.datasets),
    build=lambda step: build_baseline(step.workspace, step.datasets),
)
