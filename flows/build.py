"""The whole pipeline, for the command line and for Python."""

from collections.abc import Sequence
from typing import Any

from prefect import flow
from prefect.task_runners import ThreadPoolTaskRunner

from draftmill.flows.pipeline import Scope, run_evaluation, run_following, run_pipeline
from draftmill.flows.result import RunResult
from draftmill.history.scaling import on_share
from draftmill.recipe import Recipe, StageName
from draftmill.runtime.devices import default_device

# Threads, because all datasets share one engine.
FLOW_OPTIONS: dict[str, Any] = {"task_runner": ThreadPoolTaskRunner(), "persist_result": False}


@flow(name="build-drafter", **FLOW_OPTIONS)
def build_drafter(recipe: Recipe, until: StageName = "evaluate") -> RunResult:
    """Take each dataset from prompts to validated hidden states, then train, export and evaluate a drafter."""
    return run_pipeline(recipe, Scope(until=until, takes_gpu_slot=default_device().type == "cuda"))


@flow(name="evaluate-drafter", **FLOW_OPTIONS)
def evaluate_drafter(
    recipe: Recipe, drafter: str | None = None, drafter_id: str | None = None, prompts: Sequence[str] = ()
) -> RunResult:
    """Measure the recipe's stored drafter, or a saved one from a folder or the hub. Nothing is trained."""
    return run_evaluation(
        recipe, drafter, takes_gpu_slot=default_device().type == "cuda", drafter_id=drafter_id, prompts=prompts
    )


@flow(name="follow-traffic", **FLOW_OPTIONS)
def follow_traffic(recipe: Recipe, only_if_better: bool = False) -> RunResult:
    """Take in what is new in the sources, and train on from the latest drafter."""
    return run_following(recipe, Scope(takes_gpu_slot=default_device().type == "cuda", only_if_better=only_if_better))


@flow(name="train-on-shares", **FLOW_OPTIONS)
def train_on_shares(recipe: Recipe, shares: Sequence[float]) -> list[RunResult]:
    """Train on nested shares of the stored states, to see what more data would give. The latest drafter stays."""
    scope = Scope(
        since="train", takes_gpu_slot=default_device().type == "cuda", moves_latest=False, measures_speed=False
    )
    return [run_pipeline(on_share(recipe, share), scope) for share in shares]
