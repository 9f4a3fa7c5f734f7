"""Generation on the heavy target with the standard run's best drafter, and without. See docs/benchmarks.md.

This is the timing by which `engine.launch.drafter` decides, on servers with the flags for generation. As with `auto`,
the best has the highest τ. The drafters are those that `standard_run.py` left in the store, or else they are trained.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from heavy_target import save_heavy
from quality_store import parser_with_overrides
from side_by_side import train_and_evaluate
from standard_run import RECIPE, parse_with_engine, say

from draftmill.engines.registry import SGLANG
from draftmill.engines.timing import time_server
from draftmill.evaluation.servers import ServedDrafter, Servers
from draftmill.history.generating import LEAST_SPEED_UP
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import load_recipe
from draftmill.runtime.devices import release_memory
from draftmill.stages.bench import Contender
from draftmill.stages.lookup import Lookup


def parse_options() -> argparse.Namespace:
    parser = parser_with_overrides(__doc__, RECIPE)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[32, 256])
    return parse_with_engine(parser)


def main(options: argparse.Namespace, heavy_folder: Path, stack: ExitStack) -> None:
    workspace = check_recipe(load_recipe(options.recipe, options.overrides))
    recipe, store = workspace.recipe, workspace.store
    keys = [*options.overrides, "evaluation.sweep_samples=0"]
    trained = {name: train_and_evaluate(options.recipe, keys, name) for name in workspace.drafters}
    release_memory()
    name = max(trained, key=lambda name: trained[name][1]["tau"])
    exported, results = trained[name]
    contender = Contender.of_export(name, store, store.open(exported), results, recipe.evaluation)
    save_heavy(workspace.target, heavy_folder)

    datasets = [Lookup(workspace).dataset(each) for each in recipe.weights]
    workload = workspace.servers(datasets, options.concurrency).workload
    heavy = replace(workspace.target, model=str(heavy_folder))
    servers = Servers(heavy, SGLANG.for_generation(recipe.engine), workload)
    with ThreadPoolExecutor() as threads:
        ways = None, ServedDrafter(contender.files, contender.speculations[0])
        alone, drafting = threads.map(lambda way: servers.start(way, stack), ways)
    say("The servers have started")
    plain = time_server(alone, workload, "plain", is_plain=True)
    drafted = time_server(drafting, workload, name, is_plain=False)

    print(f"| Requests | Alone | With {name} | The target generates |\n|---|---|---|---|")
    for without, timing in zip(plain.timings, drafted.timings, strict=True):
        speed_up = timing.tokens_per_second / without.tokens_per_second
        verdict = "with it" if speed_up >= LEAST_SPEED_UP else "alone"
        cells = f"{without.tokens_per_second:,.0f} tokens/s | {speed_up:.2f}x (τ {timing.tau:.2f})"
        print(f"| {timing.concurrency} | {cells} | {verdict} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as resources:
        main(parse_options(), Path(folder), resources)
