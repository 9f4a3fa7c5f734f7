"""Reading the benchmarks that training must not overlap, and telling whether a prompt does."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from draftmill.errors import DataError
from draftmill.prompts.formats.side_columns import SIDE_COLUMNS
from draftmill.prompts.reader import PromptReader, Reject
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings
from draftmill.recipe.datasets import HUB_SCHEME, ColumnSettings
from draftmill.runtime.hashing import digest

RUN_WORDS = 13
SHORTEST_RUN = 8
# A run that more of a benchmark's prompts share is its instructions, and no sign of a leak.
MAX_SHARED = 3

# Chinese and Japanese have no spaces, so there each character is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")

Words = tuple[str, ...]


class Benchmarks:
    def __init__(self, texts: Iterable[str]) -> None:
        self._whole = {words for text in texts if (words := _words(text))}
        shared = Counter(run for words in self._whole for run in set(_runs(words, min(len(words), RUN_WORDS))))
        self._runs: dict[int, set[Words]] = defaultdict(set)
        for run, count in shared.items():
            if count <= MAX_SHARED and len(run) >= SHORTEST_RUN:
                self._runs[len(run)].add(run)
        self.fingerprint = digest(sorted(self._whole))

    def overlap(self, text: str) -> bool:
        return any(True for _ in self.shared_with(text))

    def shared_with(self, text: str) -> Iterator[Words]:
        """Yields each whole prompt, and each run of words, that both the text and a benchmark have."""
        words = _words(text)
        if words in self._whole:
            yield words
        for length, runs in self._runs.items():
            yield from runs.intersection(_runs(words, length))


def _words(text: str) -> Words:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _runs(words: Words, length: int) -> Iterator[Words]:
    return zip(*(words[start:] for start in range(length)), strict=False)


def read_benchmarks(sources: Sequence[str]) -> Benchmarks:
    texts: list[str] = []
    # A question leaks even without its options, its passage or its picture. Alpaca's `context` is part of its text.
    columns = ColumnSettings(ignore=tuple(SIDE_COLUMNS - {"context"}))
    for source in sources:
        split = "test" if source.startswith(HUB_SCHEME) else None
        dataset = DatasetSettings(name="benchmark", source=source, split=split, later_turns=1_000_000, columns=columns)
        before = len(texts)
        for item in PromptReader(dataset, resolve_source(dataset), lambda prompt: prompt.texts("user")):
            if not isinstance(item, Reject):
                texts += item.prepared
            elif item.kind == "unusable":  # Going on would leave that problem in the training data without a word.
                raise DataError(f"{source}, {item.for_logs}")
        if len(texts) == before:
            raise DataError(f"{source} is empty")
    return Benchmarks(texts)
