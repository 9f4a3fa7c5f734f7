"""A file as people really save it gives the same prompts as a clean one."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from draftmill.errors import DataError
from draftmill.prompts.formats.logs.outcomes import _LOGGERS_MARKS
from draftmill.prompts.rows import MAX_ROW_CHARACTERS
from tests.support.reading import read_bytes

TEXTS = ["Plain", 'A comma, a ; and "quotes"', "Two\nlines with a \\", "Café 日本語 🙂", "[not a list]"]


def as_jsonl(texts):
    return "".join(json.dumps({"id": n, "prompt": text}, ensure_ascii=False) + "\n" for n, text in enumerate(texts))


def as_array(texts, **options):
    return json.dumps([{"id": n, "prompt": text} for n, text in enumerate(texts)], **options)


def as_table(texts, delimiter=",", header=("id", "prompt"), **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows([header, *enumerate(texts)])
    return text.getvalue()


def as_parquet(rows, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


def zipped(**members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return sink.getvalue()


JSONL = as_jsonl(TEXTS).encode()
PARQUET = as_parquet([{"Prompt": text, "system": None} for text in TEXTS], row_group_size=2)
SAVED = {
    "p.jsonl": JSONL,
    "lines-called.json": JSONL,
    "no-suffix": JSONL,
    "commas.jsonl": JSONL.replace(b"}\n", b"},\n"),
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + line for line in JSONL.splitlines(keepends=True)) + b"\x1a",
    "minified.json": as_array(TEXTS),
    "indented.json": as_array(TEXTS, indent=2),
    "array-called.jsonl": as_array(TEXTS, indent=2),
    "last-comma.json": as_array(TEXTS, indent=2).replace("}\n]", "},\n]"),
    "pasted.json": f"// Our prompts\n```json\n{as_array(TEXTS, indent=2)}\n```\n",
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": f'{{"data": {as_array(TEXTS)}}}',
    "from-jq.json": "\n".join(json.dumps({"prompt": text}, indent=2) for text in TEXTS),
    "p.csv": as_table(TEXTS),
    "p.tsv": as_table(TEXTS, "\t"),
    "excel-unicode.txt": as_table(TEXTS, "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons.csv": as_table(TEXTS, ";", (" ID", "PROMPT ")).encode("utf-8-sig"),
    "sep.csv": "sep=;\n" + as_table(TEXTS, ";", quoting=csv.QUOTE_ALL),
    "title.csv": "Our prompts, 2026,\nExported today\n,\n" + as_table(TEXTS) + ",\n\n",
    "short-title.csv": "Prompt\nExported today\n\n" + as_table(TEXTS),
    "joined.csv": as_table(TEXTS[:2]) + as_table(TEXTS[2:]),
    "p.parquet": PARQUET,
    "p.parquet.gz": gzip.compress(PARQUET),
    "p.jsonl.gz": gzip.compress(JSONL),
    "gzip-called.jsonl": gzip.compress(JSONL),
    "unpacked.jsonl.gz": JSONL,
    "p.csv.bz2": bz2.compress(as_table(TEXTS).encode()),
    "p.json.xz": lzma.compress(as_array(TEXTS).encode("utf-16")),
    "two-frames.jsonl.zst": zstandard.compress(JSONL[:50]) + zstandard.compress(JSONL[50:]),
    "p.zip": zipped(**{"p.csv": as_table(TEXTS), "__MACOSX/._p.csv": "x"}),
}


@pytest.mark.parametrize("name", SAVED)
def test_each_way_of_saving_gives_the_same_prompts(name):
    found = read_bytes(SAVED[name], name)
    assert (found.texts, found.rejects) == (TEXTS, [])


WRITERS = {"p.jsonl": as_jsonl, "p.json": lambda texts: as_array(texts, indent=1), "p.csv": as_table}
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\r\0\ufeff\x1a") | st.sampled_from('",\n\\]}')
# Hypothesis also draws the source's own strings, and a row with a logger's mark is rightly set aside.
TEXT = st.text(CHARACTERS).filter(lambda text: not any(mark in text for mark in _LOGGERS_MARKS))


@given(
    st.lists(TEXT.map(lambda text: f"a{text}"), min_size=1, max_size=5, unique=True),
    st.sampled_from(list(WRITERS)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\n", " \n\n"]),
)
def test_so_does_any_text_in_any_encoding(texts, name, encoding, newline, blank):
    data = (blank + WRITERS[name](texts) + blank).replace("\n", newline).encode(encoding)
    assert read_bytes(data, name).texts == texts


@given(st.lists(TEXT | st.integers() | st.none(), max_size=6), st.integers(1, 40), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_its_chunks_end(values, chunk, indent):
    data = json.dumps(
        [{"prompt": "first"}, *values, {"prompt": "bad"}, *({"prompt": v} for v in values)], indent=indent
    )
    data = data.replace('"bad"', '"a\\"]" oops')
    whole = read_bytes(data, "p.json")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("draftmill.prompts.containers.json_rows._CHUNK", chunk)
        chunked = read_bytes(data, "p.json")
    assert (chunked.kept, [r.place for r in chunked.rejects]) == (whole.kept, [r.place for r in whole.rejects])
    assert whole.tally.rows_read == 2 * len(values) + 2


@given(st.sampled_from(list(SAVED)), st.integers(0, 10_000), st.binary(max_size=3), st.booleans())
def test_a_damaged_file_gives_rows_or_a_clear_error(name, at, patch, cut):
    data = SAVED[name].encode() if isinstance(SAVED[name], str) else SAVED[name]
    at %= len(data)
    try:
        outcome = read_bytes(data[:at] + patch + (b"" if cut else data[at + 1 :]), name).tally.rows_read <= 12
    except DataError as error:
        outcome = name in str(error)
    assert outcome


def test_plain_text_and_one_column_keep_their_commas():
    lines = '"Yes" or no, then?\n\nOne; two\tthree\n'
    expected = ['"Yes" or no, then?', "One; two\tthree"]
    assert read_bytes(lines, "p.txt").texts == read_bytes("Prompt\n" + lines, "p.csv").texts == expected


def test_a_table_can_hold_conversations_and_tools():
    rows = [
        {
            "messages": [{"role": "user", "content": name}],
            "tools": [{"name": name, "parameters": {name: {"type": "x"}}}],
        }
        for name in ("a", "b")
    ]
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *([repr(row["messages"]), json.dumps(row["tools"])] for row in rows)])
    clean = read_bytes(json.dumps(rows), "p.json").prompts
    assert read_bytes(as_parquet(rows), "p.parquet").prompts == read_bytes(text.getvalue(), "p.csv").prompts == clean


def test_a_legacy_encoding_is_named_and_not_guessed():
    data = as_table(["Plain", "Café"]).encode("cp1252")
    assert "set `encoding`" in read_bytes(data, "p.csv").rejects[0].reason
    assert read_bytes(data, "p.csv", encoding="cp1252").texts == ["Plain", "Café"]


LONG = "x" * (MAX_ROW_CHARACTERS + 5)


@pytest.mark.parametrize(
    ("name", "bad", "reason"),
    [
        ("p.jsonl", '{"prompt": "cut', "not JSON"),
        ("p.jsonl", "[" * 100_000, "nested"),
        ("p.jsonl", "[" * 70 + "]" * 70, "nested"),
        ("p.jsonl", LONG * 2, "longer than"),
        ("p.json", '{"prompt": "a" "b", "c": [1, {}]}', "not JSON"),
        ("p.json", '{"prompt": "a "stray quote",\n"c": 1}', "not JSON"),
        ("p.json", "[" * 100_000 + "]" * 100_000, "nested"),
        ("p.json", f'{{"prompt": "{LONG}"}}', "longer than"),
        ("p.json", f'{{"prompt": "{LONG * 3}"}}', "longer than"),
        ("p.csv", '7,"never closed', "quote is not closed"),
        ("p.csv", '7,"A cell\nwith "quotes" and\nlines, like rows\nin it"', "runs to line 6"),
        ("p.csv", '7,"' + "a line, like a row\n" * 500_000 + '"', "longer than"),
        ("p.csv", "7,a comma, not quoted", "3 cells"),
        ("p.csv", f"7,{LONG}", "longer than"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_row_costs_no_other(name, bad, reason):
    layout = {
        "p.jsonl": '"one"\n\n%s\n"two"\n',
        "p.json": '[\n"one",\n%s,\n"two"]',
        "p.csv": "id,prompt\n1,one\n%s\n2,two\n",
    }
    found = read_bytes(layout[name] % bad, name)
    assert (found.texts, [reject.place.line for reject in found.rejects]) == (["one", "two"], [3])
    assert reason in found.rejects[0].reason


def test_a_place_names_the_row_where_lines_do_not_tell():
    assert str(read_bytes('["a", {}]', "p.json").rejects[0].place) == "line 1, row 2"
    (reject,) = read_bytes(as_parquet([{"prompt": "a"}, {"prompt": LONG}], row_group_size=1), "p.parquet").rejects
    assert (str(reject.place), reject.reason[:20]) == ("row 2", "the row is longer th")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("p.json", as_array(TEXTS, indent=1)[:-30], "cut short"),
        ("p.json", as_array(TEXTS, indent=1)[:-2], "cut short"),
        ("p.json", '[{"prompt": "a"}\n{"prompt": "b"}\n,"c"', "expected a comma after the row at line 1"),
        ("p.jsonl.gz", gzip.compress(JSONL)[:-20], "cut short"),
        ("p.jsonl.zst", zstandard.compress(JSONL)[:-9], "cut short"),
        ("p.parquet", PARQUET[:-9], "cut short"),
        ("p.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("p.csv", "Task,Reply\na,b\n", "columns.prompt"),
        ("p.csv", "1,What is it?,math\n2,Write it,text\n3,Say it,net\n", "no header"),
        ("p.xlsx", zipped(**{"[Content_Types].xml": "", "xl/a.xml": ""}), "save it as CSV"),
        ("p.zip", zipped(a="", b=""), "zip of 2 files"),
        ("p.yaml", "a: b\n", "container: text"),
        ("p.txt", b"\x89PNG\r\n\x1a\n\0\0\0", "not text"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(name, data, cause):
    with pytest.raises(DataError, match=cause):
        read_bytes(data, name)


def test_a_named_column_finds_the_header():
    assert read_bytes("Export\nTask;Reply\na, b;c\n", "p.csv", columns={"prompt": "task"}).texts == ["a, b"]


def test_a_bad_first_line_costs_only_itself():
    found = read_bytes(b"[INFO] export started\n" + JSONL)
    assert (found.texts, len(found.rejects)) == (TEXTS, 1)


def test_pandas_times_do_not_hide_what_is_wrong():
    sink = io.BytesIO()
    pq.write_table(pa.table({"q": ["a"], "at": pa.array([1_700_000_000_123_456_789], pa.timestamp("ns"))}), sink)
    assert "no prompt among the keys q, at" in read_bytes(sink.getvalue(), "p.parquet").rejects[0].reason


@pytest.mark.parametrize("word", ["NaN", "NULL", "NA"])
def test_a_word_for_nothing_stays_in_a_question_and_its_options(word):
    (text,) = read_bytes(f"question,A,B,C,D\nWhat is 0/0?,0,{word},Infinity,undefined\n", "quiz.csv").texts
    assert all(option in text.splitlines() for option in ("A. 0", f"B. {word}", "C. Infinity", "D. undefined"))
    assert read_bytes(f"prompt\n{word}\n", "p.csv").texts == [word]


@pytest.mark.parametrize(
    "lines",
    [
        ["Write a haiku.", "Question\tWhy is the sky blue?", "Question\tWhy is grass green?"],
        ['{"a": 1} - pretty-print this JSON', "Write a haiku."],
        ["Question\tWhy is the sky blue?", "Question\tWhy is grass green?"],
        ["prompt", "Write a haiku."],
    ],
)
def test_every_line_of_a_text_file_is_a_prompt(lines):
    assert read_bytes("\n".join(lines), "prompts.txt").texts == lines
