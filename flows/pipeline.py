"""The DAG that every flow runs some of."""

import logging
import signal
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from prefect.futures import PrefectFuture, as_completed

from draftmill.devices import guarded_by
from draftmill.errors import DraftmillError, StoppedError, StoreUnreachableError, first_line
from draftmill.flows.result import RunResult, summarise
from draftmill.progress import stop_on_exit, watching
from draftmill.recipe import DatasetSettings, Recipe, StageName, reaches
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


def run_pipeline(recipe: Recipe, scope: Scope) -> RunResult:
    # polars installs a SIGINT handler that restarts system calls, so Ctrl-C would not end the wait for a task.
    signal.siginterrupt(signal.SIGINT, True)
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
            result.report = _report(job, stages, result.serve_command, None)
    return result


def _run_stages(job: Job, scope: Scope, stages: list[StageResult]) -> None:
    """`stages` gets each result as it comes, and so has them after a failure too."""
    submit = _submit_chain if scope.since == "tokenize" else _submit_search
    chains = _finish_all({dataset.name: submit(job, dataset, scope) for dataset in job.recipe.datasets})
    stages += [result for chain in chains.values() for result in chain]
    if reaches(scope.until, "validate") and scope.since == "tokenize" and not scope.is_part:
        latest_task.submit(job, list(stages)).result()
    if not reaches(scope.until, "train"):
        return
    datasets = {
        name: DatasetResults(prompts=prompts, generations=generations, states=states, verdicts=verdicts)
        for name, (prompts, generations, states, verdicts) in chains.items()
    }
    stages.append(trained := tasks.train_task.submit(job, datasets, scope.since == "evaluate").result())
    if reaches(scope.until, "export"):
        stages.append(exported := tasks.export_task.submit(job, trained).result())
        if reaches(scope.until, "evaluate"):
            stages.append(tasks.evaluate_task.submit(job, datasets, trained, exported).result())
            latest_task.submit(job, stages[-3:]).result()


def _submit_chain(job: Job, dataset: DatasetSettings, scope: Scope) -> Chain:
    # Once a worker has built the dataset, the tasks here find it cached.
    dispatched: Any = [dispatch_task.submit(job, dataset)] if scope.on_workers else []
    # Prefect swaps each future for its result before the task that takes it runs.
    chain: list[Any] = [tasks.tokenize_task.submit(job, dataset, return_state=False, wait_for=dispatched)]
    if reaches(scope.until, "generate"):
        chain.append(tasks.generate_task.submit(job, dataset.name, chain[0]))
    if reaches(scope.until, "extract"):
        chain.append(tasks.extract_task.submit(job, dataset.name, chain[1]))
    if reaches(scope.until, "validate"):
        chain.append(tasks.validate_task.submit(job, dataset.name, *chain))
    return [*dispatched, *chain]


def _submit_search(job: Job, dataset: DatasetSettings, scope: Scope) -> Chain:
    return [find_dataset_task.submit(job, dataset)]


def _finish_all(chains: dict[str, Chain]) -> dict[str, list[StageResult]]:
    """A dataset that fails lets the others finish and commit. Then the run fails, and names it."""
    names = {chain[-1]: name for name, chain in chains.items()}
    results: dict[str, list[StageResult]] = {}
    failures: dict[str, DraftmillError] = {}
    for last in as_completed(list(names)):
        name = names[last]
        try:
            results[name] = [stage for future in chains[name] for stage in as_list(future.result())]
        except DraftmillError as error:
            failures[name] = error
            if len(results) + len(failures) < len(chains):
                logger.error("%s failed, and the other datasets go on: %s", name, error)
    if failures:
        name, first = next(iter(failures.items()))
        others = f" (also failed: {', '.join(list(failures)[1:])})" if len(failures) > 1 else ""
        raise type(first)(f"dataset {name}: {first}{others}") from first
    return {name: results[name] for name in chains}


def _report(job: Job, stages: list[StageResult], serve_command: str | None, failure: str | None) -> str:
    return f"{report_task.submit(job, stages, serve_command, failure).result().uri}/{PAGE_FILE}"


def _with_report(error: DraftmillError, job: Job, stages: list[StageResult]) -> DraftmillError:
    note = ""
    if not isinstance(error, StoppedError | StoreUnreachableError):
        try:
            note = f"\nReport: {_report(job, stages, None, str(error))}"
        except Exception as second:  # It must not hide the first.
            logger.warning("No report could be written: %s", first_line(second))
    return type(error)(f"{error}{note}")
