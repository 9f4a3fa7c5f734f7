"""The tasks that measure finished drafters: their served speed, and their acceptance on benchmark files."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from draftmill.drafters.stored import family_and_config, load_exported
from draftmill.engines.serving import ServerEngine
from draftmill.evaluation.benchmark_scores import Benchmark, Scorer
from draftmill.evaluation.results import BenchmarkScores
from draftmill.evaluation.servers import Servers
from draftmill.history.generating import drafter_to_generate_with, faster_engine
from draftmill.runtime.devices import claim_device, default_device
from draftmill.samples.dataset import PROMPT_COLUMNS, DatasetChain
from draftmill.samples.lineage import seen_by
from draftmill.samples.tables import PROMPTS, stored_prompt
from draftmill.stages.bench import Contender, bench
from draftmill.stages.evaluate import settings_for
from draftmill.stages.lookup import Lookup
from draftmill.stages.step import Node, chain_of
from draftmill.stages.workspace import Workspace
from draftmill.store.tables import read_rows
from draftmill.tasks.stages import StageResult, finished, open_all, retried_task


class Contest:
    """It is a plain class, so that Prefect doesn't search it for futures or copy it."""

    def __init__(self, servers: Servers, contenders: Sequence[Contender], asked_at: str | None = None) -> None:
        self.servers = servers
        self.contenders = contenders
        self.asked_at = asked_at


@retried_task("bench")
def bench_task(workspace: Workspace, contest: Contest) -> Any:
    workspace.engine.release()
    workspace.checker.release()
    return finished(bench(workspace.store, contest.servers, contest.contenders, contest.asked_at))


@retried_task("time the drafter")
def choose_engine_task(workspace: Workspace, stages: list[StageResult]) -> None:
    """Gives the workspace an engine that drafts, if answers are missing and the drafter would speed them up."""
    contender = drafter_to_generate_with(workspace)
    prompts = open_all(workspace.store, stages)
    lookup = Lookup(workspace, only_reusable=True, known=prompts)
    generated = [dataset.name for dataset in workspace.recipe.datasets if not dataset.imports_answers]
    asked = [made for node, made in prompts.items() if node.dataset in generated]
    found = (lookup.find(Node("generate", node.dataset)) for node in prompts if node.dataset in generated)
    if contender and not all(made and made.is_whole() for made in found):
        workspace.engine.release()  # A budget's earlier rounds have left it on the GPUs.
        workspace.checker.release()
        workspace.drafting_engine = faster_engine(workspace, contender, asked)


@retried_task("score benchmarks")
def score_benchmarks_task(
    workspace: Workspace, stages: list[StageResult], benchmarks: list[Benchmark]
) -> list[BenchmarkScores]:
    recipe, target, engine = workspace.recipe, workspace.target, workspace.engine
    claim_device()
    if isinstance(engine, ServerEngine):
        engine.connect()  # Before a drafter is on the GPU: a server refuses GPUs that are unevenly full.
    made = open_all(workspace.store, stages)
    drafters = {}
    seen = []
    for node in (node for node in made if node.stage == "export"):
        trained = made[Node("train", drafter=node.drafter)]
        family, _ = family_and_config(trained)
        drafter = family.drafter(load_exported(family, made[node], target), target, default_device())
        drafters[str(node.drafter)] = drafter, settings_for(recipe.evaluation, trained).draft_length
        seen.append(seen_by(trained))
    datasets = [chain_of(name, made) for name in recipe.weights]
    learnt = pl.concat(seen)
    longest = workspace.max_new_tokens
    layers = workspace.extraction.layers or ()
    sampling = workspace.served_sampling(datasets)
    scorer = Scorer(engine, layers, sampling, longest, target.shape.context_length, drafters)
    return [scorer.score(each.without(learnt, _texts_of(datasets, set(learnt["sample_id"])))) for each in benchmarks]


def _texts_of(datasets: list[DatasetChain], sample_ids: set[str]) -> Iterator[str]:
    for data in datasets:
        for row in read_rows(data.prompts, PROMPT_COLUMNS, PROMPTS):
            if row["sample_id"] in sample_ids:
                yield from stored_prompt(row).texts("user")
