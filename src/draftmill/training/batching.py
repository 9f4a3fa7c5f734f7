"""Planning which samples each optimizer step has, from the seed and the lengths alone, without reading a tensor.

So the number of steps is known in advance, and a resumed run skips straight to its step. A step has one micro-batch for
each of `training.accumulation`, and ranks divide those among them: the plan is the same for any number of ranks. The
n-th micro-batches of all steps form a partition with shards of its own, so that no rank reads what another trains on.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from draftmill.runtime.progress import raise_if_stopped
from draftmill.store.states.index import SampleRef, StatesShard, by_shard, fill_batches

WINDOW_BYTES = 24_000_000_000
_WINDOW_SHARDS = 64
"""Samples are shuffled within at most this much, over all partitions. More would cost memory and mix no better."""
_SHARDS_PER_PARTITION = 3
"""A window holds at least these. With fewer it would end before a partition had enough for even steps."""

# Beside a supervised row, roughly, from the arithmetic at the shapes of Llama 3 8B and Kimi-K2.5.
_ANY_ROW_COST = 0.06
_KEY_COST = 1 / 20_000

Samples = list[SampleRef]


@dataclass(frozen=True)
class PlannedStep:
    epoch: int
    window: int
    micro_batches: list[Samples]

    @property
    def supervised_rows(self) -> int:
        return sum(sample.supervised_rows for samples in self.micro_batches for sample in samples)

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for samples in self.micro_batches for sample in samples)

    def batches(self, batch_tokens: int, rank: int = 0, ranks: int = 1) -> list[Samples]:
        """Lists the rank's micro-batches. One that has more than `batch_tokens` is cut into several."""
        return [batch for samples in self.micro_batches[rank::ranks] for batch in fill_batches(samples, batch_tokens)]


def cost(sample: SampleRef) -> float:
    mean_keys = (sample.prompt_tokens + sample.tokens) / 2
    return _ANY_ROW_COST * sample.tokens + sample.supervised_rows * (1 + _KEY_COST * mean_keys)


def max_window_shards(partitions: int) -> int:
    return max(_WINDOW_SHARDS, _SHARDS_PER_PARTITION * partitions)


def plan_epoch(
    samples: Sequence[SampleRef],
    batch_tokens: int,
    partitions: int,
    seed: int,
    epoch: int,
    window_bytes: int = WINDOW_BYTES,
    weights: Mapping[str, float] | None = None,
) -> list[PlannedStep]:
    """Plans an epoch's steps. `weights` say how many times it has each sample of a dataset, where that is not once."""
    raise_if_stopped()
    # Apart, so that within one window and partition the order does not depend on how the samples are stored.
    for_shards, for_samples = np.random.default_rng([seed, epoch]).spawn(2)
    runs = list(_runs(samples, weights or {}, seed, epoch))
    if not runs:
        return []
    ordered = [sample for index in for_shards.permutation(len(runs)) for sample in runs[index]]
    limit = max(window_bytes, _SHARDS_PER_PARTITION * partitions * max(run[0].shard.memory_bytes for run in runs))
    return [
        PlannedStep(epoch, index, step)
        for index, window in enumerate(_windows(ordered, partitions, limit))
        for step in _steps(window, batch_tokens, for_samples)
    ]


def _runs(samples: Sequence[SampleRef], weights: Mapping[str, float], seed: int, epoch: int) -> Iterator[Samples]:
    """Yields the epoch's samples by shard. A dataset is gone round and round, and each epoch takes its next stretch."""
    for dataset in dict.fromkeys(sample.dataset for sample in samples):
        shards = list(by_shard([sample for sample in samples if sample.dataset == dataset]).values())
        lap = [sample for index in np.random.default_rng(seed).permutation(len(shards)) for sample in shards[index]]
        start, end = (math.ceil(round(e * weights.get(dataset, 1) * len(lap), 6)) for e in (epoch, epoch + 1))
        for offset in range(start - start % len(lap), end, len(lap)):
            yield from by_shard(lap[max(0, start - offset) : end - offset]).values()


def _windows(samples: Sequence[SampleRef], partitions: int, limit: int) -> Iterator[list[Samples]]:
    """Cuts the samples into partitions of equal cost. All advance at one pace, until their shards fill a window."""
    costs = np.array([cost(sample) for sample in samples])
    progress, partition_of = np.modf(partitions * (costs.cumsum() - costs / 2) / costs.sum())
    window: list[Samples] = [[] for _ in range(partitions)]
    held: set[StatesShard] = set()
    bytes_left = limit
    for index in np.argsort(progress, kind="stable"):
        sample = samples[index]
        if sample.shard not in held:
            if sample.shard.memory_bytes > bytes_left or len(held) == max_window_shards(partitions):
                yield window
                window = [[] for _ in range(partitions)]
                held = set()
                bytes_left = limit
            held.add(sample.shard)
            bytes_left -= sample.shard.memory_bytes
        window[int(partition_of[index])].append(sample)
    yield window


def _steps(partitions: list[Samples], batch_tokens: int, generator: np.random.Generator) -> list[list[Samples]]:
    partitions = [sorted(partition, key=lambda sample: sample.sample_id) for partition in partitions]
    partitions = [[partition[index] for index in generator.permutation(len(partition))] for partition in partitions]
    if len(partitions) == 1:  # There is nobody to wait for.
        return [[batch] for batch in fill_batches(partitions[0], batch_tokens)]
    costs = [cost(sample) for partition in partitions for sample in partition]
    if not costs:
        return []
    count = math.ceil(
        sum(sample.tokens for partition in partitions for sample in partition) / len(partitions) / batch_tokens
    )
    # Beside a very long sample, the other partitions get as much to do.
    count = max(1, min(count, round(sum(costs) / len(partitions) / max(costs))))
    steps = [list(step) for step in zip(*(_deal(partition, count) for partition in partitions), strict=True)]
    return [steps[index] for index in generator.permutation(count) if any(steps[index])]


def _deal(samples: Samples, count: int) -> list[Samples]:
    """Deals samples into `count` heaps of about equal cost, the cheapest first."""
    heaps: list[tuple[float, int, Samples]] = [(0.0, index, []) for index in range(count)]
    for sample in sorted(samples, key=cost, reverse=True):
        total, index, members = heaps[0]
        members.append(sample)
        heapq.heapreplace(heaps, (total + cost(sample), index, members))
    return [members for _, _, members in sorted(heaps)]
