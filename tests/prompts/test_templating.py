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
