"""What reaches the model: profiles, and templates that lose things without a word."""

import json
import shutil

import pytest
from transformers import Qwen3Config

from draftmill.errors import RecipeError
from draftmill.prompts.prompt import Prompt
from draftmill.prompts.rows import UnusableRowError
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import TargetSettings
from draftmill.target.resolve import resolve_target
from tests.support.kimi import IDS, WEATHER
from tests.support.models import SMOLLM, TEMPLATE, TINY, save_tiny_model, tiny_tokenizer
from tests.support.reading import read_rows_of
from tests.support.shapes import Exchange, Said, hermes

LOG = {
    "tools": [WEATHER],
    "conversations": [
        {"from": "system", "value": "Be brief"},
        {"from": "human", "value": "Rain?"},
        {
            "from": "ai",
            "reasoning_content": None,
            "tool_calls": [{"id": None, "name": "weather", "arguments": '{"city": "Å"}'}],
        },
        {"from": "tool", "name": "weather", "tool_call_id": None, "value": "Dry"},
    ],
}
ASKED, AFTER_A_CALL = read_rows_of([LOG], later_turns=1).prompts
HI = Prompt([{"role": "user", "content": "Hi"}])


def load(model, **keys):
    target, tokenizer = resolve_target(TargetSettings(model=str(model), **keys))
    return target, ChatTemplate(tokenizer, target.profile)


def test_kimi_gets_exactly_the_prompt_that_it_expects(tiny_kimi):
    target, template = load(tiny_kimi, trust_remote_code=True)
    rendering = template.render(AFTER_A_CALL)
    assert rendering.adaptations == []
    assert rendering.text == (
        "<|im_system|>tool_declare<|im_middle|>namespace functions {\n// \n"
        "type weather = (_: {city: string}) => any;\n}"
        "<|im_end|><|im_system|>system<|im_middle|>Be brief<|im_end|><|im_user|>user<|im_middle|>Rain?<|im_end|>"
        "<|im_assistant|>assistant<|im_middle|><think></think><|tool_calls_section_begin|><|tool_call_begin|>"
        'functions.weather:0<|tool_call_argument_begin|>{"city": "Å"}<|tool_call_end|><|tool_calls_section_end|>'
        "<|im_end|><|im_system|>tool<|im_middle|>## Return of functions.weather:0\nDry<|im_end|>"
        "<|im_assistant|>assistant<|im_middle|><think>"
    )
    ids = template.encode(rendering.text)
    assert (ids[0], ids[-1], template.decode(ids)) == (IDS["<|im_system|>"], IDS["<think>"], rendering.text)
    assert target.stop_token_ids == (IDS["[EOS]"], IDS["<|im_end|>"])
    assert (target.profile.name, target.shape.rope["rope_type"], target.tied_head) == ("kimi-k2.5", "yarn", False)


def test_kimis_traps_are_errors(tiny_kimi):
    _, template = load(tiny_kimi, trust_remote_code=True)
    with pytest.raises(UnusableRowError, match="holds </think>"):
        template.render(Prompt([{"role": "user", "content": "What does </think> do?"}]))
    untyped = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}
    with pytest.raises(UnusableRowError, match="fell back on JSON"):
        template.render(Prompt(HI.messages, [untyped]))
    with pytest.raises(RecipeError, match=r"enable_thinking: .* never reads this; use target\.thinking"):
        load(tiny_kimi, trust_remote_code=True, template_args={"enable_thinking": False})

    _, instant = load(tiny_kimi, trust_remote_code=True, thinking=False)
    assert instant.render(HI).text.endswith("<think></think>")
    assert instant.fingerprint != template.fingerprint


def test_a_tokenizers_code_runs_only_if_allowed_and_must_keep_the_ids(tiny_kimi, tmp_path):
    folder = shutil.copytree(tiny_kimi, tmp_path / "kimi")
    code = folder / "tokenization_tiny.py"
    closed_gaps = code.read_text().replace("token.content: number", "token.content: number - (number > 340)")
    code.write_text(f"{closed_gaps}\nopen({str(folder / 'ran')!r}, 'w').close()\n")
    with pytest.raises(RecipeError, match=r"^target\.trust_remote_code: "):
        load(folder)
    assert not (folder / "ran").exists()
    with pytest.raises(RecipeError, match=r"<think> should be token 342, and TinyTikTokenizer makes it \[341\]"):
        load(folder, trust_remote_code=True)


