"""A stored sample, known by its place and its length."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from draftmill.grouping import group_within
from draftmill.store import Artifact, Shard
from draftmill.store.states import Fetch, SampleStates, read_states


@dataclass(frozen=True, eq=False)
class StatesShard:
    artifact: Artifact
    shard: Shard

    @property
    def memory_bytes(self) -> int:
        """Once it is read."""
        return int(self.shard.stats.get("unzipped_size", self.shard.size))

    def read(self, fetch: Fetch = Artifact.read_large) -> dict[str, SampleStates]:
        """For `pack`, which decodes `int8` on the device."""
        _, samples = read_states(self.artifact, self.shard, quantized=True, fetch=fetch)
        return {sample.sample_id: sample for sample in samples}


@dataclass(frozen=True)
class SampleRef:
    dataset: str
    sample_id: str
    prompt_tokens: int
    tokens: int
    shard: StatesShard

    @property
    def supervised_rows(self) -> int:
        return self.tokens - self.prompt_tokens - 1


def by_shard(samples: Sequence[SampleRef]) -> dict[StatesShard, list[SampleRef]]:
    shards = defaultdict(list)
    for sample in samples:
        shards[sample.shard].append(sample)
    return shards


def fill_batches(samples: Sequence[SampleRef], batch_tokens: int) -> list[list[SampleRef]]:
    return group_within(samples, batch_tokens, lambda sample: sample.tokens)
