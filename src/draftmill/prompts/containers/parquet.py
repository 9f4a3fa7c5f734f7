"""Parquet, a row group at a time, and only the columns that matter."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftmill.errors import DataError, first_line
from draftmill.prompts.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, UnusableRowError, column_name

_BATCH_ROWS = 64


class ParquetRows:
    def __init__(self, file: IO[bytes], main_columns: Collection[str], all_columns: Collection[str]) -> None:
        try:
            self._file = pq.ParquetFile(file)
        except pa.ArrowException as error:
            raise DataError(f"it is damaged Parquet, or was cut short: {first_line(error)}") from error
        names = self._file.schema_arrow.names
        recognised = any(column_name(name) in main_columns for name in names)
        self._columns = [
            name
            for name in names
            if column_name(name) in all_columns or (not recognised and not name.startswith("__index_level"))
        ]
        self.groups = self._file.num_row_groups
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self.groups))
        self._first_rows = list(accumulate(sizes, initial=1))

    def read(self, group: int) -> Iterator[tuple[int, Any, str | None]]:
        """Each row's number in the file, its value, and its fault."""
        batches = self._file.iter_batches(_BATCH_ROWS, [group], self._columns, use_threads=False)
        try:
            for number, row in enumerate((row for b in batches for row in _rows(b)), self._first_rows[group]):
                try:
                    yield number, _Cleaner().clean(row, 0), None
                except UnusableRowError as error:
                    yield number, None, str(error)
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise DataError(f"row group {group} is damaged: {first_line(error)}") from error


def _rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Python's times have no nanoseconds, which pandas writes."""
    columns = [column.cast(pa.string()) if pa.types.is_temporal(column.type) else column for column in batch.columns]
    return list(pa.record_batch(columns, batch.schema.names).to_pylist())


class _Cleaner:
    """To what JSON would have held. A struct has every key that any row has, and fills the absent ones with null."""

    def __init__(self) -> None:
        self._size = 0

    def clean(self, value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise UnusableRowError(TOO_DEEP)
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        self._size += len(value) if isinstance(value, str) else 1
        if self._size > MAX_ROW_CHARACTERS:
            raise UnusableRowError(TOO_LONG)
        if isinstance(value, list) and value and isinstance(value[0], tuple):  # A map.
            value = {str(key): item for key, item in value}
        if isinstance(value, dict):
            # A row keeps its empty columns, since its shape goes by their names.
            return {key: self.clean(item, depth + 1) for key, item in value.items() if item is not None or not depth}
        if isinstance(value, list):
            return [self.clean(item, depth + 1) for item in value]
        return value if value is None or isinstance(value, str | int | float) else str(value)
