"""One task for each stage."""

from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Completed

from draftmill.errors import TrainingError
from draftmill.recipe import DatasetSettings
from draftmill.stages.evaluate import evaluate
from draftmill.stages.export import export
from draftmill.stages.extract import extract
from draftmill.stages.generate import generate
from draftmill.stages.ngram import ngram
from draftmill.stages.room import check_room, training_room
from draftmill.stages.stored_samples import Answered, Extracted
from draftmill.stages.tokenize import tokenize
from draftmill.stages.train import train, train_spec
from draftmill.stages.validate import validate
from draftmill.store import Artifact
from draftmill.tasks.job import DatasetResults, Job, StageResult


def _is_transient(task: object, task_run: object, state: State[Any]) -> bool:
    return isinstance(state.result(raise_on_failure=False), ConnectionError | TimeoutError)


def task_options(stage: str, run_name: str = "") -> dict[str, Any]:
    return {
        "name": stage,
        "task_run_name": f"{stage} {run_name}".strip(),
        # The store is the cache. Prefect's own would stay Cached after an artifact is deleted.
        "cache_policy": NO_CACHE,
        "persist_result": False,
        "retries": 5,
        "retry_delay_seconds": [2, 10, 30, 120, 300],
        "retry_condition_fn": _is_transient,
    }


def finished(artifact: Artifact, dataset: str | None = None) -> Any:
    """A state, so that it can be named Cached. The task's future gives the `StageResult` inside."""
    result = StageResult.of(artifact, dataset)
    return Completed(name="Cached" if artifact.cached else "Completed", message=artifact.uri, data=result)


@task(**task_options("tokenize", "{dataset.name}"))
def tokenize_task(job: Job, dataset: DatasetSettings) -> Any:
    return finished(tokenize(job.store, dataset, job.target, job.template), dataset.name)


@task(**task_options("generate", "{dataset}"))
def generate_task(job: Job, dataset: str, prompts: StageResult) -> Any:
    generations = generate(
        job.store, job.recipe.generation, job.target, job.engine, job.open(prompts), dataset, job.one_pass
    )
    return finished(generations, dataset)


@task(**task_options("ngram"))
def ngram_task(job: Job, chains: dict[str, list[StageResult]]) -> Any:
    datasets = [Answered(name, job.open(chain[0]), job.open(chain[1])) for name, chain in chains.items()]
    return finished(ngram(job.recipe, job.checked, datasets))


@task(**task_options("check room"))
def room_task(job: Job, generations: dict[str, StageResult], trains: bool) -> None:
    opened = {name: job.open(result) for name, result in generations.items()}
    reserved = training_room(job.recipe, job.checked) if trains else 0
    check_room(job.store, job.recipe.extraction, job.target, job.engine.kind, opened, reserved)


@task(**task_options("extract", "{dataset}"))
def extract_task(job: Job, dataset: str, generations: StageResult) -> Any:
    states = extract(job.store, job.recipe.extraction, job.target, job.engine, job.open(generations), dataset)
    return finished(states, dataset)


@task(**task_options("validate", "{dataset}"))
def validate_task(job: Job, dataset: str, prompts: StageResult, generations: StageResult, states: StageResult) -> Any:
    data = Extracted(dataset, job.open(prompts), job.open(generations), job.open(states))
    verdicts = validate(job.store, job.recipe.validation, job.checker, job.engine, data)
    return finished(verdicts, dataset)


@task(**task_options("train"))
def train_task(job: Job, datasets: dict[str, DatasetResults], must_be_stored: bool) -> Any:
    corpus, settings = job.corpus(datasets), job.recipe.training
    if not corpus.is_online:
        job.engine.release()
        job.checker.release()
    if must_be_stored and not job.store.find(train_spec(settings, job.target, corpus)):
        raise TrainingError("the store has no drafter for these settings; give those of its run, or run train first")
    return finished(train(job.store, settings, job.target, corpus, job.online(corpus)))


@task(**task_options("export"))
def export_task(job: Job, trained: StageResult) -> Any:
    return finished(export(job.store, job.target, job.open(trained), job.recipe.export))


@task(**task_options("evaluate"))
def evaluate_task(job: Job, datasets: dict[str, DatasetResults], trained: StageResult, exported: StageResult) -> Any:
    corpus, settings = job.corpus(datasets), job.recipe.evaluation
    drafter = job.open(trained), job.open(exported)
    return finished(
        evaluate(
            job.store, settings, job.target, job.engine, corpus, *drafter, job.online(corpus), job.recipe.training.init
        )
    )
