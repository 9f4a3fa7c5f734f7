"""Reading a source with its answers."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prompts.test_formats import JSON
from tests.support.project import write_jsonl
from tests.support.reading import read, read_rows_of
from tests.support.shapes import assistant, user

ASK, ANSWER = user("Is it dry?"), assistant("Yes.")
CALL = {"name": "rain", "arguments": {"town": "Ayr"}}


def imported(rows, **keys):
    return read_rows_of(rows, answers="import", **keys)


def completion(*messages, reason="stop"):
    return {"object": "chat.completion", "choices": [{"finish_reason": reason, "message": each} for each in messages]}


def pairs(found):
    return [(prompt.messages[-1]["content"], prompt.answer.message["content"]) for prompt in found.prompts]


@pytest.mark.parametrize(
    "row",
    [
        {"request": {"messages": [ASK]}, "response": completion(ANSWER)},
        {"request": json.dumps({"messages": [ASK]}), "response": json.dumps(completion(ANSWER))},
        {"messages": [ASK], **completion(ANSWER)},
        {"request": {"input": "Is it dry?"}, "response": {"output": [ANSWER | {"type": "message"}], "error": None}},
        {"input": [ASK], "output": [assistant([{"type": "output_text", "text": "Yes."}])], "status": "completed"},
        {"params": {"messages": [ASK]}, "response": assistant([{"type": "text", "text": "Yes."}])},
        {"contents": [{"parts": ["Is it dry?"]}], "response": {"candidates": [{"content": {"parts": ["Yes."]}}]}},
        {"conversations": [{"from": "human", "value": "Is it dry?"}, {"from": "gpt", "value": "Yes."}], "answer": "1"},
        {"instruction": "Is it dry?", "output": "Yes."},
        {"question": "Is it dry?", "answer": "true", "response": "Yes."},
        {"prompt": [ASK], "completion": [ANSWER]},
        [ASK, ANSWER, user("Unanswered")],
    ],
)
def test_each_shape_gives_its_prompt_and_its_answer(row):
    (prompt,) = imported([row]).prompts
    assert (prompt.messages, prompt.answer.message, prompt.answer.was_cut_off) == ([ASK], ANSWER, False)


def test_a_logs_answer_follows_its_whole_request_with_its_reasoning_calls_and_settings():
    history = [ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "Unknown"}]
    output = [{"type": "reasoning", "summary": [{"text": "Try again."}]}, {"type": "function_call", **CALL}]
    request = {"messages": history, "temperature": 0.6, "top_p": 0.9}
    (prompt,) = imported(
        [{"id": 7, "request": request, "response": {"output": output, "status": "incomplete"}}]
    ).prompts
    answer = prompt.answer
    assert (len(prompt.messages), answer.source_id, answer.sampling, answer.was_cut_off) == (3, "7", (0.6, 0.9), True)
    assert answer.message["reasoning_content"] == "Try again."
    assert answer.message["tool_calls"] == [{"id": "functions.rain:1", "type": "function", "function": CALL}]


def test_the_turn_keys_choose_among_a_conversations_answers():
    row = [ASK, ANSWER, user("Why?"), assistant("Sun."), user("Unanswered")]
    assert pairs(imported([row], turn="last")) == [("Why?", "Sun.")]
    assert pairs(imported([row], later_turns=9)) == [("Is it dry?", "Yes."), ("Why?", "Sun.")]


def test_each_different_answer_to_a_prompt_is_kept():
    rows = [{"messages": [ASK], "response": completion(ANSWER, assistant("No."))}, [ASK, ANSWER]]
    found = imported(rows)
    assert pairs(found) == [("Is it dry?", "Yes."), ("Is it dry?", "No.")]
    assert [reject.reason for reject in found.rejects] == ["the same prompt and answer as line 1"]


def test_the_recipe_can_name_the_answer_and_one_that_is_json_stays_text():
    row = {"prompt": "Is it dry?", "text": '{"dry": true}', "answer": "Yes."}
    assert pairs(imported([row], columns={"answer": "text"})) == [("Is it dry?", '{"dry": true}')]


@pytest.mark.parametrize(
    ("row", "kind", "reason"),
    [
        ({"prompt": "Hi"}, "unusable", "has no answer"),
        ({"messages": [ASK, ANSWER, user("Why?")], "response": None}, "unusable", "has no answer"),
        ({"question": "Which?", "answer": 2}, "unusable", "answer is a label"),
        ({"messages": [ASK], "response": {"error": {"message": "Overloaded"}}}, "filtered", "Overloaded"),
        ({"messages": [ASK], "response": {"choices": [{"delta": ANSWER}]}}, "filtered", "stream broke off"),
        ({"prompt": "Once", "response": {"choices": [{"text": " upon"}]}}, "unusable", "completion of raw text"),
        ({"request": {"messages": [ASK, ANSWER]}, "response": ANSWER}, "unusable", "start of its own answer"),
        ({"input": "Why?", "previous_response_id": "r", "output": "Sun."}, "unusable", "continues a stored response"),
        ([ASK, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}], "unusable", "not JSON"),
        ({"prompt_ids": [1], "output_ids": []}, "unusable", "output_ids is missing or empty"),
        ({"output_ids": [1]}, "unusable", "prompt_ids is missing or empty"),
        ({"prompt_ids": [1, None], "output_ids": [1]}, "unusable", "prompt_ids is not a list of token ids"),
        ({"prompt_ids": [1], "output_ids": [2**40]}, "unusable", "output_ids is not a list of token ids"),
        ({"prompt_ids": [1], "output_ids": [5], "completion_tokens": 90}, "unusable", "completion_tokens is 90"),
    ],
)
def test_a_row_with_no_sound_answer_is_set_aside(row, kind, reason):
    (reject,) = imported([row]).rejects
    assert (reject.kind, reason in reject.reason) == (kind, True), reject.reason


def test_token_rows_read_the_same_from_json_lines_and_parquet(tmp_path):
    rows = [{"trace_id": n, "prompt_token_ids": [1, 5 + n], "output_token_ids": [9] * (n + 1)} for n in range(70)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for found in (imported(rows), read(tmp_path / "rows.parquet", answers="import")):
        answers = [prompt.answer for prompt in found.prompts]
        read_back = [(int(a.source_id), list(a.tokens.prompt_ids), list(a.tokens.output_ids)) for a in answers]
        assert read_back == [tuple(row.values()) for row in rows]
    assert "only `answers: import` reads" in read_rows_of(rows).rejects[0].reason


def request(name, text=None):
    return {"custom_id": name, "url": "/v1/chat/completions", "body": {"messages": [user(text or f"Ask {name}")]}}


def result(name, status=200):
    return {"custom_id": name, "response": {"status_code": status, "body": completion(assistant(f"Say {name}"))}}


def test_a_batch_is_joined_by_custom_id(tmp_path):
    results = [result("b"), result("a", 500), result("a"), result("b", 500), result("c", 429), result("x"), result("e")]
    write_jsonl(tmp_path / "answers.jsonl", results)
    write_jsonl(tmp_path / "requests.jsonl", [*map(request, "abcde"), request("e", "Of another batch")])
    found = read(tmp_path, answers="import")
    assert pairs(found) == [("Ask a", "Say a"), ("Ask b", "Say b")]
    reasons = [
        "no request with the custom_id 'x'",
        "status 429",
        "no result with the custom_id 'd'",
        *["'e'; make"] * 2,
    ]
    assert all(words in reject.reason for words, reject in zip(reasons, found.rejects, strict=True))
    assert pairs(read(tmp_path, answers="import", limit=2)) == [("Ask a", "Say a")]
    assert sorted(pairs(read(tmp_path, answers="import", limit=2, shuffle=True))) == pairs(found)

    only_prompts = read(tmp_path)
    assert (len(only_prompts.prompts), only_prompts.tally.unusable_share) == (6, 0)


KEYS = "response output choices message body status_code error custom_id prompt_ids output_ids temperature id reasoning"
ANSWERS = st.recursive(
    JSON, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3)
)


@given(st.lists(st.dictionaries(st.sampled_from(KEYS.split()), ANSWERS, max_size=3), min_size=1, max_size=3))
def test_every_row_is_kept_with_an_answer_or_set_aside(extras):
    found = imported([{"messages": [ASK]} | extra for extra in extras])
    assert found.tally.rows_read == len(extras)
    assert all(prompt.answer for prompt in found.prompts)
