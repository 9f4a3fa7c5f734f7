"""The DAG that every flow runs some of."""

import logging
import signal
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal

from prefect.futures import PrefectFuture, as_completed

from draftmill.devices import guarded_by
from draftmill.errors import DraftmillError, RecipeError, StoppedError, StoreUnreachableError, first_line
from draftmill.flows.result import RunResult, summarise
from draftmill.inspection.judging import recipe_for_saved_drafter
from draftmill.progress import stop_on_exit, watching
from draftmill.recipe import DatasetSettings, Recipe, StageName, builds_ngram, reaches
from draftmill.recipe.base import as_list
from draftmill.report.build import PAGE_FILE
from draftmill.tasks import stages as tasks
from draftmill.tasks.gpu_slot import GpuSlot
from draftmill.tasks.job import DatasetResults, Job, StageResult
from draftmill.tasks.progress import ProgressBars
from draftmill.tasks.report import report_task
from draftmill.tasks.stored import find_dataset_task, latest_task
from draftmill.tasks.workers import dispatch_task

logger = logging.getLogger(__name__)

Chain = list[PrefectFuture[Any]]


@dataclass(frozen=True)
class Scope:
    since: Literal["tokenize", "train", "evaluate"] = "tokenize"
    """What comes before it must be in the store, and is never built."""
    until: StageName = "evaluate"
    on_workers: bool = False
    takes_gpu_slot: bool = True
    is_part: bool = False
    """Another run waits for this one, and moves the pointer and writes the report."""
    moves_latest: bool = True


def run_pipeline(recipe: Recipe, scope: Scope) -> RunResult:
    # polars installs a SIGINT handler that restarts system calls, so Ctrl-C would not end the wait for a task.
    signal.siginterrupt(signal.SIGINT, True)
    scope = replace(scope, until=recipe.last_stage(scope.until))
    if scope.on_workers and recipe.extraction.mode == "one_pass" and recipe.extraction.budget_gb:
        raise RecipeError(
            "extraction.budget_gb: workers that capture in one pass can't share it; leave one of them out"
        )
    job, slot = Job(recipe, scope.until), GpuSlot()
    stages: list[StageResult] = []
    with ExitStack() as stack:  # Left in the other order: the tasks stop, then the engine, and then the slot is free.
        stack.enter_context(job.store.in_use())
        stack.callback(slot.give_back)
        stack.callback(job.engine.release)
        stack.enter_context(stop_on_exit())
        stack.enter_context(watching(ProgressBars()))
        if scope.takes_gpu_slot:
            stack.enter_context(guarded_by(slot.take))
        try:
            _run_stages(job, scope, stages)
        except DraftmillError as error:
            if scope.is_part:
                raise
            job.engine.release()
            raise _with_report(error, job, stages) from error
        result = summarise(job, stages)
        if not scope.is_part:
            result.report = _report(job, stages, result.serve_commands, None)
    return result


def run_evaluation(recipe: Recipe, drafter: str | None, *, takes_gpu_slot: bool = True) -> RunResult:
    if not drafter:
        return run_pipeline(recipe, Scope(since="evaluate", takes_gpu_slot=takes_gpu_slot))
    scope = Scope(takes_gpu_slot=takes_gpu_slot, moves_latest=False)
    return run_pipeline(recipe_for_saved_drafter(recipe, drafter), scope)


def _run_stages(job: Job, scope: Scope, stages: list[StageResult]) -> None:
    """`stages` gets each result as it comes, and so has them after a failure too."""
    data, drafters = _Datasets([dataset.name for dataset in job.recipe.datasets]), job.recipe.drafters
    submit = _submit_generation if scope.since == "tokenize" else _submit_search
    data.finish({dataset.name: submit(job, dataset, scope) for dataset in job.recipe.datasets})
    ngram = None
    if "ngram" in drafters and builds_ngram(scope.until) and not data.failures:
        ngram = tasks.ngram_task.submit(job, {name: chain[:2] for name, chain in data.results.items()})
    if scope.since == "tokenize" and reaches(scope.until, "extract") and data.results:
        # Only now are the states of all datasets known by their size.
        generations = {name: chain[1] for name, chain in data.results.items()}
        tasks.room_task.submit(job, generations, reaches(scope.until, "train")).result()
        going_on = (dataset for dataset in job.recipe.datasets if dataset.name in data.results)
        data.finish({d.name: _submit_extraction(job, d, scope, data.results[d.name]) for d in going_on})
    data.raise_first_failure()

    stages += [result for chain in data.results.values() for result in chain]
    if reaches(scope.until, "validate") and scope.since == "tokenize" and scope.moves_latest and not scope.is_part:
        latest_task.submit(job, list(stages)).result()
    if ngram:
        stages.append(ngram.result())
    if reaches(scope.until, "train"):
        _run_eagle3(job, scope, data.results, stages)
    if scope.until == job.recipe.last_stage("evaluate") and scope.moves_latest:
        latest_task.submit(job, [stage for stage in stages if not stage.dataset]).result()


