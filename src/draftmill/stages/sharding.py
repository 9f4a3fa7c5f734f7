"""Filling planned shards, from rows that an earlier artifact holds and from an engine's results in any order."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from draftmill.engines.protocol import OfSample, Refusal
from draftmill.errors import EngineError
from draftmill.runtime.hashing import checksum
from draftmill.runtime.progress import raise_if_stopped, track
from draftmill.runtime.threads import in_background
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store

logger = logging.getLogger(__name__)


Request = TypeVar("Request", bound=OfSample)
Result = TypeVar("Result", bound=OfSample)

_NEWEST_DONORS = 3


def likely_donors(artifacts: Sequence[Artifact]) -> list[Artifact]:
    """Takes the newest few, and the one with the most work, which some small trials must not push out of sight."""
    largest = max(artifacts, key=lambda a: a.manifest.rows - a.manifest.stats.get("source_texts", 0), default=None)
    return [each for number, each in enumerate(artifacts) if number < _NEWEST_DONORS or each is largest]


class Reusable(Generic[Request, Result]):
    """Finds results in earlier artifacts. `key` names all that a result depends on, and `keys_in` lists a shard's."""

    def __init__(
        self,
        donors: Sequence[Artifact],
        key: Callable[[Request], str],
        keys_in: Callable[[Artifact, Shard], Iterable[str]],
        decode: Callable[[bytes], Sequence[Result]],
        given: Mapping[str, Result] | None = None,
        *,
        shards_in_memory: int | None,
    ) -> None:
        """`given` has results that need no engine, by their samples' ids. They win over the donors'."""
        self._key = key
        self.given = given or {}
        self.shards = [(donor, shard) for donor in likely_donors(donors) for shard in donor.whole_shards()]
        # The first donor wins.
        self._holders = {key: n for n in reversed(range(len(self.shards))) for key in keys_in(*self.shards[n])}

        @lru_cache(shards_in_memory)
        def results(number: int) -> dict[str, Result]:
            donor, shard = self.shards[number]
            return {result.sample_id: result for result in decode(donor.read(shard))}

        self._results = results

    def has(self, request: Request) -> bool:
        return request.sample_id in self.given or (bool(self._holders) and self._key(request) in self._holders)

    def result(self, request: Request) -> Result:
        if request.sample_id in self.given:
            return self.given[request.sample_id]
        return self._results(self._holders[self._key(request)])[request.sample_id]


@dataclass(frozen=True)
class PlannedShard(Generic[Request]):
    name: str
    inputs: str
    requests: Sequence[Request]


def ids_checksum(token_ids: ArrayLike) -> str:
    return checksum(np.asarray(token_ids, dtype="<i4").tobytes())


def answer_key(sample_id: str, prompt_ids: ArrayLike) -> str:
    """Names the prompt for which a stored answer can be used again."""
    return sample_id + ids_checksum(prompt_ids)


def refusals(shards: Sequence[Shard]) -> dict[str, str]:
    """Gives the reason for each sample that the engine refused, by its id."""
    return {sample: reason for shard in shards for sample, reason in shard.stats.get("refused", {}).items()}


def obtain_unless_refused(
    store: Store, spec: Spec, max_refused: float, build: Callable[[ArtifactWriter], Artifact]
) -> Artifact:
    """Finds or builds the artifact. One that lacks more samples than the recipe allows doesn't count as cached."""
    artifact = store.find(spec)
    if artifact is None or (count := len(refusals(artifact.shards()))) > max_refused * (count + artifact.manifest.rows):
        artifact = build(store.writer(spec))
    if refused := refusals(artifact.shards()):
        logger.warning(
            "%s %s: %s. They are set aside; a max_refused of 0 asks for them again",
            spec.stage,
            spec.dataset,
            _describe(refused, len(refused) + artifact.manifest.rows),
        )
    return artifact


def fill_shards(
    writer: ArtifactWriter,
    plan: Sequence[PlannedShard[Request]],
    max_refused: float,
    *,
    ceiling_key: str,
    run: Callable[[list[Sequence[Request]]], Iterator[Result | Refusal]],
    commit: Callable[[PlannedShard[Request], list[Result], dict[str, str]], Shard],
    decode: Callable[[bytes], Sequence[Result]],
    reusable: Reusable[Request, Result],
) -> list[Shard]:
    """Run the requests that have no stored result, and commit each shard as its last result arrives.

    `commit` gets the results in the order of the requests, and the reason for each sample that was refused.
    `decode` gives a committed shard's results back, for when its refused samples are asked for again.
    """
    total = sum(len(planned.requests) for planned in plan)
    wanted = {(planned.name, planned.inputs) for planned in plan}
    shards = {shard.name: shard for shard in writer.all_committed() if (shard.name, shard.inputs) in wanted}
    refused = refusals(list(shards.values()))
    asked_again: set[str] = set()
    if len(refused) > max_refused * total:  # The likely cause is the server, which may have been put right since.
        asked_again = set(refused)
        refused = {}
    asked = {
        planned.name: [
            request
            for request in planned.requests
            if (request.sample_id in asked_again if planned.name in shards else not reusable.has(request))
        ]
        for planned in plan
    }
    awaited = {request.sample_id: planned for planned in plan for request in asked[planned.name]}
    writer.computed = len(awaited)
    arrived: dict[str, dict[str, Result | Refusal]] = defaultdict(dict)

    def complete(planned: PlannedShard[Request], by_id: dict[str, Result | Refusal]) -> None:
        if earlier := shards.get(planned.name):
            by_id |= {result.sample_id: result for result in decode(writer.read(earlier))}
            writer.discard(earlier)
        ordered = [by_id.get(request.sample_id) or reusable.result(request) for request in planned.requests]
        reasons = {item.sample_id: item.reason for item in ordered if isinstance(item, Refusal)}
        shards[planned.name] = commit(planned, [item for item in ordered if not isinstance(item, Refusal)], reasons)

    label = f"{writer.spec.stage} {writer.spec.dataset}"
    for_the_engine = total - len(reusable.given)
    resumed = for_the_engine - len(awaited)
    with track(label, "samples", for_the_engine, resumed=resumed) as meter, in_background() as hand_over:
        for planned in plan:
            if planned.name not in shards and not asked[planned.name]:
                raise_if_stopped()
                complete(planned, {})
        for result in run([group for group in asked.values() if group]) if awaited else ():
            planned_shard = awaited.pop(result.sample_id, None)
            if planned_shard is None:
                raise EngineError(f"the engine answered sample {result.sample_id} twice, or unasked")
            arrived[planned_shard.name][result.sample_id] = result
            if len(arrived[planned_shard.name]) == len(asked[planned_shard.name]):
                hand_over(partial(complete, planned_shard, arrived.pop(planned_shard.name)))
            if isinstance(result, Refusal):
                refused[result.sample_id] = result.reason
                if len(refused) > max_refused * total:
                    raise EngineError(f"{_describe(refused, total)}. That is more than {ceiling_key} allows")
            meter.advance()
    if awaited:
        raise EngineError(f"the engine left {len(awaited)} samples unanswered, such as {next(iter(awaited))}")
    return [shards[planned.name] for planned in plan]


def _describe(refused: dict[str, str], total: int) -> str:
    sample, reason = next(iter(refused.items()))
    return f"the engine can't take {len(refused)} of {total} samples; for {sample}, {reason}"
