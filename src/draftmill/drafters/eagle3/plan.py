"""Which samples each optimizer step has. It follows from the seed and the lengths alone, without reading a tensor.

So the number of steps is known in advance, and a resumed run skips straight to its step. A step has one *lane* for each
accumulated batch, and ranks divide the lanes: the plan is the same for any number of them. A lane runs through shards
of its own, so that no rank reads what another trains on.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from draftmill.drafters.eagle3.samples import SampleRef, StatesShard, by_shard, fill_batches

WINDOW_BYTES, _WINDOW_SHARDS = 24_000_000_000, 64
"""Samples are shuffled within at most this much, over all lanes. More shards would cost memory and mix no better."""
_SHARDS_PER_LANE = 3
"""A window has room for these at least. With fewer it would end before a lane had enough for even steps."""

# Beside a supervised row, roughly, from the arithmetic at the shapes of Llama 3 8B and Kimi-K2.5.
_ANY_ROW_COST, _KEY_COST = 0.06, 1 / 20_000

Lane = list[SampleRef]


@dataclass(frozen=True)
class PlannedStep:
    epoch: int
    window: int
    lanes: list[Lane]

    @property
    def supervised_rows(self) -> int:
        return sum(sample.supervised_rows for lane in self.lanes for sample in lane)

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for lane in self.lanes for sample in lane)

    def batches(self, batch_tokens: int, rank: int = 0, ranks: int = 1) -> list[list[SampleRef]]:
        return [batch for lane in self.lanes[rank::ranks] for batch in fill_batches(lane, batch_tokens)]


def cost(sample: SampleRef) -> float:
    mean_keys = (sample.prompt_tokens + sample.tokens) / 2
    return _ANY_ROW_COST * sample.tokens + sample.supervised_rows * (1 + _KEY_COST * mean_keys)


def most_shards(lanes: int) -> int:
    """In a window."""
    return max(_WINDOW_SHARDS, _SHARDS_PER_LANE * lanes)


def plan_epoch(
    samples: Sequence[SampleRef],
    batch_tokens: int,
    lanes: int,
    seed: int,
    epoch: int,
    window_bytes: int = WINDOW_BYTES,
    weights: Mapping[str, float] | None = None,
) -> list[PlannedStep]:
    """`weights` say how many times an epoch has each sample of a dataset, where that is not once."""
    # Apart, so that within one window and lane the order does not depend on how the samples are stored.
    for_shards, for_samples = np.random.default_rng([seed, epoch]).spawn(2)
    if not (runs := list(_runs(samples, weights or {}, seed, epoch))):
        return []
    ordered = [sample for index in for_shards.permutation(len(runs)) for sample in runs[index]]
    limit = max(window_bytes, _SHARDS_PER_LANE * lanes * max(run[0].shard.memory_bytes for run in runs))
    return [
        PlannedStep(epoch, index, step)
        for index, window in enumerate(_windows(ordered, lanes, limit))
        for step in _steps(window, batch_tokens, for_samples)
    ]


def _runs(samples: Sequence[SampleRef], weights: Mapping[str, float], seed: int, epoch: int) -> Iterator[Lane]:
    """The epoch's samples, by shard. A dataset is gone round and round, and each epoch takes its next stretch."""
    for dataset in dict.fromkeys(sample.dataset for sample in samples):
        shards = list(by_shard([sample for sample in samples if sample.dataset == dataset]).values())
        lap = [sample for index in np.random.default_rng(seed).permutation(len(shards)) for sample in shards[index]]
        start, end = (math.ceil(round(e * weights.get(dataset, 1) * len(lap), 6)) for e in (epoch, epoch + 1))
        for offset in range(start - start % len(lap), end, len(lap)):
            yield from by_shard(lap[max(0, start - offset) : end - offset]).values()


def _windows(samples: Sequence[SampleRef], lanes: int, limit: int) -> Iterator[list[Lane]]:
    """Each lane is a run of equal cost. All move through theirs at one pace, until their shards fill a window."""
    costs = np.array([cost(sample) for sample in samples])
    progress, lane_of = np.modf(lanes * (costs.cumsum() - costs / 2) / costs.sum())
    window: list[Lane] = [[] for _ in range(lanes)]
    held: set[StatesShard] = set()
    room = limit
    for index in np.argsort(progress, kind="stable"):
        sample = samples[index]
        if sample.shard not in held:
            if sample.shard.memory_bytes > room or len(held) == most_shards(lanes):
                yield window
                window, held, room = [[] for _ in range(lanes)], set(), limit
            held.add(sample.shard)
            room -= sample.shard.memory_bytes
        window[int(lane_of[index])].append(sample)
    yield window


def _steps(lanes: list[Lane], batch_tokens: int, generator: np.random.Generator) -> list[list[Lane]]:
    lanes = [sorted(lane, key=lambda sample: sample.sample_id) for lane in lanes]
    lanes = [[lane[index] for index in generator.permutation(len(lane))] for lane in lanes]
    if len(lanes) == 1:  # There is nobody to wait for.
        return [[batch] for batch in fill_batches(lanes[0], batch_tokens)]
    costs = [cost(sample) for lane in lanes for sample in lane]
    if not costs:
        return []
    count = math.ceil(sum(sample.tokens for lane in lanes for sample in lane) / len(lanes) / batch_tokens)
    # Beside a very long sample, the other lanes get as much to do.
    count = max(1, min(count, round(sum(costs) / len(lanes) / max(costs))))
    steps = [list(step) for step in zip(*(_deal(lane, count) for lane in lanes), strict=True)]
    return [steps[index] for index in generator.permutation(count) if any(steps[index])]


def _deal(samples: Lane, count: int) -> list[Lane]:
    """Into `count` heaps of about equal cost, the cheapest first."""
    heaps: list[tuple[float, int, Lane]] = [(0.0, index, []) for index in range(count)]
    for sample in sorted(samples, key=cost, reverse=True):
        total, index, members = heaps[0]
        members.append(sample)
        heapq.heapreplace(heaps, (total + cost(sample), index, members))
    return [members for _, _, members in sorted(heaps)]
