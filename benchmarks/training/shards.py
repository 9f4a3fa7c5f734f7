"""Shards of random states, of real shapes and lengths."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice

from shapes import random_sample

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.runtime.grouping import group_within
from draftmill.store import Artifact, Shard, Spec, Store
from draftmill.store.states import SampleStates, StatesHeader, StatesLayout, encode_states
from draftmill.store.states.index import SampleRef, StatesShard


def write_shards(
    store: Store, config: Eagle3Config, count: int, codec: str = "bf16", shard_bytes: int = 10**9
) -> tuple[Artifact, list[SampleStates]]:
    """Lengths are log-normal, with a median of 1,600 tokens, and a quarter of each is prompt.

    To save time the shards are copies of one, whose samples are returned, but each is a file of its own.
    """
    draw = random.Random(0)
    lengths = [min(16_384, 64 + int(1536 * draw.lognormvariate(0, 0.7))) for _ in range(1000)]
    layout = StatesLayout(config.hidden_size, len(config.layers), codec)
    lengths = group_within(lengths, shard_bytes, lambda n: layout.max_bytes(n // 4, n - n // 4))[0]
    samples = [random_sample(config, tokens // 4, tokens, str(index)) for index, tokens in enumerate(lengths)]
    data = encode_states(StatesHeader("", list(config.layers), codec), samples)
    stats = {"unzipped_size": sum(s.aux.nbytes + s.final.nbytes for s in samples)} if codec == "zstd" else {}
    writer = store.writer(Spec(stage="extract", stage_version=0, settings={}))

    def commit(index: int) -> Shard:
        return writer.commit(f"states-{index}", "", data, suffix=".pt", rows=len(samples), stats=stats)

    with ThreadPoolExecutor(4) as pool:
        shards = list(pool.map(commit, range(count)))
    return writer.finish(shards, rows=count * len(samples)), samples


def references(
    states: Artifact, samples: list[SampleStates], count: int, kind: type[StatesShard] = StatesShard
) -> list[SampleRef]:
    """As if there were `count` shards: the loader can't tell that it has read a file before."""
    return [
        SampleRef("", sample.sample_id, sample.prompt_length, len(sample.token_ids), source)
        for source in (kind(states, shard) for shard in islice(cycle(states.shards()), count))
        for sample in samples
    ]
