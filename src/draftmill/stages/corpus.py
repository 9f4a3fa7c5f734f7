"""The validated samples of all datasets, split into training and held-out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any

from draftmill.drafters.eagle3.batch import MIN_OUTPUT_TOKENS
from draftmill.drafters.eagle3.samples import SampleRef, StatesShard
from draftmill.errors import DataError
from draftmill.prompts.overlap import Benchmarks
from draftmill.stages.prompt_table import PROMPTS, stored_prompt
from draftmill.stages.stored_samples import Extracted
from draftmill.stages.verdicts import VERDICTS
from draftmill.store import Artifact, Link
from draftmill.store.tables import read_rows


@dataclass(frozen=True)
class DatasetArtifacts(Extracted):
    verdicts: Artifact


class Corpus:
    def __init__(
        self, datasets: Sequence[DatasetArtifacts], benchmarks: Benchmarks | None = None, *, keep_cut_off: bool = True
    ) -> None:
        self.names = sorted(dataset.name for dataset in datasets)
        # In an order of their own, so that reordering or renaming datasets in the recipe trains nothing again.
        self.datasets = sorted(datasets, key=lambda dataset: dataset.states.manifest.spec.fingerprint)
        self._benchmarks, self._keep_cut_off = benchmarks, keep_cut_off

    @property
    def layers(self) -> list[int]:
        return self.datasets[0].layers

    @property
    def selection(self) -> dict[str, Any]:
        """For a fingerprint: the settings that leave samples out."""
        excluded = {"exclude": self._benchmarks.fingerprint} if self._benchmarks else {}
        return excluded if self._keep_cut_off else {**excluded, "keep_cut_off": False}

    def links(self) -> tuple[Link, ...]:
        """The verdicts' content covers the states' fingerprint, but their bytes stay out.

        A shard of states that is made again on a GPU can differ in its last bits, and that is no reason to train again.
        """
        return tuple(
            link for data in self.datasets for link in (data.generations.link(), data.verdicts.link_by_content())
        )

    def generated(self, samples: Sequence[SampleRef]) -> Iterator[dict[str, Any]]:
        """Their `dataset`, `prompt_ids` and `output_ids`, from each dataset in turn."""
        wanted = {(sample.dataset, sample.sample_id) for sample in samples}

        def of(data: DatasetArtifacts) -> Iterator[dict[str, Any]]:
            rows = read_rows(data.generations, ["sample_id", "prompt_ids", "output_ids"])
            return (row | {"dataset": data.name} for row in rows if (data.name, row["sample_id"]) in wanted)

        return (row for rows in zip_longest(*map(of, self.datasets)) for row in rows if row)

    @property
    def left_out(self) -> dict[str, Counter[str]]:
        """For each dataset, how many sound samples are in a `benchmark`, `too_short`, `cut_off` or a `duplicate`."""
        return self._usable[1]

    @cached_property
    def _usable(self) -> tuple[list[tuple[float, SampleRef]], dict[str, Counter[str]]]:
        """Duplicates go here and not earlier, so that no dataset's artifacts depend on another's."""
        keyed: dict[str, tuple[float, SampleRef]] = {}
        left_out: dict[str, Counter[str]] = {dataset.name: Counter() for dataset in self.datasets}
        for dataset in self.datasets:
            shards = {shard.name: StatesShard(dataset.states, shard) for shard in dataset.states.shards()}
            overlapping = self._overlapping(dataset)
            for row in read_rows(dataset.verdicts, prefix=VERDICTS):
                sample_id = row["sample_id"]
                if row["quarantined"]:
                    continue
                if sample_id in overlapping:
                    left_out[dataset.name]["benchmark"] += 1
                elif row["output_tokens"] < MIN_OUTPUT_TOKENS:
                    left_out[dataset.name]["too_short"] += 1
                elif row["finish_reason"] == "length" and not self._keep_cut_off:
                    left_out[dataset.name]["cut_off"] += 1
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
            if any(map(self._benchmarks.overlap, stored_prompt(row).texts("user")))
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
