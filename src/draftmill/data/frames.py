"""An artifact's Parquet shards as polars frames. What runs on GPU hosts reads them through `store/tables.py`."""

import io
from collections.abc import Sequence

import polars as pl

from draftmill.store import Artifact


def encode_frame(frame: pl.DataFrame) -> bytes:
    frame.write_parquet(data := io.BytesIO())
    return data.getvalue()


def decode_frame(data: bytes, columns: Sequence[str | pl.Expr] | None = None) -> pl.DataFrame:
    return pl.scan_parquet(data).select(columns or pl.all()).collect()


def read_frame(artifact: Artifact, columns: Sequence[str | pl.Expr] | None = None, prefix: str = "") -> pl.DataFrame:
    """Joins the shards whose names start with `prefix`. Only `columns` are kept of each, so tokens needn't add up."""
    return pl.concat(decode_frame(artifact.read(shard), columns) for shard in artifact.shards(prefix))
