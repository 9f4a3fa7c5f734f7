"""From shards to batches on the device, ahead of the step that needs them."""

import contextvars
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import is_dataclass
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from draftmill.store import Artifact
from draftmill.store.states import Fetch, SampleStates
from draftmill.store.states.index import StatesShard, by_shard
from draftmill.training.batching import PlannedStep

READERS = 6
BATCHES_AHEAD = 2

Batch = TypeVar("Batch")


def stream(
    plan: Sequence[PlannedStep],
    batch_tokens: int,
    rank: int = 0,
    ranks: int = 1,
    fetch: Fetch = Artifact.read_large,
) -> Generator[list[SampleStates], None, None]:
    """Yields the rank's batches. The next window's shards are read meanwhile, so two windows are in memory."""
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


def pack_ahead(
    batches: Iterator[list[SampleStates]], pack: Callable[[list[SampleStates]], Batch], device: torch.device
) -> Generator[Batch | None, None, None]:
    """Packs batches on a thread, and copies them to a GPU on a stream of its own. An empty one gives None."""
    copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def pack_next() -> Batch | None:
        samples = next(batches)
        if not samples:
            return None
        if copies is None:
            return pack(samples)
        with torch.cuda.device(device), torch.cuda.stream(copies):
            batch = pack(samples)
        copies.synchronize()
        return batch

    context = contextvars.copy_context()  # So that a wait for online states ends when the run is stopped.
    with ThreadPoolExecutor(1, thread_name_prefix="packer") as packer:
        upcoming = deque(packer.submit(context.run, pack_next) for _ in range(BATCHES_AHEAD))
        while not isinstance(upcoming[0].exception(), StopIteration):
            batch = upcoming.popleft().result()
            upcoming.append(packer.submit(context.run, pack_next))
            for tensor in _tensors_of(batch) if copies else ():
                # Or the next copy could get its memory while the step still reads it.
                tensor.record_stream(torch.cuda.current_stream())
            yield batch


def _tensors_of(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor) and value.is_cuda:
        yield value
    elif is_dataclass(value):
        for field in vars(value).values():
            yield from _tensors_of(field)
