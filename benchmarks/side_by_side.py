"""Training several drafters on one card at once. A small step leaves the GPU idle for half its time."""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from quality_store import build

from draftmill.planning.preflight import check_recipe
from draftmill.recipe import load_recipe
from draftmill.runtime.devices import release_memory
from draftmill.stages.step import Node

JOBS = 3
"""More only take turns, and lose time in switching."""


def trainers(jobs: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))


def in_a_worker(job: Callable[..., Any], *arguments: Any) -> Any:
    """Hands the GPU's memory back after the job, since the worker lives on."""
    try:
        return job(*arguments)
    finally:
        release_memory()


def train_and_evaluate(recipe: Path, overrides: Sequence[str], name: str) -> tuple[str, dict[str, Any]]:
    """Gives the export's path, and the training's statistics with the held-out results. Nothing is served."""
    keys = [*overrides, "evaluation.served_samples=0", "evaluation.live_samples=0"]
    made = build(check_recipe(load_recipe(recipe, keys)), Node("evaluate", drafter=name))
    trained, exported, evaluated = (made[Node(stage, drafter=name)] for stage in ("train", "export", "evaluate"))
    return exported.path, {**trained.manifest.stats, **evaluated.manifest.stats[name]}


def validation_tau(results: dict[str, Any]) -> float:
    return max(epoch["tau"] for epoch in results["validation"]["by_epoch"])
