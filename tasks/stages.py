"""The task that runs one node of the graph and retries it after a passing fault, and the results that tasks hand on.

Prefect's own count of retries never goes down, so five outages would end a run of days that lost nothing to them.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial, wraps
from typing import Any, ParamSpec, Self, TypeVar, cast

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Cancelled, Completed
from pydantic import BaseModel

from draftmill.errors import StoppedError, TrainingError, first_line
from draftmill.planning.disk_budget import bytes_for_training, check_disk_budget
from draftmill.recipe import StageName, reaches
from draftmill.runtime.progress import Meter, raise_if_stopped, watching
from draftmill.samples.stats import answer_stats
from draftmill.stages.graph import GRAPH
from draftmill.stages.step import Node, Step
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Store
from draftmill.store.pointers import note_work

logger = logging.getLogger(__name__)


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

TRANSIENT_ERRORS = (ConnectionError, TimeoutError)
RETRY_SECONDS = (2, 10, 30, 120, 300)


class StageResult(BaseModel):
    """A reference to an artifact. Tasks pass these, never data."""

    stage: str
    dataset: str | None
    cached: bool
    uri: str
    rows: int
    path: str
    """This is its path within the store."""
    drafter: str | None = None
    new: int | None = None
    """For `generate` and `extract`, this counts the rows that this run computed."""
    source_texts: int = 0
    """For `generate`, these rows keep the source's answer."""

    @classmethod
    def of(cls, artifact: Artifact, dataset: str | None = None, drafter: str | None = None) -> Self:
        counts = artifact.manifest.new_and_reused
        return cls(
            stage=artifact.manifest.spec.stage,
            dataset=dataset,
            cached=artifact.cached,
            uri=artifact.uri,
            rows=artifact.manifest.rows,
            path=artifact.path,
            drafter=drafter,
            new=counts and (0 if artifact.cached else counts[0]),
            source_texts=artifact.manifest.stats.get("source_texts", 0),
        )

    @property
    def reused(self) -> int:
        return 0 if self.new is None and not self.cached else self.rows - (self.new or 0) - self.source_texts

    @property
    def node(self) -> Node:
        return Node(cast(StageName, self.stage), self.dataset, self.drafter)


def open_all(store: Store, results: Iterable[StageResult]) -> dict[Node, Artifact]:
    return {result.node: store.open(result.path) for result in results}


def with_retries(label: str, attempt: Callable[[], Result]) -> Result:
    """Gives up once the waits are used up. An attempt that finds more work stored than the last starts them anew."""
    stored: Counter[str] = Counter()
    failures = 0

    def note_progress(meter: Meter) -> None:
        nonlocal failures
        if meter.resumed > stored[meter.label]:
            stored[meter.label], failures = meter.resumed, 0

    while True:
        try:
            with watching(note_progress):
                return attempt()
        except TRANSIENT_ERRORS as error:
            if failures == len(RETRY_SECONDS):
                raise
            logger.warning("%s is tried again in %g s, after: %s", label, RETRY_SECONDS[failures], first_line(error))
        until = time.monotonic() + RETRY_SECONDS[failures]
        failures = failures + 1
        while time.monotonic() < until:
            raise_if_stopped()
            time.sleep(0.1)


def task_options(name: str, run_name: str = "") -> dict[str, Any]:
    return {
        "name": name,
        "task_run_name": f"{name} {run_name}".strip(),
        # The store is the cache. Prefect's own would stay Cached after an artifact is deleted.
        "cache_policy": NO_CACHE,
        "persist_result": False,
    }


def retried_task(name: str, run_name: str = "") -> Callable[[Callable[Arguments, Result]], Task[Arguments, Result]]:
    """Makes a task that `with_retries` tries again. Prefect's own retries can't start anew after progress."""

    def decorate(function: Callable[Arguments, Result]) -> Task[Arguments, Result]:
        @wraps(function)
        def retried(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            return with_retries(name, partial(function, *arguments, **keywords))

        return Task(retried, **task_options(name, run_name))

    return decorate


def finished(artifact: Artifact, dataset: str | None = None, drafter: str | None = None) -> Any:
    """Makes a task's final state, so that it can be named Cached. The task's future gives the `StageResult` inside."""
    result = StageResult.of(artifact, dataset, drafter)
    return Completed(name="Cached" if artifact.cached else "Completed", message=artifact.uri, data=result)


def submit_node(
    workspace: Workspace,
    node: Node,
    inputs: list[Any],
    *,
    wait_for: Any = (),
    must_be_stored: bool = False,
    is_recipes_work: bool = True,
) -> Any:
    """Starts a node's task, under its stage's name. `inputs` are `StageResult`s, or futures of them.

    What `is_recipes_work` is safe from `gc` until a later run of the recipe replaces it, even if this one is killed.
    """
    has_several = len(workspace.recipe.trained_drafters) > 1
    label = node.dataset or (node.drafter if has_several and GRAPH[node.stage].per == "drafter" else "")
    named: Any = _run_node.with_options(name=node.stage, task_run_name=f"{node.stage} {label}".strip())
    return named.submit(workspace, node, inputs, must_be_stored, is_recipes_work, wait_for=list(wait_for))


@task(**task_options("stage"))
def _run_node(
    workspace: Workspace, node: Node, inputs: list[StageResult], must_be_stored: bool, is_recipes_work: bool
) -> Any:
    store = workspace.store
    label = str(node.dataset or node.drafter)

    def note(*paths: str) -> None:
        if is_recipes_work:
            starts = workspace.stored_starts if node.stage == "train" else []
            note_work(
                store.files, workspace.name, node.stage, label, [*paths, *starts, *(each.path for each in inputs)]
            )

    def attempt() -> Artifact:
        keep_answers = workspace.recipe.generation.keep_answers
        stage = GRAPH[node.stage]
        step = Step(workspace, node, open_all(store, inputs), keep_answers=keep_answers)
        if must_be_stored and not workspace.store.find(stage.spec(step)):
            raise TrainingError(
                "the store has no drafter for these settings; give those of its run, or run train first"
            )
        if not stage.after:  # Finding its place would read the source a second time, and it has little to resume.
            made = stage.build(step)
            note(made.path)
            return made
        planned = [store.locate(spec) for spec in (stage.spec(step), *stage.also_writes(step))]
        note(*planned)
        made = stage.build(step)
        if made.path not in planned:
            note(made.path)
        return made

    try:
        return finished(with_retries(f"{node.stage} {label}", attempt), node.dataset, node.drafter)
    except StoppedError as error:
        return Cancelled(message=str(error), data=error)


@retried_task("check room")
def disk_budget_task(workspace: Workspace, generations: list[StageResult]) -> None:
    opened = {str(result.dataset): workspace.store.open(result.path) for result in generations}
    drafters = workspace.drafters_for({name: answer_stats(made)["output_tokens"] for name, made in opened.items()})
    reserved = bytes_for_training(drafters.values()) if reaches(workspace.until, "train") else 0
    engine_kind = workspace.recipe.engine.kind
    check_disk_budget(workspace.store, workspace.extraction, workspace.target, engine_kind, opened, reserved)
