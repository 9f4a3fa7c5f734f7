"""Reading a dataset's artifacts side by side, one shard of each at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from draftmill.errors import DataError
from draftmill.integrity.samples import Sample
from draftmill.stages.prompt_table import PROMPTS, stored_prompt
from draftmill.store import Artifact, Shard
from draftmill.store.tables import read_rows

PROMPT_COLUMNS = ["sample_id", "messages", "tools"]


@dataclass(frozen=True)
class Extracted:
    """What validation reads."""

    name: str
    prompts: Artifact
    generations: Artifact
    states: Artifact

    @property
    def layers(self) -> list[int]:
        return list(self.states.manifest.spec.settings["header"]["layers"])

    def by_shard(self) -> Iterator[tuple[Shard, list[Sample]]]:
        """Each shard of states, with the samples that it should hold."""
        samples = self._samples()
        for shard in self.states.shards():
            members = list(islice(samples, len(shard.stats["sample_ids"])))
            if [sample.sample_id for sample in members] != shard.stats["sample_ids"]:
                raise self._mismatch(self.states)
            yield shard, members
        if next(samples, None):
            raise self._mismatch(self.states)

    def _samples(self) -> Iterator[Sample]:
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


def to_sample(prompt: Mapping[str, Any], generation: Mapping[str, Any]) -> Sample:
    return Sample(
        sample_id=generation["sample_id"],
        prompt=stored_prompt(prompt),
        prompt_ids=generation["prompt_ids"],
        output_ids=generation["output_ids"],
        logprobs=generation["output_logprobs"],
        finish_reason=generation["finish_reason"],
        split_key=generation["split_key"],
        revision=generation["revision"],
    )
