"""Taking a row's tokens from the dataset's last reading, since encoding is most of the time that a long log takes.

So a change in how text becomes tokens must raise the stage's version, or old rows would keep theirs.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from draftmill.errors import StoreError
from draftmill.prompts.prompt import Prompt
from draftmill.runtime.hashing import checksum
from draftmill.samples.tables import PROMPTS, Encoded
from draftmill.store import Artifact, Shard, Spec, Store
from draftmill.store.tables import decode_rows

Encode = Callable[[Prompt], Encoded]

_SHARDS_IN_MEMORY = 3


class EarlierTokens:
    """Decodes each shard at most once. So it serves rows that have kept their order, and a shuffle costs little."""

    def __init__(self, store: Store, spec: Spec) -> None:
        others = store.of_dataset(spec.stage, str(spec.dataset))
        alike = [each for each in others if _how_encoded(each.manifest.spec) == _how_encoded(spec)]
        self._shards = [(newest, shard) for newest in alike[:1] for shard in newest.shards(PROMPTS)]
        self._holders = {key: number for number, place in enumerate(self._shards) for key in _rows_in(*place, [])}
        self._unread = set(range(len(self._shards)))
        self._at_hand: deque[dict[str, dict[str, Any]]] = deque(maxlen=_SHARDS_IN_MEMORY)

    def sparing(self, encode: Encode) -> Encode:
        """`encode` must depend on nothing but the prompt, with its answer, and the stage's settings."""

        def recall_or_encode(prompt: Prompt) -> Encoded:
            key = checksum(repr(prompt).encode())  # Unlike the prompt's id, this has its answer and its keys' order.
            row = self._find(key)
            if row is None:
                return replace(encode(prompt), encoded_from=key)
            tokens = row["prompt_ids"], row["adaptations"], row.get("output_ids")
            return Encoded(prompt.id, prompt.split_key, prompt, *tokens, encoded_from=key)

        return recall_or_encode

    def _find(self, key: str) -> dict[str, Any] | None:
        number = self._holders.get(key)
        if number is not None and number in self._unread:
            self._unread.remove(number)
            self._at_hand.append(_rows_in(*self._shards[number], ["prompt_ids", "adaptations", "output_ids"]))
        return next((rows[key] for rows in self._at_hand if key in rows), None)


def _how_encoded(spec: Spec) -> object:
    """Leaves out the settings that decide only which rows are read."""
    of_the_rows = dict.fromkeys(("source", "keeps", "sampled", "reading"))
    return spec.stage_version, spec.settings | of_the_rows, spec.settings["reading"].get("max_prompt_tokens")


def _rows_in(artifact: Artifact, shard: Shard, columns: list[str]) -> dict[str, dict[str, Any]]:
    """Token rows have no key, and neither have the rows of formats 1 and 2."""
    with suppress(StoreError):  # Its rows are simply encoded again.
        rows = decode_rows(artifact.read(shard), ["encoded_from", *columns])
        return {row["encoded_from"]: row for row in rows if row.get("encoded_from")}
    return {}
