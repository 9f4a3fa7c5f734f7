"""Time and bytes at ten times the rows, the drafters and the days of `follow`. See docs/benchmarks.md.

The model is random, with four layers, and answers have up to 12 tokens. Times are this process's CPU seconds, with one
thread, so Prefect's server is left out. Bytes are those of new files in the store, where a hard link counts once.
"""

import argparse
import json
import logging
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from quality_store import build
from transformers import LlamaConfig

sys.path.insert(0, str(Path(__file__).parents[1]))

from draftmill import api
from draftmill.flows.build import follow_traffic
from draftmill.flows.server import prefect_api
from draftmill.history.stored_runs import id_of
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import Recipe, parse_recipe
from draftmill.stages.step import Node
from draftmill.store import Store
from tests.support.models import TINY, save_tiny_model


class Case:
    def __init__(self, folder: Path, model: Path) -> None:
        self._folder, self._model = Path(tempfile.mkdtemp(dir=folder)), model

    def recipe(self, rows: Sequence[int], **training: Any) -> Recipe:
        source = self._folder / "prompts.jsonl"
        text = "".join(json.dumps({"prompt": f"Tell me about number {row}"}) + "\n" for row in rows)
        if not source.exists() or source.read_text() != text:
            source.write_text(text)
        return parse_recipe(
            {
                "name": "growth",
                "store": str(self._folder / "store"),
                "target": {"model": str(self._model)},
                "datasets": [{"name": "prompts", "source": str(source)}],
                "drafters": "eagle3",
                "generation": {"max_new_tokens": 12},
                "extraction": {"shard_mb": 0.5},
                "training": {"draft_vocab_size": 128, **training},
                "evaluation": {"live_samples": 0, "sweep_samples": 0},
            }
        )

    def measure(self, title: str, job: Callable[[], object]) -> None:
        stored, started = self._bytes(), time.process_time()
        job()
        print(
            f"| {title} | {time.process_time() - started:.1f} s | {(self._bytes() - stored) / 1e6:.1f} MB |", flush=True
        )

    def _bytes(self) -> int:
        files = (file.stat() for file in (self._folder / "store").rglob("*") if file.is_file())
        return sum({file.st_ino: file.st_size for file in files}.values())


def rows(case: Case, count: int) -> None:
    def validate(numbers: Sequence[int]) -> None:
        build(check_recipe(case.recipe(numbers)), Node("validate", "prompts"))

    more = count // 100
    case.measure(f"{count:,} rows, afresh", lambda: validate(range(count)))
    case.measure(f"{count:,} rows, and 1% more at the top", lambda: validate(range(-more, count)))
    shuffled = random.Random(0).sample(range(-more, count + more), count + 2 * more)
    case.measure(f"{count:,} rows, and 1% more in another order", lambda: validate(shuffled))


def drafters(case: Case, counts: Sequence[int]) -> None:
    for seed in range(max(counts)):
        recipe = case.recipe(range(24), seed=seed, epochs=1, initialisation="head", state_loss=0, state_noise=0)
        build(check_recipe(recipe), Node("evaluate", drafter="eagle3"))
        if seed + 1 in counts:
            case.measure(f"`runs`, with {seed + 1} drafters", lambda recipe=recipe: api.runs(recipe))


def days(case: Case, rows_a_day: int, reported: Sequence[int]) -> None:
    """Each day's drafter is promoted, as one would be that had learnt from real traffic, and `gc` follows it."""

    def follow(day: int) -> None:
        recipe = case.recipe(range((day + 1) * rows_a_day))
        trained = next(stage for stage in follow_traffic(recipe).stages if stage.stage == "train")
        api.promote(recipe, id_of(Store(recipe.store).open(trained.path)))

    for day in range(max(reported) + 1):
        if day in reported:
            case.measure(f"`follow`, on day {day} of {rows_a_day} rows each", lambda day=day: follow(day))
        else:
            follow(day)
        api.gc(case.recipe(range((day + 1) * rows_a_day)), delete=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[400, 4000])
    parser.add_argument("--drafters", type=int, nargs="*", default=[30, 300])
    parser.add_argument("--days", type=int, nargs="*", default=[7, 70])
    parser.add_argument("--rows-a-day", type=int, default=300)
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["PREFECT_LOGGING_LEVEL"] = "ERROR"
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save_tiny_model(folder / "model", LlamaConfig(**TINY | {"num_hidden_layers": 4}))
        build(
            check_recipe(Case(folder, model).recipe(range(24))), Node("evaluate", drafter="eagle3")
        )  # It imports all.
        for count in options.rows:
            rows(Case(folder, model), count)
        if options.drafters:
            drafters(Case(folder, model), options.drafters)
        if options.days:
            with prefect_api():
                days(Case(folder, model), options.rows_a_day, options.days)


if __name__ == "__main__":
    main()
