"""Filling planned shards from an engine's results, which arrive in any order."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from draftmill.engines.protocol import OfSample, Refusal
from draftmill.errors import EngineError
from draftmill.hashing import checksum
from draftmill.progress import track
from draftmill.store import ArtifactWriter, Shard

logger = logging.getLogger(__name__)

Request = TypeVar("Request", bound=OfSample)
Result = TypeVar("Result", bound=OfSample)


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
    run: Callable[[list[Sequence[Request]]], Iterator[Result | Refusal]],
    commit: Callable[[PlannedShard[Request], list[Result], dict[str, str]], Shard],
) -> list[Shard]:
    """Run the requests of the shards that are not yet committed, and commit each as its last result arrives.

    `commit` gets the results in the order of the requests, and the reason for each sample that was refused.
    """
    shards = {planned.name: shard for planned in plan if (shard := writer.committed(planned.name, planned.inputs))}
    missing = [planned for planned in plan if planned.name not in shards]
    awaited = {request.sample_id: planned for planned in missing for request in planned.requests}
    arrived: dict[str, dict[str, Result | Refusal]] = defaultdict(dict)

    total = sum(len(planned.requests) for planned in plan)
    with track(f"{writer.spec.stage} {writer.spec.dataset}", "samples", total, resumed=total - len(awaited)) as meter:
        for result in run([planned.requests for planned in missing]) if missing else ():
            planned = awaited.pop(result.sample_id, None)
            if planned is None:
                raise EngineError(f"the engine answered sample {result.sample_id} twice, or unasked")
            arrived[planned.name][result.sample_id] = result
            if len(arrived[planned.name]) == len(planned.requests):
                by_id = arrived.pop(planned.name)
                ordered = [by_id[request.sample_id] for request in planned.requests]
                refused = {item.sample_id: item.reason for item in ordered if isinstance(item, Refusal)}
                results = [item for item in ordered if not isinstance(item, Refusal)]
                shards[planned.name] = commit(planned, results, refused)
            meter.advance()
    if awaited:
        raise EngineError(f"the engine left {len(awaited)} samples unanswered, such as {next(iter(awaited))}")
    return [shards[planned.name] for planned in plan]


def refusals(shards: Sequence[Shard]) -> dict[str, str]:
    """The reason for each sample that the engine refused, by its id."""
    return {sample: reason for shard in shards for sample, reason in shard.stats.get("refused", {}).items()}


def check_refusals(writer: ArtifactWriter, shards: Sequence[Shard], ceiling: float, key: str) -> None:
    """Past the ceiling, the likely cause is the server. So the shards with gaps are dropped, to be tried again."""
    if not (refused := refusals(shards)):
        return
    total = sum(shard.rows for shard in shards) + len(refused)
    sample, reason = next(iter(refused.items()))
    found = f"the engine can't take {len(refused)} of {total} samples"
    if len(refused) / total > ceiling:
        for shard in shards:
            if shard.stats.get("refused"):
                writer.discard(shard)
        raise EngineError(f"{found}, more than {key} allows; for {sample}, {reason}")
    logger.warning("%s: %s, which are set aside; for %s, %s", writer.spec.dataset, found, sample, reason)
