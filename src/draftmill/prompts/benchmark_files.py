"""Reading the benchmarks that training must not overlap."""

from collections.abc import Sequence

from draftmill.errors import DataError
from draftmill.prompts.formats.side_columns import SIDE_COLUMNS
from draftmill.prompts.overlap import Benchmarks
from draftmill.prompts.reader import PromptReader, Reject
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import DatasetSettings
from draftmill.recipe.datasets import HUB_SCHEME, ColumnSettings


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
