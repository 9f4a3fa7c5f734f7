"""The task that runs one node of the graph, and the one that checks the disk budget."""

from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Completed

from draftmill.errors import StoppedError, TrainingError
from draftmill.planning.disk_budget import bytes_for_training, check_disk_budget
from draftmill.recipe import reaches
from draftmill.stages.graph import GRAPH, Node, Step
from draftmill.store import Artifact
from draftmill.store.recipes import note_work
from draftmill.tasks.results import StageResult, open_all
from draftmill.tasks.retries import RETRY_SECONDS, TRANSIENT_ERRORS, with_retries
from draftmill.workspace import Workspace


def _is_transient(task: object, task_run: object, state: State[Any]) -> bool:
    return isinstance(state.result(raise_on_failure=False), TRANSIENT_ERRORS)


def task_options(stage: str, run_name: str = "", *, retries: int = len(RETRY_SECONDS)) -> dict[str, Any]:
    return {
        "name": stage,
        "task_run_name": f"{stage} {run_name}".strip(),
        # The store is the cache. Prefect's own would stay Cached after an artifact is deleted.
        "cache_policy": NO_CACHE,
        "persist_result": False,
        "retries": retries,
        "retry_delay_seconds": list(RETRY_SECONDS),
        "retry_condition_fn": _is_transient,
    }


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


@task(**task_options("stage", retries=0))
def _run_node(
    workspace: Workspace, node: Node, inputs: list[StageResult], must_be_stored: bool, is_recipes_work: bool
) -> Any:
    store, label = workspace.store, str(node.dataset or node.drafter)

    def note(*paths: str) -> None:
        if is_recipes_work:
            starts = workspace.stored_starts if node.stage == "train" else []
            note_work(
                store.files, workspace.name, node.stage, label, [*paths, *starts, *(each.path for each in inputs)]
            )

    def attempt() -> Artifact:
        keep_answers = workspace.recipe.generation.keep_answers
        stage, step = GRAPH[node.stage], Step(workspace, node, open_all(store, inputs), keep_answers=keep_answers)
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
        if (made := stage.build(step)).path not in planned:
            note(made.path)
        return made

    try:
        return finished(with_retries(f"{node.stage} {label}", attempt), node.dataset, node.drafter)
    except StoppedError as error:
        return Cancelled(message=str(error), data=error)


@task(**task_options("check room"))
def disk_budget_task(workspace: Workspace, generations: list[StageResult]) -> None:
    opened = {str(result.dataset): workspace.store.open(result.path) for result in generations}
    drafters = workspace.drafters_for({name: made.manifest.stats["output_tokens"] for name, made in opened.items()})
    reserved = bytes_for_training(drafters.values()) if reaches(workspace.until, "train") else 0
    engine_kind = workspace.recipe.engine.kind
    check_disk_budget(workspace.store, workspace.extraction, workspace.target, engine_kind, opened, reserved)
