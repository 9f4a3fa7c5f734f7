"""The validated samples of all datasets, split into training and held-out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Self, TypeVar

from draftmill.drafters.eagle3.batch import MIN_OUTPUT_TOKENS
from draftmill.drafters.eagle3.samples import SampleRef, StatesShard
from draftmill.engines import TokenIds
from draftmill.errors import DataError
from draftmill.prompts.overlap import Benchmarks
from draftmill.prompts.prompt import Prompt
from draftmill.recipe import Recipe
from draftmill.stages.prompt_table import PROMPTS, stored_prompt
from draftmill.stages.stored_samples import Answered, Extracted
from draftmill.stages.verdicts import VERDICTS
from draftmill.store import Artifact, Link
from draftmill.store.tables import read_rows

Data = TypeVar("Data", bound=Answered)


@dataclass(frozen=True)
class DatasetArtifacts(Extracted):
    verdicts: Artifact


class Corpus:
    def __init__(
        self,
        datasets: Sequence[DatasetArtifacts],
        benchmarks: Benchmarks | None = None,
        *,
        keep_cut_off: bool = True,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self.names = sorted(dataset.name for dataset in datasets)
        # In an order of their own, so that reordering or renaming datasets in the recipe trains nothing again.
        self.datasets = sorted(datasets, key=lambda dataset: dataset.states.manifest.spec.fingerprint)
        self._benchmarks, self._keep_cut_off = benchmarks, keep_cut_off
        self.weights = {dataset.name: (weights or {}).get(dataset.name, 1.0) for dataset in self.datasets}

    @classmethod
    def of_recipe(cls, recipe: Recipe, datasets: Sequence[DatasetArtifacts], benchmarks: Benchmarks | None) -> Self:
        return cls(datasets, benchmarks, keep_cut_off=recipe.training.keep_cut_off, weights=recipe.weights)

    @property
    def is_online(self) -> bool:
        return self.datasets[0].is_online

    @property
    def layers(self) -> list[int]:
        return self.datasets[0].layers

    @property
    def selection(self) -> dict[str, Any]:
        """For a fingerprint: the settings that leave samples out, or repeat them."""
        return {
            **({"exclude": self._benchmarks.fingerprint} if self._benchmarks else {}),
            **({} if self._keep_cut_off else {"keep_cut_off": False}),
            **({} if set(self.weights.values()) == {1} else {"weights": list(self.weights.values())}),
        }

    def links(self) -> tuple[Link, ...]:
        """The verdicts' content covers the states' fingerprint, but their bytes stay out.

        A shard of states that is made again on a GPU can differ in its last bits, and that is no reason to train again.
        """
        return tuple(
            link for data in self.datasets for link in (data.generations.link(), data.verdicts.link_by_content())
        )

    def outputs(self, samples: Sequence[SampleRef]) -> Iterator[TokenIds]:
        wanted = {(sample.dataset, sample.sample_id) for sample in samples}
        for data in self.datasets:
            rows = read_rows(data.generations, ["sample_id", "output_ids"])
            yield from (row["output_ids"] for row in rows if (data.name, row["sample_id"]) in wanted)

    @property
    def left_out(self) -> dict[str, Counter[str]]:
        """For each dataset, how many sound samples are in a `benchmark`, `too_short`, `cut_off` or a `duplicate`."""
        return self._usable[1]

    @cached_property
    def _usable(self) -> tuple[list[tuple[float, SampleRef]], dict[str, Counter[str]]]:
        """Duplicates go here and not earlier, so that no dataset's artifacts depend on another's."""
        keyed: dict[str, tuple[float, SampleRef]] = {}
        left_out: dict[str, Counter[str]] = {dataset.name: Counter() for dataset in self.datasets}
        for dataset in by_claim(self.datasets, self.weights):
            shards = {shard.name: StatesShard(dataset.holder, shard) for shard in dataset.holder.shards()}
            overlapping = self._overlapping(dataset)
            for row in read_rows(dataset.verdicts, prefix=VERDICTS):
                sample_id = row["sample_id"]
                if row["quarantined"]:
                    continue
                if sample_id in overlapping:
                    left_out[dataset.name]["benchmark"] += 1
                elif why := why_unfit(row["output_tokens"], row["finish_reason"], keep_cut_off=self._keep_cut_off):
                    left_out[dataset.name][why] += 1
                elif sample_id in keyed:
                    left_out[dataset.name]["duplicate"] += 1
                else:
                    tokens = row["prompt_tokens"] + row["output_tokens"]
                    sample = SampleRef(
                        dataset.name, sample_id, row["prompt_tokens"], tokens, shards[row["states_shard"]]
                    )
                    keyed[sample_id] = row["split_key"], sample
        return list(keyed.values()), left_out

    def _overlapping(self, dataset: DatasetArtifacts) -> set[str]:
        if self._benchmarks is None:
            return set()
        return {
            row["sample_id"]
            for row in read_rows(dataset.prompts, ["sample_id", "messages", "tools"], PROMPTS)
            if overlaps(stored_prompt(row), self._benchmarks)
        }

    def split(self, held_out_share: float) -> tuple[list[SampleRef], list[SampleRef]]:
        """Training samples, then held-out ones."""
        keyed, _ = self._usable
        boundary = split_boundary({key for key, _ in keyed}, held_out_share)
        training = [sample for key, sample in keyed if key >= boundary and self.weights[sample.dataset]]
        if not training:
            raise DataError("no dataset with a weight above 0 has a sample to train on")
        return training, [sample for key, sample in keyed if key < boundary]

    def validation(
        self, held_out_share: float, share: float, max_tokens: int, longest: float = math.inf
    ) -> list[SampleRef]:
        """The training side's conversations next to the held-out ones: up to `share` of all, and never the last.

        One with more than `longest` tokens is passed over, so that a few can't take all of `max_tokens`.
        """
        keyed, _ = self._usable
        training = set(self.split(held_out_share)[0])
        pairs = sorted((pair for pair in keyed if pair[1] in training), key=lambda pair: (pair[0], pair[1].sample_id))
        conversations = [[sample for _, sample in turns] for _, turns in groupby(pairs, key=lambda pair: pair[0])]
        chosen: list[SampleRef] = []
        for turns in conversations[: min(int(share * len({key for key, _ in keyed})), len(conversations) - 1)]:
            if (tokens := sum(sample.tokens for sample in turns)) > longest:
                continue
            if (max_tokens := max_tokens - tokens) < 0:
                break
            chosen += turns
        return chosen


def by_claim(datasets: Iterable[Data], weights: Mapping[str, float]) -> list[Data]:
    """A prompt that several datasets have belongs to the first of these."""
    return sorted(datasets, key=lambda data: (-weights[data.name], data.generations.manifest.spec.fingerprint))


def why_unfit(output_tokens: int, finish_reason: str, *, keep_cut_off: bool) -> str | None:
    if output_tokens < MIN_OUTPUT_TOKENS:
        return "too_short"
    return "cut_off" if finish_reason == "length" and not keep_cut_off else None


def overlaps(prompt: Prompt, benchmarks: Benchmarks | None) -> bool:
    return benchmarks is not None and any(map(benchmarks.overlap, prompt.texts("user")))


def split_boundary(conversations: set[float], held_out_share: float) -> float:
    """Split keys below it are held out."""
    if len(conversations) < 2:
        raise DataError(
            f"training needs two different prompts with an answer of {MIN_OUTPUT_TOKENS} tokens or more, "
            f"one of them to hold out, and the datasets have {len(conversations)}"
        )
    # By chance, a few prompts can all fall on one side. Each side keeps at least one.
    ordered = sorted(conversations)
    return min(max(held_out_share, ordered[1]), ordered[-1])
