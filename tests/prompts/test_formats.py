"""Row shapes, and the turns that become prompts."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reading import read, read_bytes, read_rows_of

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief"}
ANSWER = {"role": "assistant", "content": "Hello"}


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM, USER, ANSWER, USER]}, [SYSTEM, USER]),
        ({"messages": [ANSWER, USER, ANSWER]}, [USER]),
        ({"messages": [USER, ANSWER, {"role": "narrator"}], "prompt": "Hi"}, [USER]),
        ({"Messages": [{"Role": "USER", "Content": "Hi", "tool_calls": None, "name": "Ann"}], "tools": None}, [USER]),
        ({"messages": json.dumps([USER]), "System Prompt": "Be brief"}, [SYSTEM, USER]),
        ({"messages": repr([USER])}, [USER]),
        ({"messages": [json.dumps(USER)]}, [USER]),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi", "image_url": None}]}]}, [USER]),
        ({"custom_id": "1", "body": {"messages": [USER]}}, [USER]),
        ({"conversations": [{"from": "Human", "value": "Hi"}, {"from": "bard", "value": "Hello"}]}, [USER]),
        (
            {
                "trajectory": [
                    {"role": "system", "text": None, "system_prompt": "Be brief"},
                    {"role": "user", "text": "Hi"},
                ]
            },
            [SYSTEM, USER],
        ),
        ({"system": "SYSTEM: Be brief\n", "chat": "USER: Hi\n\nASSISTANT: Hello <|endoftext|>"}, [SYSTEM, USER]),
        ({"instruction": "Hi", "input": float("nan"), "output": "Hello"}, [USER]),
        ({"instruction": "Add", "input": "1, 2"}, [user("Add\n\n1, 2")]),
        ({"instruction": "Hi", "history": [["Hi", "Hello"]]}, [USER, ANSWER, USER]),
        ({"id": 1, "input": "Hi", "output": "Hello"}, [USER]),
        ({"prompt": [SYSTEM, USER], "reward": 1}, [SYSTEM, USER]),
        ({"prompt": "[1, 2] is a list"}, [user("[1, 2] is a list")]),
        ({"question_id": 1, "turns": ["Hi", "Again"]}, [USER]),
        ({"messages": None, "question": "Hi"}, [USER]),
        ({"request": json.dumps({"messages": [USER]})}, [USER]),
        ({"instructions": "Be brief", "input": '[{"type": "text", "text": "Hi"}]'}, [SYSTEM, USER]),
        ({"prompt": f"[{SYSTEM!r}\n {user('} {')!r}]"}, [SYSTEM, user("} {")]),
        ({"query": "Hi", "history": [["Hi", "Hello"]], "system": "None"}, [USER, ANSWER, USER]),
        ({"instruction": "Hi", "text": "### Instruction: Hi ### Response: Hello"}, [USER]),
        ({"anything": "Hi"}, [USER]),
        ([USER, ANSWER], [USER]),
        ("Hi", [USER]),
    ],
)
def test_each_shape_gives_the_conversation_up_to_the_first_answer(row, messages):
    assert [prompt.messages for prompt in read_rows_of([row]).prompts] == [messages]


FUNCTION = {"name": "find", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
ARGUMENTS, RESULT = {"city": "L'Aquila"}, '{"found": true}'
CALL = {"name": "find", "arguments": ARGUMENTS}
CALL_AS_TEXT = {"name": "find", "arguments": json.dumps(ARGUMENTS)}
WITH_A_TOOL = {
    "openai": {
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            USER,
            {
                "role": "assistant",
                "content": None,
                "reasoning_content": None,
                "tool_calls": [{"id": "x", "function": CALL_AS_TEXT}],
            },
            {"role": "tool", "name": "find", "tool_call_id": "x", "content": RESULT},
        ],
    },
    "old openai": {
        "functions": json.dumps([FUNCTION]),
        "messages": [
            USER,
            {"role": "assistant", "function_call": CALL},
            {"role": "function", "content": {"found": True}},
        ],
    },
    "typed parts": {
        "tools": [{"name": "find", "input_schema": FUNCTION["parameters"]}],
        "messages": [
            USER,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "x", "name": "find", "input": ARGUMENTS}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "x", "content": RESULT}]},
        ],
    },
    "sharegpt": {
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "Hi"},
            {"from": "function_call", "value": json.dumps(CALL)},
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": "Hello"},
        ],
    },
    "glaive": {
        "system": f"SYSTEM: \n{json.dumps(FUNCTION, indent=4)}\n",
        "chat": f'USER: Hi\n\n\nASSISTANT: <functioncall> {{"name": "find", "arguments": \'{json.dumps(ARGUMENTS)}\'}} '
        f"<|endoftext|>\n\n\nFUNCTION RESPONSE: {RESULT}\n\nASSISTANT: Hello <|endoftext|>\n\n\n",
    },
}


@pytest.mark.parametrize("shape", WITH_A_TOOL)
def test_tool_use_reads_the_same_in_every_shape(shape):
    first, second = read_rows_of([WITH_A_TOOL[shape]], later_turns=5).prompts
    assert first.tools == second.tools == [{"type": "function", "function": FUNCTION}]
    assert first.messages == [USER]
    assert second.messages == [
        USER,
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "functions.find:0", "type": "function", "function": CALL}],
        },
        {"role": "tool", "content": RESULT, "tool_call_id": "functions.find:0"},
    ]
    assert first.split_key == second.split_key


def test_calls_are_numbered_across_the_conversation_and_results_find_theirs():
    def calling(*ids):
        return {"role": "assistant", "tool_calls": [{"id": i, "function": {"name": i, "arguments": ""}} for i in ids]}

    def result(call_id):
        return {"role": "tool", "tool_call_id": call_id, "content": call_id}

    turns = [USER, calling("a"), result("a"), calling("b", "c"), result("c"), result("b")]
    results = [m for m in read_rows_of([turns], later_turns=9).prompts[-1].messages if m["role"] == "tool"]
    assert [m["tool_call_id"] for m in results] == ["functions.a:0", "functions.c:2", "functions.b:1"]


def test_glaive_has_several_tools_in_a_row_or_none():
    two = f"SYSTEM: Use these -\n{json.dumps(FUNCTION, indent=4)}\n\n{json.dumps({'name': 'other'}, indent=4)}\n"
    rows = [{"system": system, "chat": "USER: Hi"} for system in (two, "SYSTEM: No functions.\n\n")]
    with_two, with_none = read_rows_of(rows).prompts
    assert [tool["function"]["name"] for tool in with_two.tools] == ["find", "other"]
    assert (with_two.texts("system"), with_none.texts("system"), with_none.tools) == (
        ["Use these"],
        ["No functions."],
        [],
    )


def test_recorded_reasoning_is_kept_apart_from_the_answer():
    row = [USER, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHello"}, user("More")]
    assert read_rows_of([row], later_turns=1).prompts[1].messages[1] == ANSWER | {"reasoning_content": "Hm."}


def test_later_turns_are_a_seeded_sample_beside_the_first():
    rows = [[turn for n in range(9) for turn in (user(f"{row} {n}"), ANSWER)] for row in range(30)]
    turns = [kept.turn for kept in read_rows_of(rows, later_turns=2).kept]
    assert (len(turns), turns[::3], set(turns)) == (90, [1] * 30, set(range(1, 10)))
    assert turns == [kept.turn for kept in read_rows_of(rows, later_turns=2).kept]
    assert turns != [kept.turn for kept in read_rows_of(rows, later_turns=2, seed=1).kept]


def test_the_last_turn_can_be_the_prompt():
    rows = [[USER, ANSWER, user(question), ANSWER] for question in "abc"]
    assert read_rows_of(rows, turn="last").texts == ["a", "b", "c"]
    assert "see `turn`" in read_rows_of(rows).tally.describe()


def test_a_faulty_later_turn_costs_only_the_turns_from_there_on():
    row = [USER, ANSWER, user("Go"), {"role": "function_call", "content": "{oops"}, {"role": "tool", "content": "1"}]
    found = read_rows_of([row], later_turns=5)
    assert found.texts == ["Hi", "Go"]
    assert [(reject.turn, reject.row_kept, reject.reason[:8]) for reject in found.rejects] == [(3, True, "not JSON")]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ([1, 2], "not a JSON object"),
        ({"prompt": "  "}, "empty"),
        ({"prompt": None, "answer": "42"}, "empty"),
        ({"instruction": "", "text": "a rendered answer"}, "empty"),
        ({"prompt": "a", "question": "b"}, "prompt or question; name it with columns.prompt"),
        ({"question": "a", "context": "b"}, "question or context"),
        ({"instruction": "Solve it", "question": "b"}, "instruction or question"),
        ({"instruction": "Summarise", "text": "An article"}, "instruction or text"),
        ({"prompt": "", "text": "an answer"}, "empty"),
        ({"prompt": ["a", "b"], "answer": ["c", "d"]}, "holds many prompts"),
        ({"instruction": {"0": "a", "1": "b"}}, "holds many prompts"),
        ({"role": "assistant", "text": "an answer"}, "one message"),
        ({"a": "x", "b": "y"}, "no prompt among the keys a, b"),
        ({"prompt": "a", "Prompt": "b"}, "two different values"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "'narrator'"),
        ({"messages": [SYSTEM]}, "no user turn"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "not text"),
        ({"messages": '[{"role": "us'}, "not JSON"),
        ({"messages": "[" * 5000}, "nested"),
        ({"prompt": "a", "tools": [{"description": "x"}]}, "a tool has no name"),
        ({"prompt": "\ud800"}, "not UTF-8"),
    ],
)
def test_a_bad_row_is_set_aside_with_its_line_and_reason(row, reason):
    found = read_bytes(f'"one"\n\n{json.dumps(row)}\n"two"\n')
    assert found.texts == ["one", "two"]
    assert [(reject.place.line, reject.kind) for reject in found.rejects] == [(3, "unusable")]
    assert reason in found.rejects[0].reason


def test_the_recipe_settles_what_is_ambiguous():
    row = {"Passage": "P", "question": "Q", "prompt": "other", "instruction": "I", "Rules": "Be brief", "log": [USER]}

    def messages(**keys):
        return read_rows_of([row], **keys).prompts[0].messages

    assert messages(columns={"prompt": ["passage", "question"], "system": "rules"}) == [SYSTEM, user("P\n\nQ")]
    assert messages(columns={"messages": "log"}) == [USER]
    assert messages(format="alpaca") == [user("I")]
    assert "no column task among" in read_rows_of([row], columns={"prompt": "task"}).rejects[0].reason
    assert "no column messages among" in read_rows_of([row], format="openai").rejects[0].reason


def test_where_filters_without_counting_as_a_fault():
    found = read_rows_of(
        [{"problem": "a", "Domain": "Math"}, {"problem": "b", "domain": "code"}], where={"domain": "math"}
    )
    assert (found.texts, found.rejects[0].kind, found.tally.unusable_share) == (["a"], "filtered", 0)


def test_one_problem_has_one_side_however_it_is_asked():
    plain, dressed = read_rows_of(["Add 1 and 2", {"system": "Be brief", "prompt": " add 1  and 2\n"}]).prompts
    assert plain.id != dressed.id
    assert plain.split_key == dressed.split_key
    many = read_rows_of([f"prompt {n}" for n in range(5000)]).prompts
    assert sum(prompt.split_key < 0.08 for prompt in many) == pytest.approx(400, abs=60)


def test_pieces_of_one_conversation_have_one_side():
    rows = [{"id": piece, "prompt": piece} for piece in ("aB_0", "aB_12", "cD_0")]
    first, second, other = (p.split_key for p in read_rows_of(rows, group_by="id", numbered_pieces=True).prompts)
    assert first == second != other


KEYS = "messages role from content value instruction input history tools function name type chat system tool_calls"
WORDS = ["user", "gpt", "tool", "function_call", "text", "tool_use", "", "[", "[]", "{}", "{1}", "USER: a", '\n{"a']
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
)
TURN = st.fixed_dictionaries({"role": st.sampled_from(WORDS[:4]), "content": JSON}, optional={"tool_calls": JSON})


@given(st.lists(JSON | st.lists(TURN, max_size=4), min_size=1, max_size=5))
def test_every_row_is_kept_or_set_aside(rows):
    assert read_rows_of(rows, later_turns=2).tally.rows_read == len(rows)


PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "formats"


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public samples are not part of the repository")
@pytest.mark.parametrize(
    ("name", "rows", "has_tools", "has_system"),
    [
        ("alpaca_llamafactory.json", 40, False, False),
        ("glaive_llamafactory_sharegpt.json", 50, True, False),
        ("glaive_v2_raw.jsonl", 5, True, True),
        ("nebius_swe_agent.jsonl", 5, False, True),
        ("sharegpt_fastchat_dummy.json", 40, False, False),
    ],
)
@pytest.mark.parametrize("later_turns", [0, 99])
def test_public_files_read_with_no_options(name, rows, has_tools, has_system, later_turns):
    found = read(PUBLIC / name, later_turns=later_turns)
    assert (found.tally.rows_read, {reject.kind for reject in found.rejects} - {"duplicate"}) == (rows, set())
    assert any(prompt.tools for prompt in found.prompts) == has_tools
    assert any(prompt.texts("tool") for prompt in found.prompts) == (has_tools and later_turns > 0)
    assert {bool(prompt.texts("system")) for prompt in found.prompts} == {has_system}
    assert not any("<|endoftext|>" in json.dumps(prompt.messages) for prompt in found.prompts)
