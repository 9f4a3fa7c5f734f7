"""Validation's time beside extraction's, and its memory, on a recipe's stored generations. See docs/benchmarks.md."""

import argparse
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from draftmill.engines.registry import make_engine
from draftmill.integrity.checker import Checker
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import load_recipe
from draftmill.samples.dataset import DatasetChain
from draftmill.stages.extract import extract
from draftmill.stages.generate import generate
from draftmill.stages.tokenize import tokenize
from draftmill.stages.validate import validate
from draftmill.store import Store
from draftmill.target import defaults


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
    workspace = check_recipe(recipe, "validate")
    target = workspace.target
    engine = make_engine(target, recipe.engine, defaults.layers(recipe.extraction, target.shape))
    prompts = {
        dataset.name: tokenize(workspace.store, dataset, target, workspace.template) for dataset in recipe.datasets
    }
    answers = {
        name: generate(workspace.store, recipe.generation, target, engine, made, name) for name, made in prompts.items()
    }

    seconds: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:  # So that neither stage is cached.
        scratch, checker = Store(folder), Checker(target, workspace.template)
        with measured("extract", seconds):
            states = {
                name: extract(scratch, recipe.extraction, target, engine, made, name) for name, made in answers.items()
            }
        with measured("validate", seconds):
            datasets = [DatasetChain(name, [prompts[name], answers[name], states[name]]) for name in states]
            verdicts = [validate(scratch, recipe.validation, checker, engine, data) for data in datasets]
    engine.release()

    sizes = [shard.size for artifact in states.values() for shard in artifact.shards()]
    print(f"validation takes {seconds['validate'] / seconds['extract']:.1%} of extraction's time")
    print(f"{sum(sizes) / 1e6:,.0f} MB of states, in shards of at most {max(sizes) / 1e6:,.0f} MB")
    print("errors:", dict(sum((Counter(made.manifest.stats["findings"]) for made in verdicts), Counter())))


if __name__ == "__main__":
    main()
