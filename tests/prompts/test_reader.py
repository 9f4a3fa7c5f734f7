import gzip
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftmill.errors import DataError
from draftmill.prompts.formats import to_prompt
from draftmill.prompts.jsonl import MAX_ROW_CHARACTERS
from draftmill.prompts.prompt import Reject
from draftmill.prompts.reader import read_prompts

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief"}
ANSWER = {"role": "assistant", "content": "Hello"}


def read(data, limit=None):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prompts.jsonl").write_bytes(data)
        return list(read_prompts(Path(folder, "prompts.jsonl"), limit))


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM, USER, ANSWER, USER]}, [SYSTEM, USER]),
        ({"messages": [ANSWER, USER, ANSWER]}, [ANSWER, USER]),
        ({"Messages": [{"Role": "USER", "Content": "Hi", "tool_calls": None}], "tools": None}, [USER]),
        ({"messages": json.dumps([USER]), "system": "Be brief"}, [SYSTEM, USER]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, [USER]),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, [USER]),
        ({"instruction": "Add", "input": "1, 2"}, [{"role": "user", "content": "Add\n\n1, 2"}]),
        ({"instruction": "Hi", "history": [["Hi", "Hello"]]}, [USER, ANSWER, USER]),
        ({"question": "Hi", "answer": "Hello", "id": 3}, [USER]),
        ({"anything": "Hi"}, [USER]),
        ("Hi", [USER]),
    ],
)
def test_each_shape_gives_the_conversation_up_to_the_first_answer(row, messages):
    assert to_prompt(row).messages == messages


def test_tools_are_kept_in_openais_wrapper():
    function = {"name": "now", "parameters": {"type": "object"}}
    wrapped = [{"type": "function", "function": function}]
    assert to_prompt({"messages": [USER], "tools": [function]}).tools == wrapped
    assert to_prompt({"messages": [USER], "tools": json.dumps(wrapped)}).tools == wrapped


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"prompt": "cut', "not JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"prompt": "  "}', "empty"),
        (b'{"prompt": null, "answer": "42"}', "empty"),
        (b'{"instruction": "", "text": "a rendered answer"}', "empty"),
        (b'{"prompt": "a", "question": "b"}', "prompt or question"),
        (b'{"question": "a", "context": "b"}', "question or context"),
        (b'{"a": "x", "b": "y"}', "no prompt among the keys a, b"),
        (b'{"conversations": [{"from": "human", "value": "Hi"}]}', "holds a conversation"),
        (b'{"messages": [{"role": "narrator", "content": "x"}]}', "'narrator'"),
        (b'{"messages": [{"role": "system", "content": "x"}]}', "no user turn"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', "not text"),
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "UTF-8"),
        pytest.param(b"[" * 100_000, "nested", id="very deep"),
        pytest.param(b"[" * 70 + b"]" * 70, "nested", id="deep"),
        pytest.param(b"x" * (2 * MAX_ROW_CHARACTERS + 5), "longer than", id="long"),
    ],
)
def test_a_bad_row_is_set_aside_with_its_line_and_reason(line, reason):
    before, bad, after = read(b'"one"\n\n' + line + b'\n"two"\n')
    assert (before[0], bad.line, after[0]) == (1, 3, 4)
    assert reason in bad.reason


def test_a_compressed_file_is_named_as_such():
    with pytest.raises(DataError, match="gzip"):
        read(gzip.compress(b'"Hi"'))


def test_a_limit_counts_rows_from_the_top():
    assert [prompt.messages[0]["content"] for _, prompt in read(b'"a"\n\n"b"\n"c"\n', limit=2)] == ["a", "b"]


def test_one_problem_has_one_side_however_it_is_asked():
    plain, dressed = to_prompt("Add 1 and 2"), to_prompt({"system": "Be brief", "prompt": " add 1  and 2\n"})
    assert plain.id != dressed.id
    assert plain.split_key == dressed.split_key
    assert sum(to_prompt(f"prompt {n}").split_key < 0.08 for n in range(5000)) == pytest.approx(400, abs=60)


@given(
    st.lists(st.text(st.characters(codec="utf-8")).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n \n"]),
    st.sampled_from(["prompt", "Prompt", " PROMPT "]),
    st.booleans(),
)
def test_however_a_file_is_saved_the_prompts_are_the_same(texts, encoding, newline, key, escaped):
    data = newline.join(json.dumps({key: text}, ensure_ascii=escaped) for text in texts).encode(encoding)
    assert [prompt.messages for _, prompt in read(data)] == [[{"role": "user", "content": text}] for text in texts]


KEYS = st.sampled_from(["messages", "role", "content", "instruction", "input", "history", "tools", "function", "type"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["user", "text", "", "[", "[]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.lists(JSON, min_size=1, max_size=5))
def test_every_row_is_kept_or_set_aside(rows):
    items = read("\n".join(map(json.dumps, rows)).encode())
    assert [item.line if isinstance(item, Reject) else item[0] for item in items] == list(range(1, len(rows) + 1))
