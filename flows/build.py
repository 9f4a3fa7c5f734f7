"""The whole pipeline."""

import logging
import signal
from typing import Any

from prefect import flow
from prefect.futures import PrefectFuture, as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from draftmill.errors import DraftmillError, StoppedError, StoreUnreachableError, first_line
from draftmill.flows.result import RunResult, summarise
from draftmill.progress import stop_on_exit
from draftmill.recipe import DatasetSettings, Recipe, StageName, reaches
from draftmill.report.build import PAGE_FILE
from draftmill.tasks import stages as tasks
from draftmill.tasks.job import DatasetResults, Job, StageResult
from draftmill.tasks.report import report_task

logger = logging.getLogger(__name__)

# Threads, because all datasets share one engine.
_RUNNER: Any = ThreadPoolTaskRunner()


@flow(name="build-drafter", task_runner=_RUNNER, persist_result=False)
def build_drafter(recipe: Recipe, until: StageName = "evaluate") -> RunResult:
    """Take each dataset from prompts to validated hidden states, then train, export and evaluate a drafter."""
    # polars installs a SIGINT handler that restarts system calls, so Ctrl-C would not end the wait for a task.
    signal.siginterrupt(signal.SIGINT, True)
    job = Job(recipe, until)
    stages: list[StageResult] = []
    try:
        with stop_on_exit():
            try:
                _run_stages(job, until, stages)
            except DraftmillError as error:
                job.engine.release()
                raise _with_report(error, job, stages) from error
            result = summarise(job, stages)
            result.report = _report(job, stages, result.serve_command, None)
    finally:
        job.engine.release()
    return result


def _run_stages(job: Job, until: StageName, stages: list[StageResult]) -> None:
    """`stages` gets each result as it comes, and so has them after a failure too."""
    chains = _finish_all({dataset.name: _submit_chain(job, dataset, until) for dataset in job.recipe.datasets})
    stages += [result for chain in chains.values() for result in chain]
    if reaches(until, "train"):
        datasets = {
            name: DatasetResults(prompts=prompts, generations=generations, states=states, verdicts=verdicts)
            for name, (prompts, generations, states, verdicts) in chains.items()
        }
        stages.append(trained := tasks.train_task.submit(job, datasets).result())
        if reaches(until, "export"):
            stages.append(exported := tasks.export_task.submit(job, trained).result())
            if reaches(until, "evaluate"):
                stages.append(tasks.evaluate_task.submit(job, datasets, trained, exported).result())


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


def _submit_chain(job: Job, dataset: DatasetSettings, until: StageName) -> list[PrefectFuture[Any]]:
    # Prefect swaps each future for its result before the task that takes it runs.
    chain: list[Any] = [tasks.tokenize_task.submit(job, dataset)]
    if reaches(until, "generate"):
        chain.append(tasks.generate_task.submit(job, dataset.name, chain[0]))
    if reaches(until, "extract"):
        chain.append(tasks.extract_task.submit(job, dataset.name, chain[1]))
    if reaches(until, "validate"):
        chain.append(tasks.validate_task.submit(job, dataset.name, *chain))
    return chain


def _finish_all(chains: dict[str, list[PrefectFuture[Any]]]) -> dict[str, list[StageResult]]:
    """A dataset that fails lets the others finish and commit. Then the run fails, and names it."""
    names = {chain[-1]: name for name, chain in chains.items()}
    results: dict[str, list[StageResult]] = {}
    failures: dict[str, DraftmillError] = {}
    for last in as_completed(list(names)):
        name = names[last]
        try:
            results[name] = [future.result() for future in chains[name]]
        except DraftmillError as error:
            failures[name] = error
            if len(results) + len(failures) < len(chains):
                logger.error("%s failed, and the other datasets go on: %s", name, error)
    if failures:
        name, first = next(iter(failures.items()))
        others = f" (also failed: {', '.join(list(failures)[1:])})" if len(failures) > 1 else ""
        raise type(first)(f"dataset {name}: {first}{others}") from first
    return {name: results[name] for name in chains}
