"""Acceptance on every row of a benchmark file. The target answers each prompt now, and nothing is stored."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import polars as pl

from draftmill.drafters import Acceptance
from draftmill.drafters.family import ReplayingDrafter
from draftmill.engines import Engine, ExtractionRequest, GenerationRequest, Refusal, Sampling, TokenIds
from draftmill.errors import DataError
from draftmill.evaluation.replay import replayed
from draftmill.evaluation.results import BenchmarkAcceptance, BenchmarkScores
from draftmill.prompts.benchmarks import Benchmarks
from draftmill.prompts.drawing import draw_rows
from draftmill.prompts.prompt import Prompt
from draftmill.prompts.reader import Kept, PromptReader
from draftmill.prompts.rows import column_name
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings
from draftmill.runtime.progress import track
from draftmill.store.states import SampleStates, with_layers

logger = logging.getLogger(__name__)

_CATEGORY_COLUMNS = ("category", "subject", "task", "domain")
_PROMPTS_AT_ONCE = 64
"""Their states are held in memory together."""


@dataclass(frozen=True)
class Benchmark:
    source: str
    prompts: list[Kept[TokenIds]]
    categories: dict[str, str]
    """This has each prompt's category by its id, if its row has one."""
    set_aside: list[str]
    """The place and the reason of each row that gave no prompt."""
    overlapping: int = 0
    """Rows that are left out, since a drafter has learnt them."""

    def without(self, seen: pl.DataFrame, trained_texts: Iterable[str]) -> Self:
        """Leaves out the prompts that are among the `seen`, or that overlap a text as `training.exclude` judges it."""
        index = Benchmarks(text for kept in self.prompts for text in kept.prompt.texts("user"))
        leaked = {run for text in trained_texts for run in index.shared_with(text)}
        ids, keys = set(seen["sample_id"]), set(seen["split_key"])

        def is_new(prompt: Prompt) -> bool:
            shared = (run for text in prompt.texts("user") for run in index.shared_with(text))
            return prompt.id not in ids and prompt.split_key not in keys and leaked.isdisjoint(shared)

        new = [kept for kept in self.prompts if is_new(kept.prompt)]
        return replace(self, prompts=new, overlapping=len(self.prompts) - len(new))


def describe_rows(scores: BenchmarkScores) -> str:
    """Says what became of the rows of a benchmark that was scored."""
    overlap = f", {scores['overlapping']:,} left out since they overlap the training data" * bool(scores["overlapping"])
    return f"{scores['source']}: {scores['rows']:,} rows scored, {len(scores['set_aside']):,} set aside{overlap}"


def read_benchmark(dataset: DatasetSettings, encode: Callable[[Prompt], TokenIds]) -> Benchmark:
    """Takes the first turn of each row."""
    source = resolve_source(dataset)
    items = list(PromptReader(dataset, source, encode))
    prompts = [item for item in items if isinstance(item, Kept)]
    set_aside = [item.for_logs for item in items if not isinstance(item, Kept) and not item.row_kept]
    if not prompts:
        raise DataError(f"{dataset.source} has no prompts" + "".join(f"; {reason}" for reason in set_aside[:1]))
    if set_aside:
        logger.warning("%s: %d rows are not scored; %s", dataset.source, len(set_aside), set_aside[0])
    by_place = {row.place: _category(row.value) for row in draw_rows(source, dataset)}
    categories = {kept.prompt.id: category for kept in prompts if (category := by_place.get(kept.place))}
    return Benchmark(dataset.source, prompts, categories, set_aside)


def _category(row: Any) -> str | None:
    columns = {column_name(name): value for name, value in row.items()} if isinstance(row, dict) else {}
    values = (columns.get(name) for name in _CATEGORY_COLUMNS)
    return next((str(value) for value in values if isinstance(value, str | int) and 0 < len(str(value)) <= 64), None)


@dataclass(frozen=True)
class Scorer:
    engine: Engine
    layers: Sequence[int]
    """These are all that the engine captures. Each drafter reads its own among them."""
    sampling: Sampling
    max_new_tokens: int
    context_length: int
    drafters: Mapping[str, tuple[ReplayingDrafter, int]]
    """Each comes with its draft length."""

    def score(self, benchmark: Benchmark) -> BenchmarkScores:
        categories = sorted(set(benchmark.categories.values()))
        totals = {
            name: {key: Acceptance(length) for key in (None, *categories)}
            for name, (_, length) in self.drafters.items()
        }
        waiting = iter(benchmark.prompts)
        refused = list(benchmark.set_aside)
        scored = 0
        with track("score the benchmark", "prompts", len(benchmark.prompts)) as meter:
            while group := list(islice(waiting, _PROMPTS_AT_ONCE)):
                for result in self._answered(group):
                    meter.advance()
                    if isinstance(result, Refusal):
                        refused.append(f"{result.sample_id}: {result.reason}")
                        continue
                    scored += 1
                    for name, (drafter, length) in self.drafters.items():
                        counts = replayed(drafter, [with_layers(result, self.layers, drafter.layers)], length)
                        for key in {None, benchmark.categories.get(result.sample_id)}:
                            totals[name][key].add(counts)
        drafters: dict[str, BenchmarkAcceptance] = {
            name: {**own[None].summary(), "by_category": {key: own[key].summary() for key in categories}}
            for name, own in totals.items()
        }
        return {
            "source": benchmark.source,
            "rows": scored,
            "set_aside": refused,
            "overlapping": benchmark.overlapping,
            "drafters": drafters,
        }

    def _answered(self, group: list[Kept[TokenIds]]) -> list[SampleStates | Refusal]:
        prompts = {kept.prompt.id: kept.prepared for kept in group}
        requests = [
            GenerationRequest(key, ids, min(self.max_new_tokens, self.context_length - len(ids)), int(key, 16) % 2**31)
            for key, ids in prompts.items()
        ]
        results: list[SampleStates | Refusal] = []
        whole = []
        for answer in self.engine.generate([requests], self.sampling):
            if isinstance(answer, Refusal):
                results.append(answer)
            else:
                tokens = np.concatenate([prompts[answer.sample_id], answer.output_ids], dtype=np.int32)
                whole.append(ExtractionRequest(answer.sample_id, tokens, len(prompts[answer.sample_id])))
        return [*results, *self.engine.extract([whole], self.layers)]
