"""Validation's time beside extraction's, and its memory, on a recipe's stored generations. See docs/benchmarks.md."""

import argparse
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from draftmill.planning.preflight import check_recipe
from draftmill.recipe import StageName, load_recipe
from draftmill.stages.graph import GRAPH
from draftmill.stages.step import Node, Step
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Store


@contextmanager
def measured(label: str, seconds: dict[str, float]) -> Iterator[None]:
    process, done = psutil.Process(), threading.Event()
    memory = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            memory.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    yield
    seconds[label] = time.perf_counter() - started
    done.set()
    print(
        f"{label}: {seconds[label]:.1f} s; memory rose by at most {(max(memory) - memory[0]) / 1e6:,.0f} MB", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--set", action="append", default=[], dest="overrides")
    arguments = parser.parse_args()
    recipe = load_recipe(arguments.recipe, arguments.overrides)
    workspace = check_recipe(recipe, "extract")  # Then extraction makes none of the checks ahead.
    made: dict[Node, Artifact] = {}

    def build(workspace: Workspace, stage: StageName) -> list[Artifact]:
        nodes = [Node(stage, dataset.name) for dataset in recipe.datasets]
        for node in nodes:
            made[node] = GRAPH[stage].build(Step(workspace, node, made))
        return [made[node] for node in nodes]

    build(workspace, "tokenize")
    build(workspace, "generate")
    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        workspace.store = Store(folder)  # So that neither stage is cached.
        with measured("extract", seconds):
            states = build(workspace, "extract")
        with measured("validate", seconds):
            verdicts = build(workspace, "validate")
    workspace.engine.release()

    sizes = [shard.size for artifact in states for shard in artifact.shards()]
    print(f"validation takes {seconds['validate'] / seconds['extract']:.1%} of extraction's time")
    print(f"{sum(sizes) / 1e6:,.0f} MB of states, in shards of at most {max(sizes) / 1e6:,.0f} MB")
    print("errors:", dict(sum((Counter(made.manifest.stats["findings"]) for made in verdicts), Counter())))


if __name__ == "__main__":
    main()
