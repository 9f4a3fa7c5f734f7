"""Whatever a row says reaches the prompt once, or the row is set aside with its true reason."""

import json
import re
from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.reading import read_bytes, read_rows_of
from tests.support.shapes import SHAPES, Exchange, Said, assistant, system, user

ASK, ANSWER, AGAIN, BRIEF = user("Is it dry?"), assistant("Yes."), user("And later?"), system("Be brief.")
SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
RAIN = {"type": "function", "function": {"name": "rain", "parameters": SCHEMA}}
CALL = {"name": "rain", "arguments": {"town": "Ayr"}}


def only_prompt(row, **keys):
    found = read_rows_of([row], **keys)
    assert len(found.prompts) == 1, found.rejects
    return found.prompts[0]


@st.composite
def conversations(draw):
    """Each text is a word of its own, so that it can be counted."""
    numbers = count()

    def words(least, most):
        return [f"w{next(numbers)}x" for _ in range(draw(st.integers(least, most)))]

    tools = {name: words(0, 2) for name in words(0, 2)}
    exchanges = []
    for _ in range(draw(st.integers(0, 2))):
        called = draw(st.lists(st.sampled_from(list(tools)), max_size=2)) if tools else []
        calls = [(name, *words(2, 2)) for name in called]
        exchanges.append(Exchange(words(1, 2), words(0, 2), calls, *words(1, 1)))
    return Said(words(0, 2), tools, exchanges, words(1, 2))


def counted(prompt):
    """A call names its tool again, so those names are left out."""
    said = [[m["content"], m.get("reasoning_content")] for m in prompt.messages]
    said += [call["function"]["arguments"] for m in prompt.messages for call in m.get("tool_calls", ())]
    said += [[t["function"]["name"], t["function"]["parameters"].get("properties")] for t in prompt.tools]
    return Counter(re.findall(r"\bw\d+x\b", json.dumps(said).replace("\\n", " ")))


SIDE_COLUMNS = {
    "images": ["s0x.png"],
    "passage": "s0x y",
    "choices": ["s0x", "y"],
    "problem": "s0x y?",
    "system": "s0x",
}


@pytest.mark.parametrize("shape", SHAPES)
@given(said=conversations(), side=st.none() | st.sampled_from(list(SIDE_COLUMNS)))
def test_each_word_of_a_row_reaches_the_prompt_once_or_the_row_is_set_aside(shape, said, side):
    row = SHAPES[shape](said)
    words = set(re.findall(r"w\d+x", json.dumps(row)))
    has_side = side and side not in row
    found = read_rows_of([row | {side: SIDE_COLUMNS[side]} if has_side else row], turn="last")
    if not found.prompts:
        assert has_side
        assert side.replace("choices", "options") in found.rejects[0].reason
        return
    (prompt,) = found.prompts
    assert counted(prompt) == Counter(words)
    assert json.dumps(prompt.messages).count("s0x") == bool(has_side)
    assert not re.search("</?tool", json.dumps(prompt.messages))
    results = {m["tool_call_id"]: m["content"] for m in prompt.messages if m["role"] == "tool"}
    given_results = {argument: result for each in said.exchanges for _, argument, result in each.calls}
    for call in (call for message in prompt.messages for call in message.get("tool_calls", ())):
        assert given_results[call["function"]["arguments"]["a"]] in results[call["id"]]


