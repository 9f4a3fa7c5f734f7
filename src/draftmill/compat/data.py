"""The released records of a dataset, and the released calls on rows and states."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from draftmill.compat.store import stored_size
from draftmill.data import feeding, settings, shards, state_shards
from draftmill.data.dataset import DatasetChain
from draftmill.data.listing import Entry, sample_table, to_entries
from draftmill.data.online import OnlineStates
from draftmill.data.sources import StatesBatch, StoredStates, read_copies
from draftmill.data.verdicts import ScaleCheck, Verdict, summarise_verdicts, to_frame
from draftmill.engines import ExtractionRequest
from draftmill.integrity.findings import Finding
from draftmill.store import Artifact
from draftmill.store.sample_refs import SampleRef
from draftmill.store.states import Fetch, SampleStates
from draftmill.target import Target

STAGE_VERSION = state_shards.STAGE_VERSION
LANES_AHEAD = feeding.MICRO_BATCHES_AHEAD
answered_by = settings.answered_by
obtain_within_ceiling = shards.obtain_unless_refused
spec_ahead = state_shards.spec_ahead


class ChainOfFields(DatasetChain):
    """A chain whose artifacts are the fields of a dataclass, after its name."""

    @property
    def artifacts(self) -> list[Artifact]:  # type: ignore[override]
        record: Any = self
        return [artifact for each in fields(record)[1:] if (artifact := getattr(self, each.name))]


@dataclass(frozen=True)
class Answered(ChainOfFields):
    name: str
    prompts: Artifact = field()
    generations: Artifact = field()


@dataclass(frozen=True)
class Extracted(Answered):
    states: Artifact = field()

    @property
    def header(self) -> dict[str, Any]:
        return asdict(self.extracted_with.header)


@dataclass(frozen=True)
class DatasetArtifacts(Extracted):
    verdicts: Artifact = field()


def size_of(target: Target, codec: str, request: ExtractionRequest) -> int:
    output_length = len(request.token_ids) - request.prompt_length
    return stored_size(request.prompt_length, output_length, target.shape.hidden_size, codec)


def states_in_batches(
    samples: Sequence[SampleRef], online: OnlineStates | None, fetch: Fetch = Artifact.read_large
) -> Iterator[StatesBatch]:
    return (online or StoredStates()).batches(samples, fetch)


def read_into_memory(
    samples: Sequence[SampleRef], online: OnlineStates | None, fetch: Fetch = Artifact.read_large
) -> list[SampleStates]:
    return read_copies(online or StoredStates(), samples, fetch)


def scale_check(verdicts: Iterable[Verdict], data: Extracted) -> Callable[[Verdict], Iterable[Finding]]:
    check = ScaleCheck(to_frame(verdicts), data.layers)
    return lambda verdict: check.check(verdict["scales"])


def count_verdicts(verdicts: Iterable[Verdict]) -> dict[str, Any]:
    numbered = ({"sample_id": str(n), "findings": verdict["findings"]} for n, verdict in enumerate(verdicts))
    return summarise_verdicts(to_frame(numbered))


def list_samples(dataset: DatasetChain) -> Iterator[Entry]:
    return iter(to_entries(sample_table(dataset)))


def by_output_length(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.output_tokens, entry.prompt_tokens, entry.sample_id))


@contextmanager
def one_behind() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Runs work in the background, so that a shard is uploaded while the next is computed. Only one ever waits."""
    pending: list[Future[object]] = []
    with ThreadPoolExecutor(1, thread_name_prefix="shard-writer") as thread:

        def submit(work: Callable[[], object]) -> None:
            if pending:
                pending.pop().result()
            pending.append(thread.submit(work))

        yield submit
        if pending:
            pending.pop().result()
