"""Results that an earlier artifact of the dataset already holds, so that added rows cost only themselves."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

from draftmill.engines.protocol import OfSample
from draftmill.store import Artifact, Shard

Request = TypeVar("Request", bound=OfSample)
Result = TypeVar("Result", bound=OfSample)

MOST_DONORS = 3


class Reusable(Generic[Request, Result]):
    """Finds results in earlier artifacts. `key` names all that a result depends on, and `keys_in` lists a shard's."""

    def __init__(
        self,
        donors: Sequence[Artifact],
        key: Callable[[Request], str],
        keys_in: Callable[[Artifact, Shard], Iterable[str]],
        decode: Callable[[bytes], Sequence[Result]],
    ) -> None:
        self._key = key
        self.shards = [(donor, shard) for donor in donors[:MOST_DONORS] for shard in donor.whole_shards()]
        # The first donor wins.
        self._holders = {key: n for n in reversed(range(len(self.shards))) for key in keys_in(*self.shards[n])}

        @lru_cache(2)  # Rows keep their order, so a new shard draws on two neighbours.
        def results(number: int) -> dict[str, Result]:
            donor, shard = self.shards[number]
            return {result.sample_id: result for result in decode(donor.read(shard))}

        self._results = results

    def has(self, request: Request) -> bool:
        return bool(self._holders) and self._key(request) in self._holders

    def result(self, request: Request) -> Result:
        return self._results(self._holders[self._key(request)])[request.sample_id]