STEPS = [{"action": "ls", "observation": "a.py", "thought": "Look around."}]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"history": [BRIEF, ASK, ANSWER, AGAIN]}, [BRIEF, ASK, ANSWER, AGAIN]),
        ({"id": "a-1", "history": [["Is it dry?", "Yes."], ["And later?", None]]}, [ASK, ANSWER, AGAIN]),
        ({"history": [BRIEF, ASK, ANSWER, AGAIN, ANSWER]}, [BRIEF, ASK]),
        ({"history": [ASK, ANSWER, AGAIN], "prompt": "And later?"}, [ASK, ANSWER, AGAIN]),
        ({"history": [ASK, ANSWER], "prompt": [ASK, ANSWER, AGAIN]}, [ASK, ANSWER, AGAIN]),
        ({"history": [ASK, ANSWER], "messages": [AGAIN]}, [ASK, ANSWER, AGAIN]),
        ({"history": [ASK], "messages": [ASK, ANSWER]}, [ASK]),
        ({"trajectory": STEPS, "history": [ASK, ANSWER, AGAIN], "info": {}}, [ASK, ANSWER, AGAIN]),
        ({"prompt": [ASK, ANSWER, AGAIN], "completion": [ANSWER]}, [ASK, ANSWER, AGAIN]),
        ({"messages": {"role": ["user", "assistant"], "content": ["Is it dry?", "Yes."]}}, [ASK]),
        ({"system": "Use inches.", "messages": [BRIEF, ASK]}, [system("Use inches.\n\nBe brief."), ASK]),
        ({"system": "be  brief.", "messages": [BRIEF, ASK]}, [BRIEF, ASK]),
        ({"system": "A", "instructions": "Be brief.", "input": "Is it dry?"}, [system("A\n\nBe brief."), ASK]),
        ({"messages": [BRIEF], "question": "Is it dry?"}, [BRIEF, ASK]),
        ({"messages": [ASK, ANSWER], "prompt": "And later?"}, [ASK, ANSWER, AGAIN]),
        ({"messages": [ASK, ANSWER], "prompt": "is it dry? ", "text": "<s>Is it dry? Yes.", "problem": 7}, [ASK]),
        ({"messages": [ASK], "conversations": [{"from": "human", "value": "Is it dry?"}]}, [ASK]),
        ({"messages": [ASK], "images": [], "audio": {"bytes": None}, "options": {"temperature": 1}}, [ASK]),
        ({"prompt": "Is it dry?", "choices": [{"text": "Yes.", "finish_reason": "stop"}]}, [ASK]),
        ({"prompt": "Is it dry?", "function": "def dry(): ..."}, [ASK]),
        ({"question": "Read: it poured. Dry?", "passage": "It poured."}, [user("Read: it poured. Dry?")]),
        ({"messages": [user([{"type": "text", "value": "Is it dry?"}])]}, [ASK]),
        ({"messages": [user([{"type": "text", "text": {"value": "Is it dry?", "annotations": []}}])]}, [ASK]),
        ({"messages": [user(["Is it ", {"text": "dry?"}])]}, [ASK]),
        ({"messages": [user([{"text": "One."}, {"text": "Two."}])]}, [user("One.\n\nTwo.")]),
        ({"messages": [{"type": "human", "content": "Is it dry?"}]}, [ASK]),
        ({"request": {"contents": [{"parts": [{"text": "Is it dry?"}]}]}}, [ASK]),
        ({"input": "Is it dry?", "text": {"format": {"type": "text"}}}, [ASK]),
        ({"turns": [{"content": "Is it dry?"}]}, [ASK]),
    ],
)
def test_with_no_options_a_row_gives_each_message_once(row, messages):
    assert only_prompt(row).messages == messages


def test_the_turn_keys_choose_within_a_history():
    found = read_rows_of([{"history": [ASK, ANSWER, AGAIN]}], later_turns=1)
    assert [prompt.messages for prompt in found.prompts] == [[ASK], [ASK, ANSWER, AGAIN]]


def test_a_trajectory_file_is_one_row():
    text = json.dumps({"environment": "main", "trajectory": STEPS, "history": [BRIEF, ASK, ANSWER]}, indent=2)
    assert [prompt.messages for prompt in read_bytes(text, "fix-1.traj").prompts] == [[BRIEF, ASK]]


