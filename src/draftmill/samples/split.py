"""The validated samples of all datasets, split into training and held-out."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import polars as pl

from draftmill.engines import TokenIds
from draftmill.errors import DataError
from draftmill.prompts.benchmarks import Benchmarks
from draftmill.prompts.prompt import Prompt
from draftmill.recipe import Recipe
from draftmill.samples.dataset import PROMPT_COLUMNS, DatasetChain
from draftmill.samples.stats import answer_stats
from draftmill.samples.tables import PROMPTS, VERDICTS, passing_content, read_frame, stored_prompt
from draftmill.store import Link, Spec
from draftmill.store.states.index import MIN_OUTPUT_TOKENS, SampleRef, StatesShard
from draftmill.store.tables import read_rows

_TOKENS = pl.col("prompt_tokens") + pl.col("output_tokens")


class SampleSet:
    """This is one drafter's view of the data. It reads `layers`, which by default are all that were captured."""

    def __init__(
        self,
        datasets: Sequence[DatasetChain],
        benchmarks: Benchmarks | None = None,
        *,
        keep_cut_off: bool = True,
        weights: Mapping[str, float] | None = None,
        layers: Sequence[int] | None = None,
    ) -> None:
        self.names = sorted(dataset.name for dataset in datasets)
        self._fewer_layers = tuple(layers) if layers and list(layers) != datasets[0].layers else None
        # In an order of their own, so that reordering or renaming datasets in the recipe trains nothing again.
        self.datasets = sorted(datasets, key=self._states_fingerprint)
        self._benchmarks, self._keep_cut_off = benchmarks, keep_cut_off
        self.weights = {dataset.name: (weights or {}).get(dataset.name, 1.0) for dataset in self.datasets}

    @classmethod
    def of_recipe(
        cls,
        recipe: Recipe,
        datasets: Sequence[DatasetChain],
        benchmarks: Benchmarks | None,
        layers: Sequence[int] | None = None,
    ) -> Self:
        return cls(
            datasets, benchmarks, keep_cut_off=recipe.training.keep_cut_off, weights=recipe.weights, layers=layers
        )

    @property
    def is_online(self) -> bool:
        return self.datasets[0].is_online

    @property
    def typical(self) -> DatasetChain:
        return typical_of(self.datasets)

    @property
    def layers(self) -> list[int]:
        return list(self._fewer_layers or self.datasets[0].layers)

    @property
    def output_tokens(self) -> int:
        """Counts the answers' tokens in the datasets that are trained on. It reads no shard."""
        weighted = (data for data in self.datasets if self.weights[data.name])
        return sum(answer_stats(data.generations)["output_tokens"] for data in weighted)

    @property
    def source_texts(self) -> frozenset[str]:
        """Gives the ids of the usable samples whose answer is the source's text."""
        return frozenset(self._usable.filter("is_source_text")["sample_id"])

    @property
    def selection(self) -> dict[str, Any]:
        """Gives the settings that leave samples out or repeat them, for a fingerprint."""
        return {
            **({"exclude": self._benchmarks.fingerprint} if self._benchmarks else {}),
            **({} if self._keep_cut_off else {"keep_cut_off": False}),
            **({} if set(self.weights.values()) == {1} else {"weights": list(self.weights.values())}),
        }

    @staticmethod
    def selection_in(spec: Spec) -> dict[str, Any]:
        """Reads a `selection` back from a fingerprint's settings."""
        return {key: spec.settings[key] for key in ("exclude", "keep_cut_off", "weights") if key in spec.settings}

    @property
    def excluded_ids(self) -> set[str]:
        """Gives the ids of the samples that overlap a benchmark of `training.exclude`."""
        return {sample_id for dataset in self.datasets for sample_id in self._overlapping(dataset)}

    def links(self) -> tuple[Link, ...]:
        """Links to the generations and the verdicts. Those cover the states' fingerprint, but not their bytes.

        A shard of states that is made again on a GPU can differ in its last bits, and that is no reason to train again.
        """
        return tuple(link for data in self.datasets for link in (data.generations.link(), self._verdicts_link(data)))

    def _states_fingerprint(self, dataset: DatasetChain) -> str:
        """Gives the fingerprint that the states would have if only this drafter's layers had been captured.

        So a drafter stays cached when another one, which reads other layers, joins the recipe or leaves it.
        """
        spec = dataset.states.manifest.spec
        if self._fewer_layers:
            settings = dataset.extracted_with
            alone = replace(settings, header=replace(settings.header, layers=list(self._fewer_layers)))
            spec = spec.model_copy(update={"settings": alone.as_settings()})
        return spec.fingerprint

    def _verdicts_link(self, dataset: DatasetChain) -> Link:
        if not self._fewer_layers:
            return dataset.verdicts.link_by_content()
        verdicts = read_frame(dataset.verdicts, ["sample_id", "quarantined"], VERDICTS)
        content = passing_content(self._states_fingerprint(dataset), verdicts)
        return Link(path=dataset.verdicts.path, identity=content, content=content)

    def outputs(self, samples: Sequence[SampleRef]) -> Iterator[TokenIds]:
        wanted = {(sample.dataset, sample.sample_id) for sample in samples}
        for data in self.datasets:
            rows = read_rows(data.generations, ["sample_id", "output_ids"])
            yield from (row["output_ids"] for row in rows if (data.name, row["sample_id"]) in wanted)

    @property
    def left_out(self) -> dict[str, Counter[str]]:
        """Counts each dataset's sound samples that are in a `benchmark`, `too_short`, `cut_off` or a `duplicate`."""
        counts: dict[str, Counter[str]] = {dataset.name: Counter() for dataset in self.datasets}
        grouped = self._sound.drop_nulls("left_out").group_by("dataset", "left_out", maintain_order=True).len()
        for dataset, why, count in grouped.iter_rows():
            counts[dataset][why] = count
        return counts

    def split(self, held_out_share: float) -> tuple[list[SampleRef], list[SampleRef]]:
        """Gives the training samples, and then the held-out ones."""
        training, held_out = self._sides(held_out_share)
        return self._references(training), self._references(held_out)

    def validation(
        self, held_out_share: float, share: float, max_tokens: int, longest: float = math.inf
    ) -> list[SampleRef]:
        """Takes the training side's conversations next to the held-out ones: up to `share` of all, and never the last.

        One with more than `longest` tokens is passed over, so that a few can't take all of `max_tokens`.
        """
        training, _ = self._sides(held_out_share)
        training = training.filter(~pl.col("is_source_text"))
        conversations = training.group_by("split_key").agg(tokens=_TOKENS.cast(pl.Int64).sum()).sort("split_key")
        count = min(int(share * self._usable["split_key"].n_unique()), len(conversations) - 1)
        tokens = pl.col("tokens")
        chosen = conversations.head(count).filter(tokens <= longest).filter(tokens.cum_sum() <= max_tokens)
        return self._references(training.join(chosen, "split_key", "semi").sort("split_key", "sample_id"))

    @cached_property
    def _sound(self) -> pl.DataFrame:
        """Gives the samples that passed validation, with why each is `left_out`, if it is.

        Duplicates go here and not earlier, so that no dataset's artifacts depend on another's.
        """
        sound = pl.concat(self._sound_in(dataset) for dataset in in_priority_order(self.datasets, self.weights))
        is_duplicate = ~pl.struct("sample_id", "left_out").is_first_distinct()
        return sound.with_columns(pl.col("left_out").fill_null(pl.when(is_duplicate).then(pl.lit("duplicate"))))

    def _sound_in(self, dataset: DatasetChain) -> pl.DataFrame:
        verdicts = read_frame(dataset.verdicts, [pl.exclude("findings", "scales", "explained")], VERDICTS)
        why = (
            pl.when(pl.col("sample_id").is_in(self._overlapping(dataset)))
            .then(pl.lit("benchmark"))
            .when(pl.col("output_tokens") < MIN_OUTPUT_TOKENS)
            .then(pl.lit("too_short"))
            .when((pl.col("finish_reason") == "length") & (not self._keep_cut_off))
            .then(pl.lit("cut_off"))
        )
        return verdicts.filter(~pl.col("quarantined")).with_columns(
            dataset=pl.lit(dataset.name),
            left_out=why,
            is_source_text=pl.col("sample_id").is_in(dataset.ids_with_source_text()),
        )

    def _overlapping(self, dataset: DatasetChain) -> list[str]:
        rows = read_rows(dataset.prompts, PROMPT_COLUMNS, PROMPTS) if self._benchmarks is not None else ()
        return [row["sample_id"] for row in rows if overlaps(stored_prompt(row), self._benchmarks)]

    @property
    def _usable(self) -> pl.DataFrame:
        return self._sound.filter(pl.col("left_out").is_null())

    def _sides(self, held_out_share: float) -> tuple[pl.DataFrame, pl.DataFrame]:
        usable = self._usable
        is_held_out = pl.col("split_key") < split_boundary(set(usable["split_key"]), held_out_share)
        weighted = [name for name, weight in self.weights.items() if weight]
        training = usable.filter(~is_held_out, pl.col("dataset").is_in(weighted))
        if training.is_empty():
            raise DataError("no dataset with a weight above 0 has a sample to train on")
        return training, usable.filter(is_held_out, ~pl.col("is_source_text"))

    @cached_property
    def _shards(self) -> dict[tuple[str, str], StatesShard]:
        return {
            (dataset.name, shard.name): StatesShard(dataset.sharded_artifact, shard, self._fewer_layers)
            for dataset in self.datasets
            for shard in dataset.sharded_artifact.shards()
        }

    def _references(self, samples: pl.DataFrame) -> list[SampleRef]:
        rows = samples.select("dataset", "sample_id", "prompt_tokens", _TOKENS.alias("tokens"), "states_shard")
        return [
            SampleRef(dataset, sample_id, prompt_tokens, tokens, self._shards[dataset, shard])
            for dataset, sample_id, prompt_tokens, tokens, shard in rows.iter_rows()
        ]


