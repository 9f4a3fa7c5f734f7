"""The validated samples of all datasets, split into training and held-out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from draftmill.drafters.eagle3.batch import MIN_OUTPUT_TOKENS
from draftmill.drafters.eagle3.loader import SampleRef, StatesShard
from draftmill.errors import DataError
from draftmill.prompts.overlap import Benchmarks
from draftmill.stages.prompt_table import PROMPTS, stored_prompt
from draftmill.store import Artifact, Link
from draftmill.store.tables import read_rows


@dataclass(frozen=True)
class DatasetArtifacts:
    name: str
    prompts: Artifact
    generations: Artifact
    states: Artifact
    verdicts: Artifact


class Corpus:
    def __init__(self, datasets: Sequence[DatasetArtifacts], benchmarks: Benchmarks | None = None) -> None:
        self.names = sorted(dataset.name for dataset in datasets)
        # In an order of their own, so that reordering or renaming datasets in the recipe trains nothing again.
        self.datasets = sorted(datasets, key=lambda dataset: dataset.verdicts.manifest.spec.fingerprint)
        self.benchmarks = benchmarks

    @property
    def layers(self) -> list[int]:
        return list(self.datasets[0].states.manifest.spec.settings["header"]["layers"])

    def links(self) -> tuple[Link, ...]:
        """The verdicts' fingerprint covers the states, but their bytes stay out.

        A shard of states that is made again on a GPU can differ in its last bits, and that is no reason to train again.
        """
        return tuple(
            link for dataset in self.datasets for link in (dataset.generations.link(), dataset.verdicts.link())
        )

    @property
    def left_out(self) -> dict[str, Counter[str]]:
        """For each dataset, how many sound samples are `too_short`, a `duplicate`, or in a `benchmark`."""
        return self._usable[1]

    @cached_property
    def _usable(self) -> tuple[list[tuple[float, SampleRef]], dict[str, Counter[str]]]:
        """Duplicates go here and not earlier, so that no dataset's artifacts depend on another's."""
        keyed: dict[str, tuple[float, SampleRef]] = {}
        left_out: dict[str, Counter[str]] = {dataset.name: Counter() for dataset in self.datasets}
        for dataset in self.datasets:
            shards = {shard.name: StatesShard(dataset.states, shard) for shard in dataset.states.shards()}
            overlapping = self._overlapping(dataset)
            for row in read_rows(dataset.verdicts):
                sample_id = row["sample_id"]
                if row["quarantined"]:
                    continue
                if sample_id in overlapping:
                    left_out[dataset.name]["benchmark"] += 1
                elif row["output_tokens"] < MIN_OUTPUT_TOKENS:
                    left_out[dataset.name]["too_short"] += 1
                elif sample_id in keyed:
                    left_out[dataset.name]["duplicate"] += 1
                else:
                    tokens = row["prompt_tokens"] + row["output_tokens"]
                    sample = SampleRef(dataset.name, sample_id, tokens, shards[row["states_shard"]])
                    keyed[sample_id] = row["split_key"], sample
        return list(keyed.values()), left_out

    def _overlapping(self, dataset: DatasetArtifacts) -> set[str]:
        if self.benchmarks is None:
            return set()
        return {
            row["sample_id"]
            for row in read_rows(dataset.prompts, ["sample_id", "messages", "tools"], PROMPTS)
            if any(map(self.benchmarks.overlap, stored_prompt(row).texts("user")))
        }

    def split(self, held_out_share: float) -> tuple[list[SampleRef], list[SampleRef]]:
        """Training samples, then held-out ones."""
        keyed, _ = self._usable
        conversations = {key for key, _ in keyed}
        if len(conversations) < 2:
            raise DataError(
                f"training needs two different prompts with an answer of {MIN_OUTPUT_TOKENS} tokens or more, "
                f"one of them to hold out, and the datasets have {len(conversations)}"
            )
        # By chance, a few prompts can all fall on one side. Each side keeps at least one.
        ordered = sorted(conversations)
        boundary = min(max(held_out_share, ordered[1]), ordered[-1])
        return [s for key, s in keyed if key >= boundary], [s for key, s in keyed if key < boundary]
