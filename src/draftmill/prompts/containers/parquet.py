"""Parquet, a row group at a time, and only the columns that matter."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftmill.errors import DataError, first_line
from draftmill.prompts.containers.arrow import BATCH_ROWS, columns_to_read, numbered_rows
from draftmill.prompts.rows import MAX_ROW_CHARACTERS, TOO_LONG

_MOST_ROW_BYTES = 8 * MAX_ROW_CHARACTERS
_LONG_VALUE_BYTES = 1 << 20
_USUAL_GROWTH = 16


class ParquetRows:
    def __init__(self, file: IO[bytes], main_columns: Collection[str], all_columns: Collection[str]) -> None:
        try:
            self._file = pq.ParquetFile(file)
        except pa.ArrowException as error:
            raise DataError(f"it is damaged Parquet, or was cut short: {first_line(error)}") from error
        self._columns = columns_to_read(self._file.schema_arrow.names, main_columns, all_columns)
        self.groups = self._file.num_row_groups
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self.groups))
        self._first_rows = list(accumulate(sizes, initial=1))

    def read(self, group: int) -> Iterator[tuple[int, Any, str | None]]:
        """Each row's number in the file, its value, and its fault."""
        batches = self._file.iter_batches(self._batch_rows(group), [group], self._columns, use_threads=False)
        try:
            yield from numbered_rows(batches, self._first_rows[group])
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise DataError(f"row group {group} is damaged: {first_line(error)}") from error

    def _batch_rows(self, group: int) -> int:
        """A few bytes can stand for a long value in every row, so what may hold one is read a row at a time."""
        metadata = self._file.metadata.row_group(group)
        chunks = (metadata.column(index) for index in range(metadata.num_columns))
        rows = BATCH_ROWS
        for chunk in (each for each in chunks if each.path_in_schema.split(".")[0] in self._columns):
            size = chunk.total_uncompressed_size
            if max(size, chunk.num_values) > _MOST_ROW_BYTES * max(1, metadata.num_rows):
                raise DataError(f"in row group {group}, {TOO_LONG}")
            is_dense = size > _USUAL_GROWTH * chunk.total_compressed_size
            dictionary = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
            if size > _LONG_VALUE_BYTES and (is_dense or dictionary > 2 * _LONG_VALUE_BYTES):
                rows = 1
        return rows