def test_a_responses_request_keeps_its_call_and_result():
    items = [
        ASK,
        {"type": "function_call", "id": "fc", "call_id": "c", "name": "rain", "arguments": '{"town": "Ayr"}'},
        {"type": "function_call_output", "call_id": "c", "output": "Dry"},
    ]
    prompt = only_prompt({"input": items, "tools": [{"type": "function", **RAIN["function"]}]})
    assert (prompt.tools, prompt.messages[1]["tool_calls"][0]["function"], prompt.texts("tool")) == (
        [RAIN],
        CALL,
        ["Dry"],
    )


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["2", "3"]},
        {"options": "['2', '3']"},
        {"options": {"A": 2, "B": 3, "C": None}},
        {"choices": {"text": ["2", "3"], "label": ["A", "B"]}},
        {"choices": [{"label": "A", "text": "2"}, {"label": "B", "text": "3"}]},
        {"options": ["A. 2", "B. 3"]},
        {"option_a": 2, "option_b": 3},
        {"A": 2, "B": 3, "C": ""},
        {"choice1": 2, "choice2": 3},
        {"question": "Is 2 or 3 even?\n\nA. 2\nB. 3", "choices": ["2", "3"]},
    ],
)
def test_a_question_gets_its_options_once(options):
    row = {"question": "Is 2 or 3 even?", "answer": 0} | options
    assert only_prompt(row).texts("user") == ["Is 2 or 3 even?\n\nA. 2\nB. 3"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [user("<image>Where?")], "images": ["a.jpg"]}, "the row has images"),
        ({"question": "Who speaks?", "Audio Path": "a.wav"}, "the row has audio_path"),
        ({"messages": [ASK | {"images": ["aGk="]}]}, "a message has images"),
        ({"contents": [{"parts": [{"text": "Where?"}, {"inlineData": {"data": "aGk="}}]}]}, "not text: inlinedata"),
        ({"messages": [user([{"type": "text", "body": "Hi"}])]}, "not text: body"),
        ({"question": "Who won?", "article": "Ayr won."}, "question or article"),
        ({"instruction": "Sum up", "document": "Ayr won."}, "instruction or document"),
        ({"messages": [ASK], "documents": [{"title": "Ayr", "text": "It is wet."}]}, "lacks what documents says"),
        ({"messages": [ASK], "prompt": "Something else?"}, "messages lacks what prompt says"),
        ({"messages": [ASK, ANSWER], "problem": "set-12"}, "messages lacks what problem says"),
        ({"messages": [ASK], "conversations": [AGAIN]}, "lacks what conversations says"),
        ({"history": [ASK, ANSWER], "utterance": "And later?"}, "no prompt among the keys history, utterance"),
        ({"trajectory": STEPS}, "steps and not messages"),
        ({"input": [ASK, {"type": "item_reference", "id": "a"}]}, "it is a item_reference"),
        ({"input": "Hi", "tools": [{"type": "web_search"}]}, "it is a web_search"),
        ({"query": "Hi", "tools": [{"name": "f", "parameters": "a town"}]}, "neither a JSON schema nor a list"),
    ],
)
def test_a_row_that_would_be_kept_in_part_is_set_aside(row, reason):
    (reject,) = read_rows_of([row]).rejects
    assert (reject.kind, reject.row_kept) == ("unusable", False)
    assert reason in reject.reason


def test_the_recipe_can_ignore_a_column_or_place_it():
    row = {"question": "Who?", "passages": ["One.", "Two."], "choices": ["Ann", "Bo"], "image": "python:3"}
    placed = only_prompt(row, columns={"prompt": ["passages", "question", "choices"], "ignore": "image"})
    assert placed.texts("user") == ["One.\n\nTwo.\n\nWho?\n\nA. Ann\nB. Bo"]
    assert only_prompt(row, columns={"ignore": ["Image", "passages", "choices"]}).texts("user") == ["Who?"]


@pytest.mark.parametrize(
    ("row", "turns", "reason"),
    [
        ({"messages": [ANSWER, ASK]}, [0], "before the first user turn"),
        ({"turns": ["Is it dry?", "And later?", "Why?"]}, [2, 3], "no answer to the question before"),
        ({"question": [[ASK], [AGAIN]], "function": []}, [2], "no answer to the question before"),
    ],
)
def test_turns_that_no_prompt_can_hold_are_reported(row, turns, reason):
    found = read_rows_of([row])
    assert (found.texts, found.tally.unusable_share) == (["Is it dry?"], 0)
    assert [(r.turn, r.kind, r.row_kept) for r in found.rejects] == [(turn, "filtered", True) for turn in turns]
    assert reason in found.rejects[0].reason


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "rain", "parameters": {"town": {"type": "str"}}},
        {"name": "rain", "parameters": {"town": "str"}},
        {"name": "rain", "parameters": [{"name": "town", "type": "STRING", "required": True}]},
        {"name": "rain", "parameters": {"town": {"type": "str"}}, "required": ["town"]},
        {"name": "rain", "required_parameters": [{"name": "town", "type": "String"}], "optional_parameters": []},
        {"name": "rain", "parameters": SCHEMA | {"type": "dict"}},
        {"name": "rain", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
        {"name": "rain", "inputSchema": json.dumps(SCHEMA)},
        {"toolSpec": {"name": "rain", "inputSchema": {"json": SCHEMA}}},
        {"type": "function", "function": {"name": "rain"}, "parameters": SCHEMA},
    ],
)
def test_parameters_become_a_json_schema_and_a_tool_is_declared_once(tool):
    assert only_prompt({"query": "Hi", "tools": [tool, tool], "functions": [tool]}).tools == [RAIN]


