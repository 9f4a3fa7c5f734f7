"""The validated samples of all datasets, split into training and held-out."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftmill.drafters.eagle3.batch import MIN_OUTPUT_TOKENS
from draftmill.drafters.eagle3.loader import SampleRef, StatesShard
from draftmill.errors import DataError
from draftmill.store import Artifact, Link
from draftmill.store.tables import read_rows


@dataclass(frozen=True)
class DatasetArtifacts:
    name: str
    generations: Artifact
    states: Artifact
    verdicts: Artifact


class Corpus:
    def __init__(self, datasets: Sequence[DatasetArtifacts]) -> None:
        self.names = sorted(dataset.name for dataset in datasets)
        # In an order of their own, so that reordering or renaming datasets in the recipe trains nothing again.
        self.datasets = sorted(datasets, key=lambda dataset: dataset.verdicts.manifest.spec.fingerprint)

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

    def split(self, held_out_share: float) -> tuple[list[SampleRef], list[SampleRef]]:
        """Training samples, then held-out ones."""
        keyed: list[tuple[float, SampleRef]] = []
        for dataset in self.datasets:
            shards = {shard.name: StatesShard(dataset.states, shard) for shard in dataset.states.shards()}
            for row in read_rows(dataset.verdicts):
                if not row["quarantined"] and row["output_tokens"] >= MIN_OUTPUT_TOKENS:
                    tokens = row["prompt_tokens"] + row["output_tokens"]
                    sample = SampleRef(dataset.name, row["sample_id"], tokens, shards[row["states_shard"]])
                    keyed.append((row["split_key"], sample))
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
