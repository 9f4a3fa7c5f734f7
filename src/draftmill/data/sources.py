"""Where a drafter's states come from: the store, or the engine. Training and evaluation don't know which."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Protocol

from draftmill.store import Artifact, ArtifactWriter
from draftmill.store.sample_refs import SampleRef, by_shard, fill_batches
from draftmill.store.states import Fetch, SampleStates
from draftmill.training.inputs import TrainingInputs

REPLAY_BATCH_TOKENS = 4096

StatesBatch = list[tuple[SampleRef, SampleStates]]


class StateSource(Protocol):
    @property
    def stats(self) -> dict[str, Any] | None:
        """What was checked and left out on the way, if the source checks anything."""

    def batches(self, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large) -> Iterator[StatesBatch]:
        """Yields the samples with their states, in any order, less those that fail their checks."""

    def feeding(self, job: TrainingInputs, writer: ArtifactWriter) -> AbstractContextManager[str | None]:
        """Supplies a training while the block lasts. Yields the buffer's place, or None if ranks read the store."""


class StoredStates:
    stats = None

    def batches(self, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large) -> Iterator[StatesBatch]:
        for shard, members in by_shard(samples).items():
            stored = shard.read(fetch)
            for batch in fill_batches(members, REPLAY_BATCH_TOKENS):
                yield [(sample, stored[sample.sample_id]) for sample in batch]

    def feeding(self, job: TrainingInputs, writer: ArtifactWriter) -> AbstractContextManager[str | None]:
        return nullcontext()


def read_copies(
    source: StateSource, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large
) -> list[SampleStates]:
    """Reads the samples' states into memory of their own, since a view would keep its whole shard."""
    return [
        replace(view, token_ids=view.token_ids.clone(), aux=view.aux.clone(), final=view.final.clone())
        for batch in source.batches(samples, fetch)
        for _, view in batch
    ]
