from draftmill.drafters.eagle3.loader import by_shard, plan_epoch, stream


def order(plan):
    return [sample.sample_id for batch in plan for sample in batch.samples]


def test_an_epoch_streams_each_sample_once_in_bounded_batches_and_windows(project):
    samples, _ = project.stages().corpus().split(0.2)
    plan = plan_epoch(samples, batch_tokens=120, seed=0, epoch=0, window_bytes=200_000)

    assert sorted(order(plan)) == sorted(sample.sample_id for sample in samples)
    assert plan[-1].window >= 2
    for window in range(plan[-1].window + 1):
        shards = by_shard([sample for batch in plan if batch.window == window for sample in batch.samples])
        assert sum(source.shard.size for source in shards) <= 200_000
    for start in (0, 5):
        batches = list(stream(plan[start:]))
        assert [sample.sample_id for batch in batches for sample in batch] == order(plan[start:])
        assert all(sum(len(sample.token_ids) for sample in batch) <= 120 for batch in batches)

    assert order(plan) == order(plan_epoch(samples, 120, 0, 0, 200_000))
    assert order(plan) != order(plan_epoch(samples, 120, 0, 1, 200_000))
    assert all(len(batch.samples) == 1 for batch in plan_epoch(samples, 1, 0, 0))
