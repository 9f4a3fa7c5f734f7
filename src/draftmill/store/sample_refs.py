"""References to stored samples: where each lies and how long it is, without its tensors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from draftmill.grouping import group_within
from draftmill.store import Artifact, Shard
from draftmill.store.sample_index import indexed_bytes, read_sample
from draftmill.store.states import Fetch, SampleStates, read_states, with_layers

MIN_OUTPUT_TOKENS = 2
"""The prefill gives the first token, so a shorter output has nothing to draft."""


@dataclass(frozen=True, eq=False)
class StatesShard:
    artifact: Artifact
    shard: Shard
    layers: tuple[int, ...] | None = None
    """The layers to read, if not all that the shard has."""

    @property
    def memory_bytes(self) -> int:
        """The size of the shard once it is read."""
        return int(self.shard.stats.get("unzipped_size", self.shard.size))

    def read(self, fetch: Fetch = Artifact.read_large) -> dict[str, SampleStates]:
        """Reads the samples by their ids. Quantized rows stay so, to be decoded on the training device."""
        header, samples = read_states(self.artifact, self.shard, quantized=True, fetch=fetch)
        wanted = self.layers or header.layers
        return {sample.sample_id: with_layers(sample, header.layers, wanted) for sample in samples}

    def read_some(self, sample_ids: Sequence[str], fetch: Fetch = Artifact.read_large) -> dict[str, SampleStates]:
        """Reads at least these samples. If they are a small part of the shard, it fetches only their bytes."""
        size = indexed_bytes(self.shard, sample_ids)
        if size is None or size > self.shard.size // 2:
            return self.read(fetch)
        captured = self.artifact.manifest.spec.settings["header"]["layers"] if self.layers else ()
        samples = (read_sample(self.artifact, self.shard, sample_id, quantized=True) for sample_id in sample_ids)
        return {sample.sample_id: with_layers(sample, captured, self.layers or ()) for sample in samples}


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