def _run_eagle3(job: Job, scope: Scope, chains: dict[str, list[StageResult]], stages: list[StageResult]) -> None:
    datasets = {
        name: DatasetResults(prompts=prompts, generations=generations, states=states, verdicts=verdicts)
        for name, (prompts, generations, states, verdicts) in chains.items()
    }
    stages.append(trained := tasks.train_task.submit(job, datasets, scope.since == "evaluate").result())
    if reaches(scope.until, "export"):
        stages.append(exported := tasks.export_task.submit(job, trained).result())
        if reaches(scope.until, "evaluate"):
            stages.append(tasks.evaluate_task.submit(job, datasets, trained, exported).result())


def _must_see_all_sizes(job: Job) -> bool:
    """Before a worker extracts. Otherwise it goes straight on, and so loads the target only once."""
    extraction = job.recipe.extraction
    return extraction.mode == "stored" and bool(extraction.budget_gb or job.store.files.free_bytes() is not None)


def _submit_generation(job: Job, dataset: DatasetSettings, scope: Scope) -> Chain:
    # Once a worker has built the dataset, the tasks here find it cached.
    whole = reaches(scope.until, "extract") and not _must_see_all_sizes(job)
    dispatched: Any = (
        [dispatch_task.submit(job, dataset, "validate" if whole else "generate")] if scope.on_workers else []
    )
    # Prefect swaps each future for its result before the task that takes it runs.
    chain: list[Any] = [tasks.tokenize_task.submit(job, dataset, return_state=False, wait_for=dispatched)]
    if reaches(scope.until, "generate"):
        chain.append(tasks.generate_task.submit(job, dataset.name, chain[0]))
    return [*dispatched, *chain]


def _submit_extraction(job: Job, dataset: DatasetSettings, scope: Scope, earlier: list[StageResult]) -> Chain:
    again = scope.on_workers and _must_see_all_sizes(job)
    dispatched: Any = [dispatch_task.submit(job, dataset, "validate")] if again else []
    chain: list[Any] = [
        tasks.extract_task.submit(job, dataset.name, earlier[1], return_state=False, wait_for=dispatched)
    ]
    if reaches(scope.until, "validate"):
        chain.append(tasks.validate_task.submit(job, dataset.name, earlier[0], earlier[1], chain[0]))
    return [*dispatched, *chain]


def _submit_search(job: Job, dataset: DatasetSettings, scope: Scope) -> Chain:
    return [find_dataset_task.submit(job, dataset, needs_states=reaches(scope.until, "train"))]


class _Datasets:
    """A dataset that fails lets the others finish and commit. Then the run fails, and names it."""

    def __init__(self, names: list[str]) -> None:
        self.results: dict[str, list[StageResult]] = {name: [] for name in names}
        self.failures: dict[str, DraftmillError] = {}

    def finish(self, chains: dict[str, Chain]) -> None:
        names = {chain[-1]: name for name, chain in chains.items()}
        for last in as_completed(list(names)):
            name = names[last]
            try:
                self.results[name] += [stage for future in chains[name] for stage in as_list(future.result())]
            except DraftmillError as error:
                self.failures[name] = error
                del self.results[name]
                if self.results:
                    logger.error("%s failed, and the other datasets go on: %s", name, error)

    def raise_first_failure(self) -> None:
        if self.failures:
            (name, first), *rest = self.failures.items()
            others = f" (also failed: {', '.join(name for name, _ in rest)})" if rest else ""
            raise type(first)(f"dataset {name}: {first}{others}") from first


def _report(job: Job, stages: list[StageResult], serve_commands: dict[str, str], failure: str | None) -> str:
    return f"{report_task.submit(job, stages, serve_commands, failure).result().uri}/{PAGE_FILE}"


def _with_report(error: DraftmillError, job: Job, stages: list[StageResult]) -> DraftmillError:
    note = ""
    if not isinstance(error, StoppedError | StoreUnreachableError):
        try:
            note = f"\nReport: {_report(job, stages, {}, str(error))}"
        except Exception as second:  # It must not hide the first.
            logger.warning("No report could be written: %s", first_line(second))
    return type(error)(f"{error}{note}")
