"""Parquet, a row group at a time, and only the columns that matter."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftmill.errors import DataError, first_line
from draftmill.prompts.containers.arrow import BATCH_ROWS, columns_to_read, numbered_rows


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
        batches = self._file.iter_batches(BATCH_ROWS, [group], self._columns, use_threads=False)
        try:
            yield from numbered_rows(batches, self._first_rows[group])
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise DataError(f"row group {group} is damaged: {first_line(error)}") from error
