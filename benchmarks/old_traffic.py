"""What `follow` keeps of its τ on earlier traffic, once only another kind arrives. See docs/benchmarks.md.

A drafter learns `code`, and then follows days of `chat`: with the bounded share of old samples, and with none. Each
day's drafter is promoted. The figures are held-out τ, and the target is SmolLM2-135M.
"""

import argparse
import logging
import os
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

from draftmill import api
from draftmill.evaluation.results import results_in
from draftmill.flows.build import follow_traffic
from draftmill.flows.server import prefect_api
from draftmill.history.stored_runs import id_of
from draftmill.recipe import Recipe, parse_recipe
from draftmill.store import Store


def recipe_on(day: int, options: argparse.Namespace, store: Path) -> Recipe:
    limits = {"code": options.first_rows, "chat": day * options.rows_a_day}
    datasets = [
        {"name": name, "source": str(options.prompts / f"{name}.jsonl"), "limit": limit, "shuffle": False}
        for name, limit in limits.items()
        if limit
    ]
    return parse_recipe(
        {
            "name": "old-traffic",
            "store": str(store),
            "target": {"model": options.model},
            "datasets": datasets,
            "drafters": "eagle3",
            "generation": {"max_new_tokens": 24, "temperature": 0},
            "training": {"epochs": 2, "held_out": 0.15, "validation": 0},
            "evaluation": {"live_samples": 0, "sweep_samples": 0},
        }
    )


def follow(recipe: Recipe, title: str) -> None:
    store = Store(recipe.store)
    made = {stage.stage: stage.path for stage in follow_traffic(recipe).stages if stage.stage in ("train", "evaluate")}
    trained = store.open(made["train"])
    api.promote(recipe, id_of(trained))
    by_dataset = results_in(store.open(made["evaluate"]))["by_dataset"]
    taus = " | ".join(f"{by_dataset[name]['tau']:.3f}" if name in by_dataset else "" for name in ("code", "chat"))
    print(f"| {title} | {trained.manifest.rows} | {taus} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=Path, default=Path(__file__).with_name("data"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--first-rows", type=int, default=640)
    parser.add_argument("--rows-a-day", type=int, default=256)
    parser.add_argument("--days", type=int, default=2)
    options = parser.parse_args()
    os.environ["PREFECT_LOGGING_LEVEL"] = "ERROR"
    logging.disable(logging.WARNING)
    print("| Drafter | Samples trained on | τ on `code` | τ on `chat` |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name, prefect_api():
        default, without = Path(name, "default"), Path(name, "without")
        follow(recipe_on(0, options, default), "The first")
        shutil.copytree(default, without)
        no_old = patch.multiple("draftmill.history.following", OLD_FOR_EACH_NEW=0, FEWEST_OLD=0)
        for store, title, rule in ((default, "by default", nullcontext()), (without, "with no old samples", no_old)):
            with rule:
                for day in range(1, options.days + 1):
                    follow(recipe_on(day, options, store), f"Day {day}, {title}")


if __name__ == "__main__":
    main()
