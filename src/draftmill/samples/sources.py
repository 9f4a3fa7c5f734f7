"""Where a drafter's states come from: the store, or the engine. Training and evaluation don't know which."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Protocol

from draftmill.runtime.progress import track
from draftmill.runtime.threads import map_in_order
from draftmill.samples.stats import OnlineStats
from draftmill.store import Artifact, ArtifactWriter
from draftmill.store.states import Fetch, SampleStates
from draftmill.store.states.index import SampleRef, by_shard, fill_batches
from draftmill.training.inputs import TrainingInputs

REPLAY_BATCH_TOKENS = 4096

StatesBatch = list[tuple[SampleRef, SampleStates]]


class StateSource(Protocol):
    @property
    def stats(self) -> OnlineStats | None:
        """Gives what was checked and left out on the way, if the source checks anything."""

    def batches(self, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large) -> Iterator[StatesBatch]:
        """Yields the samples with their states, in any order, less those that fail their checks."""

    def feeding(self, job: TrainingInputs, writer: ArtifactWriter) -> AbstractContextManager[str | None]:
        """Supplies a training while the block lasts. Yields the buffer's place, or None if ranks read the store."""


class StoredStates:
    stats = None

    def batches(self, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large) -> Iterator[StatesBatch]:
        def read(members: list[SampleRef]) -> tuple[list[SampleRef], dict[str, SampleStates]]:
            return members, members[0].shard.read_some([sample.sample_id for sample in members], fetch)

        for members, stored in map_in_order(read, by_shard(samples).values()):
            for batch in fill_batches(members, REPLAY_BATCH_TOKENS):
                yield [(sample, stored[sample.sample_id]) for sample in batch]

    def feeding(self, job: TrainingInputs, writer: ArtifactWriter) -> AbstractContextManager[str | None]:
        return nullcontext()


def read_copies(
    source: StateSource, samples: Sequence[SampleRef], fetch: Fetch = Artifact.read_large
) -> list[SampleStates]:
    """Reads the samples' states into memory of their own, since a view would keep its whole shard."""
    copies: list[SampleStates] = []
    if samples:
        with track("fetch states", "samples", len(samples)) as meter:
            for batch in source.batches(samples, fetch):
                copies += (
                    replace(s, token_ids=s.token_ids.clone(), aux=s.aux.clone(), final=s.final.clone())
                    for _, s in batch
                )
                meter.advance(len(batch))
    return copies
