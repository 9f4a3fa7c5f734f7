import random
from collections import Counter
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftmill.drafters.eagle3.batch import pack
from draftmill.store.states.index import SampleRef, StatesShard, by_shard
from draftmill.training.batching import cost, plan_epoch
from draftmill.training.loader import pack_ahead, stream


def order(plan, rank=0, ranks=1):
    return [sample for step in plan for batch in step.batches(120, rank, ranks) for sample in batch]


def references(lengths, per_shard):
    """Planning reads nothing of a shard but its size, which here is its tokens."""
    samples = []
    for start in range(0, len(lengths), per_shard):
        own = lengths[start : start + per_shard]
        shard = StatesShard(None, SimpleNamespace(size=sum(map(sum, own)), stats={}))
        samples += [SampleRef("", str(start + i), p, p + n, shard) for i, (p, n) in enumerate(own)]
    return samples


@pytest.mark.parametrize("partitions", [1, 3])
def test_an_epoch_streams_each_sample_once_in_bounded_batches(validated, partitions):
    samples, _ = validated.stages("extraction.shard_mb=0.03").sample_set().split(0.2)
    plan = plan_epoch(samples, 120, partitions, seed=0, epoch=0, window_bytes=200_000)

    assert plan[-1].window >= 2
    for start, rank, ranks in [(0, 0, 1), (2, 0, 1), (1, 1, 2)]:
        batches = list(stream(plan[start:], 120, rank, ranks))
        assert [s.sample_id for batch in batches for s in batch] == [
            s.sample_id for s in order(plan[start:], rank, ranks)
        ]
        assert all(sum(len(sample.token_ids) for sample in batch) <= 120 for batch in batches)
    embedding, cpu = torch.arange(1000.0)[:, None], torch.device("cpu")
    packed = pack_ahead(stream(plan, 120), lambda samples: pack(samples, embedding, cpu), cpu)
    assert sum(len(batch.supervised) for batch in packed) == sum(step.supervised_rows for step in plan)
    assert order(plan) == order(plan_epoch(samples, 120, partitions, 0, 0, 200_000))
    assert order(plan) != order(plan_epoch(samples, 120, partitions, 0, 1, 200_000))
    assert all(len(batch) == 1 for step in plan_epoch(samples, 1, partitions, 0, 0) for batch in step.batches(1))


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(2, 300)), min_size=1, max_size=60),
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 5000),
)
def test_any_number_of_ranks_gets_each_sample_once_and_no_step_is_empty(lengths, partitions, ranks, window_bytes):
    samples = references(lengths, 5)
    plan = plan_epoch(samples, 120, partitions, 0, 0, window_bytes)
    dealt = [sample.sample_id for rank in range(ranks) for sample in order(plan, rank, ranks)]
    assert sorted(dealt) == sorted(sample.sample_id for sample in samples)
    assert all(step.supervised_rows for step in plan)
    limit = max(window_bytes, 3 * partitions * max(source.shard.size for source in by_shard(samples)))
    for _, window in groupby(plan, key=lambda step: step.window):
        assert sum(source.shard.size for source in by_shard(order(window))) <= limit


def test_a_window_of_small_shards_does_not_grow_with_the_corpus():
    plan = plan_epoch(references([(5, 5)] * 1000, 2), 120, 2, 0, 0)
    assert max(len(by_shard(order(window))) for _, window in groupby(plan, key=lambda step: step.window)) == 64


def test_eight_ranks_get_work_of_equal_cost_from_shards_of_their_own():
    draw = random.Random(0)
    lengths = [
        (1 + int(400 * draw.lognormvariate(0, 0.7)), 2 + int(1200 * draw.lognormvariate(0, 0.7))) for _ in range(8000)
    ]
    samples = references(lengths, 9)
    plan = plan_epoch(samples, 8192, 8, 0, 0, window_bytes=440_000)  # What a window holds of Kimi-K2.5's tokens.
    slowest = sum(max(sum(map(cost, batch)) for batch in step.micro_batches) for step in plan)
    assert sum(map(cost, samples)) / 8 > 0.9 * slowest
    assert sum(len(by_shard(order(plan, rank, 8))) for rank in range(8)) < len(by_shard(samples)) + 8


@given(st.integers(1, 40), st.sampled_from([0, 0.1, 0.5, 1, 1.5, 3]), st.integers(1, 3))
def test_a_weight_is_how_often_an_epoch_has_each_sample(count, weight, partitions):
    samples = references([(5, 5)] * 40, 4)
    samples += [replace(s, dataset="weighted", sample_id=f"w{s.sample_id}") for s in references([(5, 5)] * count, 4)]
    seen = Counter()
    for epoch in range(10):
        seen.update(order(plan_epoch(samples, 120, partitions, 0, epoch, weights={"weighted": weight})))
        assert all(abs(seen[sample] - weight * (epoch + 1)) < 1 for sample in samples[40:])
    assert [seen[sample] for sample in samples] == [10] * 40 + [round(10 * weight)] * count
