"""Joining a batch's requests to its results, which come in another file and in another order."""

import json
import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import islice
from typing import IO, Any

from draftmill.prompts.drawing import draw_rows, explained_spool
from draftmill.prompts.formats.logs.envelopes import batch_part
from draftmill.prompts.formats.logs.outcomes import check_succeeded
from draftmill.prompts.rows import FilteredError, Row
from draftmill.prompts.sources.files import Source
from draftmill.recipe import DatasetSettings
from draftmill.runtime.hashing import digest
from draftmill.runtime.progress import raise_if_stopped


def draw_joined_rows(source: Source, dataset: DatasetSettings) -> Generator[Row, None, None]:
    """Draws as `draw_rows` does, but a request comes with its result, and the two count as one row."""
    every_row = dataset.model_copy(update={"limit": None})
    with closing(_joined(source, dataset if dataset.is_sampled else every_row, every_row)) as rows:
        yield from islice(rows, None if dataset.is_sampled else dataset.limit)


def _joined(source: Source, drawn: DatasetSettings, every_row: DatasetSettings) -> Generator[Row, None, None]:
    results = None
    with ExitStack() as stack:
        for row in stack.enter_context(closing(draw_rows(source, drawn))):
            part = batch_part(row.value)
            if not part:
                yield row
                continue
            if results is None:  # Only a source with a batch in it is read twice.
                with explained_spool():
                    results = _Results(stack.enter_context(tempfile.TemporaryFile()), source, every_row)
            if part == "request":
                yield results.join(row)
            elif not results.is_asked_for(row):
                yield Row(row.place, None, f"the source has no request with the custom_id {_shown(row)}")


class _Results:
    """They wait on disk."""

    def __init__(self, spool: IO[bytes], source: Source, dataset: DatasetSettings) -> None:
        self._spool = spool
        self._offsets: dict[str, int] = {}
        self._requests: dict[str, str] = {}
        self._ambiguous: set[str] = set()
        for row in draw_rows(source, dataset):
            raise_if_stopped()
            part = batch_part(row.value)
            if part == "request" and self._requests.setdefault(_id(row), own := digest(row.value)) != own:
                self._ambiguous.add(_id(row))
            elif part == "result":
                result = {
                    "response": row.value.get("response") or row.value.get("result"),
                    "error": row.value.get("error"),
                }
                if _id(row) not in self._offsets or _has_succeeded(result):  # A retry wins over a failure.
                    self._offsets[_id(row)] = spool.tell()
                    spool.write(json.dumps(result).encode() + b"\n")

    def is_asked_for(self, result: Row) -> bool:
        return _id(result) in self._requests

    def join(self, request: Row) -> Row:
        if _id(request) in self._ambiguous:
            fault = f"different requests have the custom_id {_shown(request)}; make each batch a dataset of its own"
        elif _id(request) not in self._offsets:
            fault = (
                f"the source has no result with the custom_id {_shown(request)}; "
                "name a folder or a glob that has the batch's input and its output"
            )
        else:
            self._spool.seek(self._offsets[_id(request)])
            return Row(request.place, request.value | json.loads(self._spool.readline()))
        return Row(request.place, None, fault)


def _has_succeeded(result: dict[str, Any]) -> bool:
    try:
        check_succeeded(result)
        check_succeeded(result["response"] if isinstance(result["response"], dict) else {})
    except FilteredError:
        return False
    return True


def _id(row: Row) -> str:
    return str(row.value["custom_id"])


def _shown(row: Row) -> str:
    return repr(_id(row)[:60])
