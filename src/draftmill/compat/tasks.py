"""`Job`, and the released tasks, of which there was one for each stage."""

import logging
from collections.abc import Iterable
from typing import Any, Literal

from prefect import task
from pydantic import BaseModel

from draftmill.compat.data import Answered, DatasetArtifacts, Extracted
from draftmill.compat.preflight import check_room, overruled, to_checked, training_room
from draftmill.compat.stages import evaluate, ngram, train, train_spec
from draftmill.data.corpus import Corpus
from draftmill.data.online import OnlineStates
from draftmill.errors import TrainingError
from draftmill.flows.result import RunResult, summarise_run
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import DatasetSettings, Recipe, StageName
from draftmill.registry import DEFAULT_FAMILY, NGRAM
from draftmill.stages.export import export
from draftmill.stages.extract import extract
from draftmill.stages.generate import generate
from draftmill.stages.tokenize import tokenize
from draftmill.stages.validate import validate
from draftmill.store import Artifact
from draftmill.tasks.report import write_report_task
from draftmill.tasks.results import StageResult
from draftmill.tasks.stages import finished, task_options
from draftmill.tasks.stored import find_stored_task, move_latest_task
from draftmill.tasks.workers import run_on_worker_task
from draftmill.workspace import Workspace

logger = logging.getLogger(__name__)


class DatasetResults(BaseModel):
    prompts: StageResult
    generations: StageResult
    states: StageResult
    verdicts: StageResult


class Job(Workspace):
    def __init__(self, recipe: Recipe, until: StageName) -> None:
        opened = check_recipe(recipe, until)
        self.checked = checked = to_checked(opened)
        for note in overruled(recipe, checked.start) if checked.start else ():
            logger.warning("%s", note)
        recipe = checked.fitted(recipe)
        super().__init__(recipe, opened.store, opened.target, opened.template, opened.benchmarks, opened.starts, until)

    @Workspace.engine.setter  # type: ignore[attr-defined, untyped-decorator]
    def engine(self, engine: Any) -> None:
        self._engine = engine

    def open(self, result: StageResult) -> Artifact:
        return self.store.open(result.path)

    def corpus(self, datasets: dict[str, DatasetResults]) -> Corpus:
        opened = (
            DatasetArtifacts(name, **{kind: self.open(result) for kind, result in results})
            for name, results in datasets.items()
        )
        return self.corpus_of(list(opened))

    def online(self, corpus: Corpus) -> OnlineStates | None:
        return OnlineStates(self.engine, self.checker, self.recipe, corpus) if corpus.is_online else None


def _with_drafters(stages: Iterable[StageResult]) -> list[StageResult]:
    """Says whose each result is. A released one does not."""
    return [
        stage
        if stage.dataset or stage.drafter
        else stage.model_copy(update={"drafter": NGRAM if stage.stage == "ngram" else DEFAULT_FAMILY})
        for stage in stages
    ]


def summarise(job: Job, stages: list[StageResult]) -> RunResult:
    return summarise_run(job, _with_drafters(stages))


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


@task(**task_options("report"))
def report_task(job: Job, stages: list[StageResult], serve_commands: dict[str, str], failure: str | None) -> Any:
    return write_report_task.fn(job, _with_drafters(stages), serve_commands, failure)


@task(**task_options("find", "{dataset.name}"))
def find_dataset_task(job: Job, dataset: DatasetSettings, needs_states: bool) -> Any:
    recipe = job.recipe.model_copy(update={"drafters": (DEFAULT_FAMILY,), "datasets": (dataset,)})
    until: StageName = "train" if needs_states else "generate"
    workspace = Workspace(recipe, job.store, job.target, job.template, job.benchmarks, job.starts, until)
    return find_stored_task.fn(workspace, dataset)


@task(**task_options("latest"))
def latest_task(job: Job, stages: list[StageResult]) -> None:
    move_latest_task.fn(job, _with_drafters(stages))


@task(**task_options("dispatch", "{dataset.name}"))
def dispatch_task(job: Job, dataset: DatasetSettings, until: Literal["generate", "validate"]) -> Any:
    return run_on_worker_task.fn(job, dataset, until)
