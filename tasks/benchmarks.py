"""The task that scores a run's drafters on benchmark files."""

from collections.abc import Iterator
from typing import Any

import polars as pl
from prefect import task

from draftmill.data.dataset import PROMPT_COLUMNS, DatasetChain
from draftmill.data.lineage import seen_by
from draftmill.data.prompt_table import PROMPTS, stored_prompt
from draftmill.devices import claim_device, default_device
from draftmill.drafters.stored import family_and_config, load_exported
from draftmill.engines.serving import ServerEngine
from draftmill.evaluation.benchmark_scores import Benchmark, Scorer
from draftmill.stages.evaluate import settings_for
from draftmill.stages.graph import Node, chain_of
from draftmill.store.tables import read_rows
from draftmill.target import defaults
from draftmill.tasks.results import StageResult, open_all
from draftmill.tasks.stages import task_options
from draftmill.workspace import Workspace


@task(**task_options("score benchmarks"))
def score_benchmarks_task(
    workspace: Workspace, stages: list[StageResult], benchmarks: list[Benchmark]
) -> list[dict[str, Any]]:
    recipe, target, engine = workspace.recipe, workspace.target, workspace.engine
    claim_device()
    if isinstance(engine, ServerEngine):
        engine.connect()  # Before a drafter is on the GPU: a server refuses GPUs that are unevenly full.
    made, drafters, seen = open_all(workspace.store, stages), {}, []
    for node in (node for node in made if node.stage == "export"):
        trained = made[Node("train", drafter=node.drafter)]
        family, _ = family_and_config(trained)
        drafter = family.drafter(load_exported(family, made[node], target), target, default_device())
        drafters[str(node.drafter)] = drafter, settings_for(recipe.evaluation, trained).draft_length
        seen.append(seen_by(trained))
    datasets, learnt = [chain_of(name, made) for name in recipe.weights], pl.concat(seen)
    longest, layers = defaults.max_new_tokens(recipe.generation, target.shape), workspace.extraction.layers or ()
    sampling = workspace.served_sampling(datasets)
    scorer = Scorer(engine, layers, sampling, longest, target.shape.context_length, drafters)
    return [scorer.score(each.without(learnt, _texts_of(datasets, set(learnt["sample_id"])))) for each in benchmarks]


def _texts_of(datasets: list[DatasetChain], sample_ids: set[str]) -> Iterator[str]:
    for data in datasets:
        for row in read_rows(data.prompts, PROMPT_COLUMNS, PROMPTS):
            if row["sample_id"] in sample_ids:
                yield from stored_prompt(row).texts("user")
