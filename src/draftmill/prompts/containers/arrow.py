"""Arrow, as `datasets` saves it, and Parquet, a row group at a time. Only the columns that matter are read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftmill.errors import DataError, first_line
from draftmill.prompts.formats.fields import MEDIA_KEYS, is_filled
from draftmill.prompts.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, UnusableRowError, column_name

ChooseColumns = Callable[[Sequence[str]], list[str]]

BATCH_ROWS = 64

_MOST_ROW_BYTES = 8 * MAX_ROW_CHARACTERS
_LONG_VALUE_BYTES = 1 << 20
_USUAL_GROWTH = 16


def read_arrow(stream: IO[bytes], choose_columns: ChooseColumns) -> Iterator[tuple[int, Any, str | None]]:
    """Yields each row's number in the stream, its value, and its fault."""
    try:
        reader = pa.ipc.open_stream(stream)
        columns = choose_columns(reader.schema.names)
        yield from numbered_rows(_checked_slices(batch.select(columns) for batch in reader), 1)
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        if isinstance(error, DataError) or getattr(error, "errno", None):  # pyarrow's own OSErrors have no number.
            raise
        raise DataError(f"it is damaged Arrow, or was cut short: {first_line(error)}") from error


def _checked_slices(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        batch.validate(full=True)  # The reader trusts a file's offsets, and a wrong one would crash the process.
        # Every row of a dictionary's column may stand for one long value.
        rows = 1 if any(pa.types.is_dictionary(column.type) for column in batch.columns) else BATCH_ROWS
        yield from (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))


def numbered_rows(batches: Iterable[pa.RecordBatch], first: int) -> Iterator[tuple[int, Any, str | None]]:
    for number, row in enumerate((row for batch in batches for row in _rows(batch)), first):
        try:
            yield number, _Cleaner().clean(row, 0), None
        except UnusableRowError as error:
            yield number, None, str(error)


def _rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    columns = [_cells(column) for column in batch.columns]
    return [
        {name: cells[row] for name, cells in zip(batch.schema.names, columns, strict=True)} for row in range(len(batch))
    ]


def _cells(column: pa.Array) -> list[Any]:
    if pa.types.is_temporal(column.type):  # Python's times have no nanoseconds, which pandas writes.
        column = column.cast(pa.string())
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    kind = column.type.value_type if is_list else column.type
    if is_list and (pa.types.is_integer(kind) or pa.types.is_floating(kind)) and not column.flatten().null_count:
        # Through NumPy, token ids convert many times faster.
        return [cell.values.to_numpy().tolist() if cell.is_valid else None for cell in column]
    return list(column.to_pylist())


class _Cleaner:
    """To what JSON would have held. A struct has every key that any row has, and fills the absent ones with null."""

    def __init__(self) -> None:
        self._size = 0

    def clean(self, value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise UnusableRowError(TOO_DEEP)
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        is_numbers = isinstance(value, list) and bool(value) and type(value[0]) in (int, float)
        self._size += len(value) if is_numbers or isinstance(value, str) else 1
        if self._size > MAX_ROW_CHARACTERS:
            raise UnusableRowError(TOO_LONG)
        if is_numbers:
            return value
        if isinstance(value, list) and value and isinstance(value[0], tuple):  # A map.
            value = {str(key): item for key, item in value}
        if isinstance(value, dict):
            if not depth:  # A picture's bytes would make the row too long, which is not why it can't be used.
                value = {k: _stand_in(k, item) for k, item in value.items()}
            # A row keeps its empty columns, since its shape goes by their names.
            return {key: self.clean(item, depth + 1) for key, item in value.items() if item is not None or not depth}
        if isinstance(value, list):
            return [self.clean(item, depth + 1) for item in value]
        return value if value is None or isinstance(value, str | int | float) else str(value)


def _stand_in(column: str, value: Any) -> Any:
    if column_name(column) in MEDIA_KEYS and not isinstance(value, str):
        return is_filled(value) or None
    return value


class ParquetRows:
    def __init__(self, file: IO[bytes], choose_columns: ChooseColumns) -> None:
        try:
            self._file = pq.ParquetFile(file)
        except pa.ArrowException as error:
            raise DataError(f"it is damaged Parquet, or was cut short: {first_line(error)}") from error
        self._columns = choose_columns(self._file.schema_arrow.names)
        self.groups = self._file.num_row_groups
        sizes = (self._file.metadata.row_group(group).num_rows for group in range(self.groups))
        self._first_rows = list(accumulate(sizes, initial=1))

    def read(self, group: int) -> Iterator[tuple[int, Any, str | None]]:
        """Yields each row's number in the file, its value, and its fault."""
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
