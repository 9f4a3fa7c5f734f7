"""A source file as a stream of prompts."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from draftmill.prompts.formats import to_prompt
from draftmill.prompts.jsonl import read_jsonl
from draftmill.prompts.prompt import Prompt, Reject, UnusableRowError


def read_prompts(path: Path, limit: int | None = None) -> Iterator[tuple[int, Prompt] | Reject]:
    """One item for each of the first `limit` rows: its line number and prompt, or why it has none."""
    for item in islice(read_jsonl(path), limit):
        if isinstance(item, Reject):
            yield item
            continue
        line, row = item
        try:
            yield line, to_prompt(row)
        except UnusableRowError as error:
            yield Reject(line, str(error))
