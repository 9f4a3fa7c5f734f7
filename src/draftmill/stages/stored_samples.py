"""Reading a dataset's artifacts side by side, one shard of each at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from draftmill.errors import DataError
from draftmill.integrity.checker import Expectations
from draftmill.integrity.samples import Generated, Sample
from draftmill.recipe import ValidationSettings
from draftmill.stages.prompt_table import PROMPTS, stored_prompt
from draftmill.store import Artifact, Shard
from draftmill.store.tables import read_rows

PROMPT_COLUMNS = ["sample_id", "messages", "tools"]


@dataclass(frozen=True)
class Answered:
    name: str
    prompts: Artifact
    generations: Artifact

    def samples(self) -> Iterator[Sample]:
        prompts = read_rows(self.prompts, PROMPT_COLUMNS, PROMPTS)
        for row in read_rows(self.generations):
            # In the same order, less those that the engine refused.
            if not (asked := next((prompt for prompt in prompts if prompt["sample_id"] == row["sample_id"]), None)):
                raise self._mismatch(self.prompts)
            yield to_sample(asked, row)

    def _mismatch(self, other: Artifact) -> DataError:
        return DataError(
            f"{other.uri} and {self.generations.uri} list different samples; delete the first, and run again"
        )


@dataclass(frozen=True)
class Extracted(Answered):
    """What validation reads."""

    states: Artifact

    @property
    def header(self) -> dict[str, Any]:
        return dict(self.states.manifest.spec.settings["header"])

    @property
    def layers(self) -> list[int]:
        return list(self.header["layers"])

    @property
    def is_online(self) -> bool:
        return "online" in self.states.manifest.spec.settings

    @property
    def holder(self) -> Artifact:
        """The artifact whose shards the samples are checked and trained by."""
        return self.generations if self.is_online else self.states

    def expectations(self, settings: ValidationSettings) -> Expectations:
        return Expectations(self.header, self.generations.manifest.spec.settings["temperature"], settings.positions)

    def by_shard(self) -> Iterator[tuple[Shard, list[Sample]]]:
        """Each shard of the holder, with the samples that it should hold."""
        samples = self.samples()
        if self.is_online:
            yield from ((shard, list(islice(samples, shard.rows))) for shard in self.generations.shards())
            return
        # Captured states are in the order of their arrival, within each shard of the generations.
        ahead: dict[str, Sample] = {}
        for shard in self.states.shards():
            for sample_id in shard.stats["sample_ids"]:
                while sample_id not in ahead:
                    if (sample := next(samples, None)) is None:
                        raise self._mismatch(self.states)
                    ahead[sample.sample_id] = sample
            yield shard, [ahead.pop(sample_id) for sample_id in shard.stats["sample_ids"]]
        if ahead or next(samples, None) is not None:
            raise self._mismatch(self.states)


def to_generated(row: Mapping[str, Any]) -> Generated:
    return Generated(
        sample_id=row["sample_id"],
        prompt_ids=row["prompt_ids"],
        output_ids=row["output_ids"],
        logprobs=row["output_logprobs"],
        finish_reason=row["finish_reason"],
        split_key=row["split_key"],
        revision=row["revision"],
    )


def to_sample(prompt: Mapping[str, Any], generation: Mapping[str, Any]) -> Sample:
    return Sample(prompt=stored_prompt(prompt), **vars(to_generated(generation)))
