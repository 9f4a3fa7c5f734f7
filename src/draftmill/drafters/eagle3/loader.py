"""Streaming samples from shards, in an order that follows from the seed alone.

The order is planned from the samples' lengths, without reading a tensor. So the number of steps is known in advance,
and a resumed run skips straight to its step.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from draftmill.grouping import group_within
from draftmill.store import Artifact, Shard
from draftmill.store.states import SampleStates, read_states

WINDOW_BYTES = 8_000_000_000
"""Samples are shuffled within this much of shards. The next window is read meanwhile, so two are in memory."""


@dataclass(frozen=True, eq=False)
class StatesShard:
    artifact: Artifact
    shard: Shard

    def read(self) -> dict[str, SampleStates]:
        _, samples = read_states(self.artifact, self.shard)
        return {sample.sample_id: sample for sample in samples}


@dataclass(frozen=True)
class SampleRef:
    dataset: str
    sample_id: str
    tokens: int
    shard: StatesShard


@dataclass(frozen=True)
class PlannedBatch:
    window: int
    samples: list[SampleRef]


def by_shard(samples: Sequence[SampleRef]) -> dict[StatesShard, list[SampleRef]]:
    shards = defaultdict(list)
    for sample in samples:
        shards[sample.shard].append(sample)
    return shards


def fill_batches(samples: Sequence[SampleRef], batch_tokens: int) -> list[list[SampleRef]]:
    return group_within(samples, batch_tokens, lambda sample: sample.tokens)


def plan_epoch(
    samples: Sequence[SampleRef], batch_tokens: int, seed: int, epoch: int, window_bytes: int = WINDOW_BYTES
) -> list[PlannedBatch]:
    generator = np.random.default_rng([seed, epoch])
    members = by_shard(samples)
    shards = list(members)
    shuffled = [shards[index] for index in generator.permutation(len(shards))]
    windows = [
        [sample for source in sources for sample in members[source]]
        for sources in group_within(shuffled, window_bytes, lambda source: source.shard.size)
    ]
    return [
        PlannedBatch(number, batch)
        for number, window in enumerate(windows)
        for batch in fill_batches([window[index] for index in generator.permutation(len(window))], batch_tokens)
    ]


def stream(plan: Sequence[PlannedBatch]) -> Iterator[list[SampleStates]]:
    windows = [list(batches) for _, batches in groupby(plan, key=lambda batch: batch.window)]

    def read(window: list[PlannedBatch]) -> dict[StatesShard, dict[str, SampleStates]]:
        return {shard: shard.read() for shard in by_shard([sample for batch in window for sample in batch.samples])}

    with ThreadPoolExecutor(1, thread_name_prefix="shard-reader") as reader:
        for index, window in enumerate(windows):
            if index == 0:
                upcoming = reader.submit(read, window)
            loaded = upcoming.result()
            if index + 1 < len(windows):
                upcoming = reader.submit(read, windows[index + 1])
            for batch in window:
                yield [loaded[sample.shard][sample.sample_id] for sample in batch.samples]
