"""Rows as Parquet bytes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from draftmill.store.artifact import Artifact

PARQUET = ".parquet"


def encode_rows(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(list(rows), schema), sink, compression="zstd")
    data: bytes = sink.getvalue().to_pybytes()
    return data


def decode_rows(data: bytes, columns: Sequence[str] | None = None) -> list[dict[str, Any]]:
    """Lists of numbers come back as NumPy arrays, which take a ninth of the memory of Python's integers."""
    # If one of Arrow's threads lets go of Python's bytes while the interpreter exits, the process aborts.
    table = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False).read(columns, use_threads=False)
    cells = [_cells(column) for column in table.columns]
    return [dict(zip(table.column_names, row, strict=True)) for row in zip(*cells, strict=True)]


def read_rows(artifact: Artifact, columns: Sequence[str] | None = None, prefix: str = "") -> Iterator[dict[str, Any]]:
    for shard in artifact.shards(prefix):
        yield from decode_rows(artifact.read(shard), columns)


def _cells(column: pa.ChunkedArray) -> list[Any]:
    if pa.types.is_list(column.type) and pa.types.is_primitive(column.type.value_type):
        return [cell for chunk in column.chunks for cell in _views(chunk)]
    values: list[Any] = column.to_pylist()
    return values


def _views(lists: pa.ListArray) -> list[Any]:
    """Converts all the numbers at once, since each conversion gives up the GIL."""
    numbers = lists.values.to_numpy()
    bounds = pairwise(lists.offsets.to_pylist())
    valid = lists.is_valid().to_pylist()
    return [numbers[start:end] if is_valid else None for (start, end), is_valid in zip(bounds, valid, strict=True)]
