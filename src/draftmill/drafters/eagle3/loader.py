"""From shards to batches on the device, ahead of the step that needs them."""

import contextvars
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby

import torch
from torch import Tensor

from draftmill.drafters.eagle3.batch import Batch, pack
from draftmill.drafters.eagle3.plan import PlannedStep
from draftmill.drafters.eagle3.samples import StatesShard, by_shard
from draftmill.store import Artifact
from draftmill.store.states import Fetch, SampleStates

READERS = 6
BATCHES_AHEAD = 2


def stream(
    plan: Sequence[PlannedStep],
    batch_tokens: int,
    rank: int = 0,
    ranks: int = 1,
    fetch: Fetch = Artifact.read_large,
) -> Generator[list[SampleStates], None, None]:
    """The rank's batches. The next window's shards are read meanwhile, so two windows are in memory."""
    windows = [
        [batch for step in steps for batch in step.batches(batch_tokens, rank, ranks)]
        for _, steps in groupby(plan, key=lambda step: (step.epoch, step.window))
    ]
    readers = ThreadPoolExecutor(READERS, thread_name_prefix="shard-reader")
    loaded: dict[StatesShard, Future[dict[str, SampleStates]]] = {}
    try:
        for index, window in enumerate(windows):
            needed = by_shard([sample for ahead in windows[index : index + 2] for batch in ahead for sample in batch])
            loaded = {shard: loaded.get(shard) or readers.submit(shard.read, fetch) for shard in needed}
            for batch in window:
                yield [loaded[sample.shard].result()[sample.sample_id] for sample in batch]
    finally:
        readers.shutdown(cancel_futures=True)


def packed_ahead(
    batches: Iterator[list[SampleStates]], embedding: Tensor, device: torch.device
) -> Generator[Batch | None, None, None]:
    """A thread packs them, and copies them to a GPU on a stream of its own. An empty one gives None."""
    copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def pack_next() -> Batch | None:
        if not (samples := next(batches)):
            return None
        if copies is None:
            return pack(samples, embedding, device)
        with torch.cuda.device(device), torch.cuda.stream(copies):
            batch = pack(samples, embedding, device)
        copies.synchronize()
        return batch

    context = contextvars.copy_context()  # So that a wait for online states ends when the run is stopped.
    with ThreadPoolExecutor(1, thread_name_prefix="packer") as packer:
        upcoming = deque(packer.submit(context.run, pack_next) for _ in range(BATCHES_AHEAD))
        while not isinstance(upcoming[0].exception(), StopIteration):
            batch = upcoming.popleft().result()
            upcoming.append(packer.submit(context.run, pack_next))
            for value in (*vars(batch).values(), *vars(batch.packing).values()) if batch else ():
                if copies and isinstance(value, Tensor):
                    # Or the next copy could get its memory while the step still reads it.
                    value.record_stream(torch.cuda.current_stream())
            yield batch
