"""The whole pipeline, for the command line and for Python."""

from typing import Any

from prefect import flow
from prefect.task_runners import ThreadPoolTaskRunner

from draftmill.devices import default_device
from draftmill.flows.pipeline import Scope, run_evaluation, run_pipeline
from draftmill.flows.result import RunResult
from draftmill.recipe import Recipe, StageName

# Threads, because all datasets share one engine.
FLOW_OPTIONS: dict[str, Any] = {"task_runner": ThreadPoolTaskRunner(), "persist_result": False}


@flow(name="build-drafter", **FLOW_OPTIONS)
def build_drafter(recipe: Recipe, until: StageName = "evaluate") -> RunResult:
    """Take each dataset from prompts to validated hidden states, then train, export and evaluate a drafter."""
    return run_pipeline(recipe, Scope(until=until, takes_gpu_slot=default_device().type == "cuda"))


@flow(name="evaluate-drafter", **FLOW_OPTIONS)
def evaluate_drafter(recipe: Recipe, drafter: str | None = None) -> RunResult:
    """Measure the recipe's stored drafter, or a saved one from a folder or the hub. Nothing is trained."""
    return run_evaluation(recipe, drafter, takes_gpu_slot=default_device().type == "cuda")