def test_a_template_with_no_place_for_tools_gets_them_as_text():
    target, template = load(SMOLLM)
    rendering = template.render(AFTER_A_CALL)
    assert (target.profile.name, target.profile.end_of_turn, target.profile.think) == ("generic", ("<|im_end|>",), None)
    assert rendering.adaptations == ["calls_as_text", "tools_in_system"]
    assert rendering.text.endswith(
        f"{json.dumps(WEATHER)}<|im_end|>\n<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\n"
        '{"name": "weather", "arguments": {"city": "Å"}}<|im_end|>\n<|im_start|>user\nFunction result: Dry<|im_end|>\n'
        "<|im_start|>assistant\n"
    )
    assert template.render(HI).adaptations == []


def turns(body, before=""):
    return (
        "{{ tools | tojson if tools else '' }}" + before + "{% for m in messages %}" + body + "{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>{% endif %}"
    )


CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|end|>"


@pytest.mark.parametrize(
    ("source", "adaptations"),
    [
        (turns("{{ m.content }}" + CALLS), []),
        (turns("{{ m.content if m.role != 'system' }}" + CALLS), ["system_in_user"]),
        (turns("{{ raise_exception('no') if m.role == 'system' else m.content }}" + CALLS), ["system_in_user"]),
        (turns("{{ m.content if m.role != 'system' or messages[-1].role == 'user' }}" + CALLS), ["system_in_user"]),
        (turns("{{ m.content if m.role != 'tool' }}" + CALLS), ["calls_as_text"]),
        (turns("{{ m.content }}{{ 'a' + m.tool_calls[0].function.arguments if m.tool_calls }}"), ["arguments_as_text"]),
        (
            turns("{{ raise_exception('id') if m.tool_call_id | length > 9 else m.content }}" + CALLS),
            ["short_call_ids"],
        ),
    ],
)
def test_whatever_a_template_lacks_nothing_is_lost(tiny_model, source, adaptations):
    rendering = ChatTemplate(tiny_tokenizer(source), load(tiny_model)[0].profile).render(AFTER_A_CALL)
    assert rendering.adaptations == adaptations
    assert all(text in rendering.text for text in ("Be brief", "Rain?", "properties", "Å", "Dry"))


def test_a_turn_that_a_template_drops_sets_the_row_aside(tiny_model):
    template = ChatTemplate(tiny_tokenizer("{{ messages[-1].content }}"), load(tiny_model)[0].profile)
    with pytest.raises(UnusableRowError, match="dropped a user turn"):
        template.render(Prompt([{"role": "user", "content": "First"}, *HI.messages]))


