"""Filling planned shards from an engine's results, which arrive in any order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from draftmill.errors import EngineError
from draftmill.hashing import checksum
from draftmill.progress import track
from draftmill.store import ArtifactWriter, Shard


class _OfSample(Protocol):
    @property
    def sample_id(self) -> str: ...


Request = TypeVar("Request", bound=_OfSample)
Result = TypeVar("Result", bound=_OfSample)


@dataclass(frozen=True)
class PlannedShard(Generic[Request]):
    name: str
    inputs: str
    requests: Sequence[Request]


def ids_checksum(token_ids: ArrayLike) -> str:
    return checksum(np.asarray(token_ids, dtype="<i4").tobytes())


def fill_shards(
    writer: ArtifactWriter,
    plan: Sequence[PlannedShard[Request]],
    run: Callable[[list[Sequence[Request]]], Iterator[Result]],
    commit: Callable[[PlannedShard[Request], list[Result]], Shard],
) -> list[Shard]:
    """Run the requests of the shards that are not yet committed, and commit each as its last result arrives."""
    shards = {planned.name: shard for planned in plan if (shard := writer.committed(planned.name, planned.inputs))}
    missing = [planned for planned in plan if planned.name not in shards]
    awaited = {request.sample_id: planned for planned in missing for request in planned.requests}
    arrived: dict[str, dict[str, Result]] = defaultdict(dict)

    total = sum(len(planned.requests) for planned in plan)
    with track(f"{writer.spec.stage} {writer.spec.dataset}", "samples", total, resumed=total - len(awaited)) as meter:
        for result in run([planned.requests for planned in missing]) if missing else ():
            planned = awaited.pop(result.sample_id, None)
            if planned is None:
                raise EngineError(f"the engine answered sample {result.sample_id} twice, or unasked")
            arrived[planned.name][result.sample_id] = result
            if len(arrived[planned.name]) == len(planned.requests):
                results = arrived.pop(planned.name)
                shards[planned.name] = commit(planned, [results[request.sample_id] for request in planned.requests])
            meter.advance()
    if awaited:
        raise EngineError(f"the engine left {len(awaited)} samples unanswered, such as {next(iter(awaited))}")
    return [shards[planned.name] for planned in plan]