def typical_of(datasets: Iterable[DatasetChain]) -> DatasetChain:
    """Gives a dataset whose settings stand for all. Generated ones share theirs, and imported ones need not."""
    return min(datasets, key=lambda data: data.is_imported)


def in_priority_order(datasets: Iterable[DatasetChain], weights: Mapping[str, float]) -> list[DatasetChain]:
    """Orders the datasets so that a prompt which several have belongs to the first."""
    return sorted(datasets, key=lambda data: (-weights[data.name], data.generations.manifest.spec.fingerprint))


def why_unfit(output_tokens: int, finish_reason: str, *, keep_cut_off: bool) -> str | None:
    """Judges one sample as `SampleSet` judges a table of them."""
    if output_tokens < MIN_OUTPUT_TOKENS:
        return "too_short"
    return "cut_off" if finish_reason == "length" and not keep_cut_off else None


def overlaps(prompt: Prompt, benchmarks: Benchmarks | None) -> bool:
    return benchmarks is not None and any(map(benchmarks.overlap, prompt.texts("user")))


def split_boundary(conversations: set[float], held_out_share: float) -> float:
    """Finds the split key below which conversations are held out."""
    if len(conversations) < 2:
        raise DataError(
            f"training needs two different prompts with an answer of {MIN_OUTPUT_TOKENS} tokens or more, "
            f"one of them to hold out, and the datasets have {len(conversations)}"
        )
    # By chance, a few prompts can all fall on one side. Each side keeps at least one.
    ordered = sorted(conversations)
    return min(max(held_out_share, ordered[1]), ordered[-1])