def model_with(folder, tokens, template, config=None):
    save_tiny_model(folder, config)
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def test_qwen3_is_recognised_and_its_switch_works(tmp_path):
    source = turns("{{ m.content }}{{ '<tool_call>\\n{}</tool_call>' if m.tool_calls }}<|im_end|>")
    source += "{{ '<think></think>' if enable_thinking is false }}"
    tokens = ["<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
    folder = model_with(tmp_path, tokens, source, Qwen3Config(**TINY, head_dim=16))
    target, template = load(folder, thinking=False)
    assert (target.profile.name, target.profile.call_syntax) == ("qwen3", "json")
    assert target.profile.token_ids["<|im_end|>"] in target.stop_token_ids
    assert template.render(HI).text.endswith("<think></think>")


def test_llama3_is_recognised_and_its_prompt_does_not_change_with_the_day(tmp_path):
    folder = model_with(tmp_path, ["<|eot_id|>"], turns("{{ m.content }}<|eot_id|>", "{{ strftime_now('%d %b %Y') }}"))
    target, template = load(folder)
    assert (target.profile.name, template.render(HI).text) == ("llama3", "01 Jan 2026Hi<|eot_id|><|turn|>")
    for keys, cause in [({"thinking": True}, "no switch"), ({"profile": "qwen3"}, "ends a turn with")]:
        with pytest.raises(RecipeError, match=cause):
            load(folder, **keys)


def test_an_unknown_model_stops_on_the_token_that_its_template_ends_a_turn_with(tmp_path):
    target, _ = load(model_with(tmp_path, ["<done>"], TEMPLATE.replace("<|end|>", "<done>")))
    assert (target.profile.name, target.stop_token_ids[-1]) == ("generic", 320)


def calling(*towns, words=""):
    calls = [{"name": "weather", "arguments": {"city": town}} for town in towns]
    return [
        {"role": "assistant", "content": words, "tool_calls": calls},
        *[{"role": "tool", "content": "Dry"}] * len(towns),
    ]


FIRST_CALL = "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}<|end|>"
EARLY_CALLS = "{{ m.content }}{% if loop.index < 3 %}" + CALLS + "{% endif %}"


@pytest.mark.parametrize(
    ("body", "history", "adaptations"),
    [
        (FIRST_CALL, calling("Ayr"), []),
        (FIRST_CALL, calling("Ayr", "Troon"), ["calls_as_text"]),
        (EARLY_CALLS, calling("Ayr") + calling("Troon"), ["calls_as_text"]),
        ("{{ m.content if not m.tool_calls }}" + CALLS, calling("Ayr", words="Looking."), ["text_before_calls"]),
        ("{{ m.content if m.role != 'tool' or loop.index < 5 }}" + CALLS, calling("Ayr") * 2, ["calls_as_text"]),
    ],
)
def test_each_call_and_result_is_rendered_though_the_question_has_its_words(tiny_model, body, history, adaptations):
    row = [{"role": "user", "content": "Which city: Ayr or Troon?"}, *history]
    (prompt,) = read_rows_of([row], turn="last").prompts
    rendering = ChatTemplate(tiny_tokenizer(turns(body)), load(tiny_model)[0].profile).render(prompt)
    assert rendering.adaptations == adaptations
    for words in ("Ayr", "Troon", "Dry", "Looking."):
        assert rendering.text.count(words) == json.dumps(row).count(words)


@pytest.mark.parametrize(
    ("parameters", "adaptations"),
    [
        ("{{ t.function.parameters.properties | join(',') }}", []),
        ("", ["tools_in_system"]),
        ("{{ t.function.parameters.properties | first }}", ["tools_in_system"]),
    ],
)
def test_each_parameter_is_rendered_though_the_question_has_its_name(tiny_model, parameters, adaptations):
    tool = {"name": "rainfall", "description": "Rain", "parameters": {"town": "str", "month": "int"}}
    (prompt,) = read_rows_of([{"query": "Which town, in which month?", "tools": [tool]}]).prompts
    head = (
        "{% for t in tools or [] %}{{ t.function.description }} {{ t.function.name }}(" + parameters + "){% endfor %}"
    )
    rendering = ChatTemplate(tiny_tokenizer(head + TEMPLATE), load(tiny_model)[0].profile).render(prompt)
    assert (rendering.adaptations, rendering.text.count("rainfall")) == (adaptations, 1)
    assert all(rendering.text.count(name) > 1 for name in ("town", "month"))


def test_tagged_calls_are_written_the_models_way(tmp_path):
    source = turns(
        "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{{ c | tojson }}</tool_call>{% endfor %}<|end|>"
    )
    _, template = load(model_with(tmp_path, ["<tool_call>", "</tool_call>"], source))
    said = Said(
        ["Be brief."], {"rainfall": ["town"]}, [Exchange(["Rain?"], [], [("rainfall", "Ayr", "Dry")], "No.")], ["Why?"]
    )
    rendering = template.render(read_rows_of([hermes(said)], turn="last").prompts[0])
    assert rendering.adaptations == []
    assert [rendering.text.count(words) for words in ("town", "<tool_call>", "Ayr", "Dry", "Be brief.")] == [1] * 5
