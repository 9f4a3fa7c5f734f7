"""Folders as `datasets` saves them."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from draftmill.errors import DataError
from draftmill.prompts.rows import MAX_ROW_CHARACTERS
from tests.support.reading import read, read_bytes
from tests.support.shapes import user

TEXTS = [f"Question {n}" for n in range(150)]


def as_arrow(texts, new=pa.ipc.new_stream):
    table = pa.Table.from_pylist([{"id": text, "messages": [user(text)]} for text in texts])
    sink = pa.BufferOutputStream()
    with new(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=100)
    return sink.getvalue().to_pybytes()


def test_a_saved_set_is_read_without_its_cache_and_metadata(tmp_path):
    files = {
        "dataset_dict.json": b'{"splits": ["train", "test"]}',
        "train/state.json": b"{}",
        "train/dataset_info.json": b"{}",
        "train/cache-0a1b.arrow": as_arrow(["Mapped"]),
        "train/data-00000-of-00002.arrow": as_arrow(TEXTS[:120]),
        "train/data-00001-of-00002.arrow": as_arrow(TEXTS[120:]),
        "test/data-00000-of-00001.arrow": as_arrow(["Tested"]),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    found = read(tmp_path, split="train")
    assert (found.texts, found.rejects) == (TEXTS, [])
    assert str(found.kept[110].place) == "train/data-00000-of-00002.arrow, row 111"
    assert read(tmp_path).texts == ["Tested", *TEXTS]


@pytest.mark.parametrize(
    "data", [as_arrow(TEXTS, pa.ipc.new_file), gzip.compress(as_arrow(TEXTS))], ids=["file", "gzip"]
)
def test_arrow_is_known_by_its_content(data):
    assert read_bytes(data, "no-suffix").texts == TEXTS


def test_a_stream_that_was_cut_short_fails():
    with pytest.raises(DataError, match="damaged Arrow, or was cut short"):
        read_bytes(as_arrow(TEXTS)[:-200], "data.arrow")


def test_a_picture_in_a_table_is_the_reason_however_large(tmp_path):
    pictures = [{"bytes": bytes(MAX_ROW_CHARACTERS + 1), "path": None}, {"bytes": None, "path": None}, None]
    pq.write_table(pa.table({"question": TEXTS[:3], "image": pictures}), tmp_path / "p.parquet")
    found = read(tmp_path / "p.parquet")
    assert (found.texts, found.rejects[0].reason[:17]) == (TEXTS[1:3], "the row has image")