def test_python_types_become_jsons_and_keep_what_those_cannot_say():
    flat = {"type": "List[int]", "days": "float, optional", "by": "Dict[str, int]", "unit": "Inches or not"}
    assert only_prompt({"query": "Hi", "tools": [{"name": "f", "parameters": flat}]}).tools[0]["function"][
        "parameters"
    ] == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": {"type": "integer"}},
            "days": {"type": "number"},
            "by": {"type": "object", "description": "(type: Dict[str, int])"},
            "unit": {"type": "string", "description": "Inches or not"},
        },
        "required": ["type", "by", "unit"],
    }


@pytest.mark.parametrize(
    ("text", "tools", "notes"),
    [
        (f"Be brief. Tools: <tools>{json.dumps([RAIN])}</tools> Put a call in <tool_call></tool_call>.", [RAIN], 1),
        (f"Be brief. See <tools> </tools>:\n<tools>\n{RAIN!r}\n</tools>\n<tool_call>\n{{<name>}}\n</tool_call>", [], 1),
        (f"Be brief.Here are the available tools:<tools> {[RAIN]!r} </tools>Use <tool_call> tags.", [], 1),
        (f"Be brief.\n{json.dumps(RAIN['function'], indent=2)}", [RAIN], 0),
    ],
)
def test_tools_in_the_system_text_are_declared_once_the_models_way(text, tools, notes):
    found = read_rows_of([{"messages": [system(text), ASK], "tools": tools}])
    assert (found.prompts[0].messages, found.prompts[0].tools) == ([BRIEF, ASK], [RAIN])
    assert [reject.row_kept for reject in found.rejects] == [True] * notes


def test_tools_that_the_system_text_spells_out_are_not_declared_again():
    tool = RAIN["function"] | {"description": "Today's rainfall"}
    found = read_rows_of([{"messages": [system("rain(town): Today's rainfall"), ASK], "tools": [tool]}])
    assert (found.prompts[0].tools, found.rejects[0].reason[:17]) == ([], "the list of tools")
    for mention in ("Use rain for any town.", "Tell today's rainfall for any town."):
        assert len(only_prompt({"messages": [system(mention), ASK], "tools": [tool]}).tools) == 1


def test_a_system_text_of_brackets_that_never_close_stays_as_it_is():
    text = "rain " + '[{"' * 50_000
    assert only_prompt({"system": text, "prompt": "Hi", "tools": [RAIN]}).texts("system") == [text]


def test_a_tag_around_something_else_stays_text():
    explaining = assistant("Write <tool_call>the name</tool_call>.")
    assert only_prompt([ASK, explaining, AGAIN], turn="last").messages[1] == explaining


@pytest.mark.parametrize("data", [{"text": "Dry", "mm": 0}, ["Ayr", "Troon"], [], [{"type": "text", "mm": 0}], False])
def test_a_result_that_is_data_is_kept_whole(data):
    row = [ASK, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": data}]
    assert only_prompt(row, turn="last").texts("tool") == [json.dumps(data)]


def test_a_call_that_is_logged_in_two_forms_is_one_call():
    answer = assistant(f"<tool_call>{json.dumps(CALL)}</tool_call>") | {"tool_calls": [CALL]}
    message = only_prompt([ASK, answer, {"role": "tool", "content": "Dry"}], turn="last").messages[1]
    assert (message["content"], len(message["tool_calls"])) == ("", 1)
