"""The task that scores a run's drafters on benchmark files."""

from typing import Any

from prefect import task

from draftmill.devices import claim_device, default_device
from draftmill.drafters.stored import family_and_config, load_exported
from draftmill.engines import Sampling
from draftmill.engines.serving import ServerEngine
from draftmill.evaluation.benchmark_scores import Benchmark, Scorer
from draftmill.stages.evaluate import settings_for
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
    drafters = {}
    for node, exported in open_all(workspace.store, (stage for stage in stages if stage.stage == "export")).items():
        trained = workspace.store.open(exported.manifest.spec.upstream[0].path)
        family, _ = family_and_config(trained)
        drafter = family.drafter(load_exported(family, exported, target), target, default_device())
        drafters[str(node.drafter)] = drafter, settings_for(recipe.evaluation, trained).draft_length
    generation, wanted = recipe.generation, recipe.evaluation.temperature
    sampling = Sampling(generation.temperature if wanted is None else wanted, generation.top_p)
    longest, layers = defaults.max_new_tokens(generation, target.shape), workspace.extraction.layers or ()
    scorer = Scorer(engine, layers, sampling, longest, target.shape.context_length, drafters)
    return [scorer.score(benchmark) for benchmark in benchmarks]
