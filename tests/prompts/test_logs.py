"""Logs of real servers and gateways, in their public shapes. The rows are model-written."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftmill.errors import DataError
from tests.prompts.test_answers import ANSWER, ASK, CALL, completion, imported, pairs
from tests.prompts.test_formats import JSON
from tests.support.reading import read, read_bytes, read_rows_of
from tests.support.shapes import assistant, user

SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
TOOL = {"type": "function", "function": {"name": "rain", "description": "Gives the rainfall.", "parameters": SCHEMA}}
REQUEST = {"model": "tuned", "messages": [ASK], "temperature": 0.7, "tools": [TOOL]}
SETTINGS = {"temperature": 0.7, "tools": [TOOL]}
GEMINI = {
    "contents": [{"role": "user", "parts": [{"text": "Is it dry?"}]}],
    "generationConfig": {"temperature": 0.7},
    "tools": [{"functionDeclarations": [TOOL["function"]]}],
}


def candidate(text, **more):
    return {"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}]}


def attributes(question=ASK):
    parts = [[{"role": m["role"], "parts": [{"type": "text", "content": m["content"]}]}] for m in (question, ANSWER)]
    return {
        "gen_ai.input.messages": json.dumps(parts[0]),
        "gen_ai.output.messages": json.dumps([parts[1][0] | {"finish_reason": "stop"}]),
        "gen_ai.request.temperature": 0.7,
        "gen_ai.tool.definitions": json.dumps([TOOL]),
    }


def otlp(*spans):
    listed = [
        {
            "spanId": "ab",
            "attributes": [
                {"key": key, "value": {"stringValue" if isinstance(value, str) else "doubleValue": value}}
                for key, value in span.items()
            ],
        }
        for span in spans
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}


def bedrock(request, response, **more):
    return {
        "schemaType": "ModelInvocationLog",
        "input": {"inputBodyJson": request},
        "output": {"outputBodyJson": response},
        **more,
    }


SAID = completion(ANSWER)
LANGFUSE = {"type": "GENERATION", "level": "DEFAULT", "modelParameters": {"temperature": "0.7"}}
ENVELOPES = {
    "a request under `request`": {"status": 200, "request": REQUEST, "response": SAID},
    "LiteLLM's spend log": {
        "messages": "{}",
        "proxy_server_request": json.dumps(REQUEST),
        "response": json.dumps(SAID),
    },
    "LiteLLM's spend log, with the body apart": {
        "proxy_server_request": {"url": "/", "body": REQUEST},
        "response": SAID,
    },
    "LiteLLM's payload": {"status": "success", "messages": [ASK], "model_parameters": SETTINGS, "response": SAID},
    "Langfuse's observations": LANGFUSE | {"input": [ASK, {"role": "tool", "content": TOOL}], "output": ANSWER},
    "Langfuse's observations, in text": LANGFUSE
    | {"input": json.dumps({"messages": [ASK], "tools": [TOOL]}), "output": "Yes."},
    "OpenTelemetry's spans": {"name": "chat", "attributes": attributes()},
    "OpenTelemetry's spans, from a collector": otlp(attributes()),
    "OpenInference's spans": {
        "attributes": {
            "openinference.span.kind": "LLM",
            "input.value": json.dumps(REQUEST),
            "output.value": json.dumps(SAID),
        }
    },
    "Bedrock's invocation log": bedrock(REQUEST, ANSWER | {"stop_reason": "end_turn"}),
    "Bedrock's invocation log, of Converse": bedrock(
        {"messages": [ASK], "inferenceConfig": {"temperature": 0.7}, "toolConfig": {"tools": [TOOL]}},
        {"output": {"message": assistant([{"text": "Yes."}])}, "stopReason": "end_turn"},
    ),
    "Vertex's request log": {"full_request": json.dumps(GEMINI), "full_response": json.dumps(candidate("Yes."))},
    "Vertex's batch": {"status": "", "request": GEMINI, "response": candidate("Yes.")},
}


@pytest.mark.parametrize("name", ENVELOPES)
def test_each_envelope_gives_the_request_with_its_tools_and_temperature_and_the_answer(name):
    found = imported([ENVELOPES[name]])
    assert found.rejects == []
    (prompt,) = found.prompts
    assert (prompt.messages, prompt.tools, prompt.answer.message) == ([ASK], [TOOL], ANSWER)
    assert (prompt.answer.sampling, prompt.answer.was_cut_off) == ((0.7, 1), False)
    assert found.envelopes == {name.split(",")[0]: 1}
    assert [(each.messages, each.tools) for each in read_rows_of([ENVELOPES[name]]).prompts] == [([ASK], [TOOL])]


@pytest.mark.parametrize("name", [name for name in ENVELOPES if "collector" not in name])
def test_a_log_reads_the_same_from_parquet_with_its_values_as_text(name, tmp_path):
    row = {key: json.dumps(cell) if isinstance(cell, dict | list) else cell for key, cell in ENVELOPES[name].items()}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "log.parquet")
    assert read(tmp_path / "log.parquet", answers="import").prompts == imported([ENVELOPES[name]]).prompts


def logged(response, **more):
    return {"request": {"messages": [ASK]}, "response": response, **more}


def chunks(*deltas, reason="stop"):
    choices = [*({"index": 0, "delta": delta} for delta in deltas), {"index": 0, "delta": {}, "finish_reason": reason}]
    return [{"object": "chat.completion.chunk", "choices": [choice]} for choice in choices]


def events(listed):
    return "".join(f"event: message\r\ndata: {json.dumps(each)}\r\n\r\n" for each in listed) + "data: [DONE]\r\n\r\n"


def anthropic(pieces):
    return [
        {"type": "message_start", "message": {"role": "assistant", "content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": p}} for p in pieces),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
    ]


STREAMS = {
    "openai": lambda pieces: chunks({"role": "assistant"}, *({"content": piece} for piece in pieces)),
    "anthropic": anthropic,
    "gemini": lambda pieces: [*map(candidate, pieces), candidate("", finishReason="STOP")],
    "converse": lambda pieces: [
        {"messageStart": {"role": "assistant"}},
        *({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": piece}}} for piece in pieces),
        {"messageStop": {"stopReason": "end_turn"}},
    ],
    "responses": lambda pieces: [
        *({"type": "response.output_text.delta", "delta": piece} for piece in pieces),
        {"type": "response.completed", "response": {"output": [assistant("".join(pieces))], "status": "completed"}},
    ],
    "ollama": lambda pieces: [
        *({"message": assistant(p), "done": False} for p in pieces),
        {"message": {}, "done": True},
    ],
}
FORMS = {
    "list": list,
    "list as text": json.dumps,
    "events": events,
    "lines": lambda listed: events(listed).splitlines(),
}
PIECES = st.lists(st.sampled_from(["At", " ", "noon", ".", "\n\n", "data: {", "[1]", "é🙂", "0", "null"]), max_size=6)


@given(st.sampled_from(list(STREAMS)), st.sampled_from(list(FORMS)), PIECES, st.integers(1, 9))
def test_a_whole_stream_is_joined_and_any_shorter_one_is_set_aside(api, form, pieces, kept):
    stream = STREAMS[api](["It", *pieces, "!"])
    whole, broken = (imported([logged(FORMS[form](part))]) for part in (stream, stream[: min(kept, len(stream) - 1)]))
    assert pairs(whole) == [("Is it dry?", "".join(["It", *pieces, "!"]))]
    assert [(reject.kind, "stream broke off" in reject.reason) for reject in broken.rejects] == [("filtered", True)]


def test_whole_responses_in_a_list_are_not_joined_into_one():
    (reject,) = imported([logged([SAID, completion(assistant("No."))])]).rejects
    assert "a list of whole responses" in reject.reason
    assert pairs(imported([logged([SAID])])) == [("Is it dry?", "Yes.")]


def test_a_stream_keeps_its_reasoning_its_calls_and_its_ending():
    pieces = [
        {"index": 0, "id": "a", "function": {"name": "rain", "arguments": '{"to'}},
        {"index": 0, "function": {"arguments": 'wn": "Ayr"}'}},
    ]
    second = {"index": 1, "id": "b", "function": {"name": "sun", "arguments": "{}"}}
    openai = chunks(
        {"reasoning_content": "Lo"},
        {"reasoning_content": "ok."},
        *({"tool_calls": [p]} for p in [*pieces, second]),
        reason="length",
    )
    claude = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": "Lo"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "ok."}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "name": "rain", "input": {}}},
        *(
            {"type": "content_block_delta", "index": 1, "delta": {"partial_json": p["function"]["arguments"]}}
            for p in pieces
        ),
        {"type": "content_block_start", "index": 2, "content_block": {"type": "tool_use", "name": "sun", "input": {}}},
        {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}},
    ]
    for stream in (openai, claude):
        answer = imported([logged(events(stream))]).prompts[0].answer
        assert [call["function"] for call in answer.message["tool_calls"]] == [CALL, {"name": "sun", "arguments": {}}]
        assert (answer.message["reasoning_content"], answer.was_cut_off) == ("Look.", True)


PAGE = "<html>\r\n<head><title>502 Bad Gateway</title></head>\r\n<body>nginx</body></html>"
FAILURES = [
    (logged(PAGE, status=502), "status 502"),
    (logged(PAGE), "error page"),
    ({"messages": [ASK], "response": PAGE}, "error page"),
    ({"prompt": "Is it dry?", "response": "upstream request timeout", "status_code": "504"}, "status 504"),
    (logged("upstream request timeout"), "bare text"),
    (logged({"status_code": 200, "body": "upstream request timeout"}), "bare text"),
    (logged({"object": "error", "message": "context too long", "code": 400}), "context too long"),
    (logged({"detail": "Not Found"}), "Not Found"),
    (logged({"message": "Internal server error"}), "Internal server error"),
    ({"messages": [ASK], "response": json.dumps({"error": {"message": "Overloaded"}})}, "Overloaded"),
    (logged(None), "no response"),
    (logged(events([*chunks({"content": "Ye"})[:1], {"error": {"message": "Engine died"}}])), "Engine died"),
    (logged(events(chunks({"content": "Yes."}))[:60]), "stream is broken"),
    ({"conversations": [ASK, assistant("The seed set's answer")], "status": "error"}, "failed"),
    ({"status": "Bad Request: out of range", "request": GEMINI, "response": {}}, "Bad Request"),
    (ENVELOPES["LiteLLM's payload"] | {"status": "failure"}, "failed"),
    (LANGFUSE | {"level": "ERROR", "statusMessage": "Timed out", "input": [ASK], "output": "Timed out"}, "Timed out"),
    (LANGFUSE | {"type": "SPAN", "input": [ASK], "output": "Yes."}, "not a call"),
    ({"attributes": attributes(), "status": {"status_code": "ERROR"}}, "failed"),
    (otlp({"http.method": "GET"}), "no gen_ai.input.messages"),
    (bedrock(REQUEST, None, errorCode="ThrottlingException"), "Throttling"),
    ({"messages": [user("redacted-by-litellm")], "response": SAID}, "redacted"),
    ({"messages": "redacted-by-litellm", "response": SAID}, "redacted"),
    (logged(completion(assistant("It... (litellm_truncated skipped 5120 chars) ...is."))), "cut the text short"),
    ({"prompt_ids": [1, "...", 2], "output_ids": [3]}, "cut the ids short"),
]


@pytest.mark.parametrize(("row", "reason"), FAILURES)
def test_a_call_that_gave_no_whole_answer_is_filtered_with_the_true_reason(row, reason):
    (reject,) = imported([row]).rejects
    assert (reject.kind, reason in reject.reason) == ("filtered", True), reject.reason


def test_an_answer_may_speak_of_errors():
    for text in ("502 Bad Gateway means that a proxy failed.", '{"error": "none"}', "<html><h1>404 things</h1"):
        assert pairs(imported([{"prompt": "Why?", "response": text}])) == [("Why?", text)]


@pytest.mark.parametrize(
    ("row", "was_cut_off", "stop_token"),
    [
        ({"conversations": [ASK, ANSWER], "truncated": True}, True, None),
        ({"conversations": [ASK, ANSWER], "truncated": False}, False, None),
        (logged(ANSWER | {"stop_reason": "model_context_window_exceeded"}), True, None),
        (logged(ANSWER | {"stop_reason": "stop_sequence"}), True, None),
        (logged({"choices": [{"message": ANSWER, "finish_reason": "stop", "stop_reason": "###"}]}), True, None),
        (logged({"choices": [{"message": ANSWER, "finish_reason": "stop", "matched_stop": 7}]}), False, 7),
        (logged({"choices": [{"message": ANSWER, "finish_reason": "stop", "stop_reason": "<|im_end|>"}]}), False, None),
        (logged({"choices": [{"message": ANSWER, "finish_reason": "tool_calls", "stop_reason": "tool"}]}), False, None),
    ],
)
def test_the_way_in_which_an_answer_ended_is_kept(row, was_cut_off, stop_token):
    answer = imported([row]).prompts[0].answer
    assert (answer.was_cut_off, answer.stop_token) == (was_cut_off, stop_token)


def ids_of(found):
    return [(list(prompt.answer.tokens.prompt_ids), list(prompt.answer.tokens.output_ids)) for prompt in found.prompts]


@pytest.mark.parametrize(
    "row",
    [
        logged({"choices": [{"message": ANSWER, "token_ids": [7, 2]}], "prompt_token_ids": [1, 5]}),
        {
            "request": {"prompt": "Hi"},
            "response": {"choices": [{"text": "!", "token_ids": [7, 2], "prompt_token_ids": [1, 5]}]},
        },
        logged(
            [
                {"prompt_token_ids": [1, 5], "choices": [{"delta": {}, "token_ids": [7]}]},
                {"choices": [{"delta": {}, "token_ids": [2], "finish_reason": "stop"}]},
            ]
        ),
        {"request": {"input_ids": [1, 5]}, "response": {"text": "!", "output_ids": [7, 2], "meta_info": {}}},
        {"input_ids": [1, 5, 7, 2], "loss_mask": [0, 0, 1, 1], "text": "Hi!"},
        {"input_ids": [[1, 5, 7, 2]], "loss_mask": [[False, False, True, True]]},
        {
            "input_ids": [0, 1, 5, 7, 2, 0],
            "labels": [-100, -100, -100, 7, 2, -100],
            "attention_mask": [0, 1, 1, 1, 1, 0],
        },
    ],
)
def test_exact_token_ids_win_over_text(row):
    assert ids_of(imported([row])) == [([1, 5], [7, 2])]


def test_a_mask_with_several_answers_is_a_conversation():
    row = {"input_ids": [1, 7, 2, 5, 8, 2], "loss_mask": [0, 1, 1, 0, 1, 1]}
    assert ids_of(imported([row], later_turns=1)) == [([1], [7, 2]), ([1, 7, 2, 5], [8, 2])]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt_ids": [1], "output_ids": [5, True, 2]}, "not a list of token ids"),
        ({"input_ids": [1, 5], "loss_mask": [1]}, "one number for each"),
        ({"input_ids": [1, 5], "labels": [1, 5]}, "marks no answer after a prompt"),
        ({"input_ids": [1, 5, 7], "labels": [-100, 7, 2]}, "labels are neither"),
    ],
)
def test_unsound_token_rows_are_refused(row, reason):
    (reject,) = imported([row]).rejects
    assert (reject.kind, reason in reject.reason) == ("unusable", True)


def sglang_line(event, **more):
    request = {"input_ids": [1, 5], "sampling_params": {"temperature": 0.6}}
    return json.dumps({"timestamp": "2026-03-01T09:00:00", "event": event, "rid": "r0", "obj": request, **more})


SGLANG = [sglang_line("request.received"), sglang_line("request.finished", out={"output_ids": [7, 2], "meta_info": {}})]
AT = "(APIServer pid=7) INFO 03-01 09:00:00 [request_logger.py:60] "
VLLM = [
    AT
    + "Request c-1 details: prompt: 'Say prompt_token_ids: [9]', prompt_token_ids: [1, 5], prompt_embeds shape: None.",
    AT + "Received request c-1: params: SamplingParams(n=1, temperature=0.6, top_p=1.0), lora_request: None.",
    AT + "Received request c-2: params: SamplingParams(n=1, temperature=1.0, top_p=1.0), lora_request: None.",
    AT + "Generated response c-1 details: output_token_ids: [7, 2]",
    AT + "Generated response c-1: output: 'output_token_ids: [9]', finish_reason: stop",
]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (SGLANG, "only notes that a request arrived"),
        (["Loading weights", *(f"[2026-03-01 09:00:00] {line}" for line in SGLANG)], "only notes"),
        (["Starting", *VLLM], "--enable-log-outputs"),
    ],
)
def test_a_servers_own_log_gives_token_rows(lines, reason, tmp_path):
    (tmp_path / "host_0.log.2026-03-01_09.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    found = read(tmp_path, answers="import")
    assert ids_of(found) == [([1, 5], [7, 2])]
    assert found.prompts[0].answer.sampling == (0.6, 1)
    assert [(reject.kind, reason in reject.reason) for reject in found.rejects] == [("filtered", True)]
    assert any("only `answers: import` reads" in reject.reason for reject in read(tmp_path).rejects)


def test_a_servers_log_without_requests_names_the_flags():
    with pytest.raises(DataError, match="--log-requests-format json"):
        read_bytes("[2026-03-01 09:00:00] Finish: obj=GenerateReqInput(rid='a')\n", "server.log")


@pytest.mark.parametrize("where", [{"request.model": "Tuned"}, {"request": {"model": ["tuned", "more"]}}])
@pytest.mark.parametrize("kept_as", [dict, json.dumps])
def test_where_picks_one_models_rows_out_of_a_shared_log(where, kept_as):
    requests = [REQUEST, {"model": "other", "messages": [user("And here?")]}, {"messages": [user("Anyone?")]}]
    found = imported([{"request": kept_as(each), "response": SAID} for each in requests], where=where)
    assert (pairs(found), found.tally.rows_set_aside) == ([("Is it dry?", "Yes.")], {"filtered": 2})


def test_an_unknown_log_is_read_by_the_paths_that_are_suggested_for_it():
    row = {"at": 1, "http": {"sent": json.dumps(REQUEST), "got": {"json": SAID}}}
    (reject,) = imported([row]).rejects
    assert reject.reason.endswith("try columns.messages: http.sent.messages and columns.answer: http.got.json")
    for answer in ("http.got.json", "http.got.json.choices[0].message.content"):
        (prompt,) = imported([row], columns={"messages": "http.sent.messages", "answer": answer}).prompts
        assert (prompt.tools, prompt.answer.message, prompt.answer.sampling) == ([TOOL], ANSWER, (0.7, 1))
    (prompt,) = read_rows_of([row], columns={"prompt": "http.sent.messages[?role=='user'] | [-1].content"}).prompts
    assert prompt.messages == [ASK]


def test_bare_text_is_an_answer_once_its_column_is_named():
    assert pairs(imported([logged("Yes.")], columns={"answer": "response"})) == [("Is it dry?", "Yes.")]


def test_a_column_whose_name_has_a_dot_is_still_a_column():
    found = read_bytes(
        "request.prompt,request.model\nHi,a\nHo,b\n",
        "p.csv",
        columns={"prompt": "request.prompt"},
        where={"request.model": "b"},
    )
    assert found.texts == ["Ho"]


def test_a_requests_switches_for_the_template_make_it_another_prompt():
    off = {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}
    prompts = read_rows_of([{"request": off}, {"request": {"messages": [ASK]}}]).prompts
    assert [each.template_args for each in prompts] == [(("enable_thinking", False), ("reasoning_effort", "low")), ()]
    assert prompts[0].split_key == prompts[1].split_key


def damaged(value, draw):
    """Replaces one value somewhere within a row."""
    if isinstance(value, dict | list) and value and draw(st.integers(0, 5)):
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy = value.copy()
        copy[key] = damaged(value[key], draw)
        return copy
    return draw(JSON)


ROWS = [
    *ENVELOPES.values(),
    *(row for row, _ in FAILURES),
    *(logged(stream(["Yes", "."])) for stream in STREAMS.values()),
    *map(json.loads, SGLANG),
]


@given(st.data(), st.booleans())
def test_any_damaged_envelope_stream_or_failure_is_kept_or_set_aside(data, imports):
    rows = [damaged(row, data.draw) for row in ROWS]
    found = imported(rows) if imports else read_rows_of(rows)
    assert found.tally.rows_read >= len(rows)
    assert all(bool(prompt.answer) == imports for prompt in found.prompts)
