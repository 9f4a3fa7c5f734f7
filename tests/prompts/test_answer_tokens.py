"""A recorded answer's text becomes the tokens that the target would have written."""

import pytest

from draftmill.prompts.answer_tokens import AnswerEncoder
from draftmill.prompts.decoding import PromptDecoder
from draftmill.prompts.prompt import Answer, Prompt
from draftmill.prompts.rows import UnusableRowError
from tests.prompts.test_templating import AFTER_A_CALL, HI, load, model_with
from tests.support.kimi import CALL
from tests.support.models import SMOLLM
from tests.support.shapes import assistant, user

THOUGHT = assistant("Dry.") | {"reasoning_content": "Look out."}
CALLS = [
    {"id": "functions.weather:0", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
]


def writer(model, **keys):
    target, template = load(model, **keys)
    encoder = AnswerEncoder(target, template)
    return lambda message, **about: template.decode(encoder.encode(Answer(message, **about)))


def test_kimis_answers_keep_the_reasoning_that_its_template_drops(tiny_kimi):
    write = writer(tiny_kimi, trust_remote_code=True)
    assert write(THOUGHT) == write(assistant("Look out.</think>Dry.<|im_end|>")) == "Look out.</think>Dry.<|im_end|>"
    assert write(THOUGHT | {"content": "", "tool_calls": CALLS}) == f"Look out.</think>{CALL}<|im_end|>"
    assert write(assistant("Dry.")) == "</think>Dry.<|im_end|>"
    assert write(THOUGHT, was_cut_off=True) == "Look out.</think>Dry."
    assert write(THOUGHT | {"content": ""}, was_cut_off=True) == "Look out."
    for message, reason in [(assistant(" "), "is empty"), (assistant("A <|im_user|> b"), "control token")]:
        with pytest.raises(UnusableRowError, match=reason):
            write(message)

    instant = writer(tiny_kimi, trust_remote_code=True, thinking=False)
    assert instant(assistant("Dry.")) == "Dry.<|im_end|>"
    with pytest.raises(UnusableRowError, match="thinking is off"):
        instant(THOUGHT)


@pytest.mark.parametrize(
    ("reasoning", "opening", "expected"),
    [
        ("{{ '<think>\\n' + m.reasoning_content + '\\n</think>\\n\\n' if m.reasoning_content }}", "", "<think>\n"),
        ("", "{{ '<think>\\n' }}", ""),
    ],
    ids=["as Qwen3", "as DeepSeek-R1"],
)
def test_reasoning_on_lines_of_its_own(tmp_path, reasoning, opening, expected):
    source = "{% for m in messages %}<|turn|>{{ m.role }}:" + reasoning + "{{ m.content }}<|end|> {% endfor %}"
    source += "{% if add_generation_prompt %}<|turn|>assistant:" + opening + "{% endif %}"
    write = writer(model_with(tmp_path, ["<think>", "</think>"], source))
    assert write(THOUGHT) == f"{expected}Look out.\n</think>\n\nDry.<|end|>"


def test_a_template_with_no_place_for_reasoning_or_calls_gets_them_as_text():
    write = writer(SMOLLM)
    assert write(assistant(" Dry.\n")) == " Dry.\n<|im_end|>"
    assert write(assistant("end "), was_cut_off=True) == "end "
    assert write(THOUGHT) == "<think>\nLook out.\n</think>\n\nDry.<|im_end|>"
    assert (
        write(assistant("") | {"tool_calls": CALLS}) == '{"name": "weather", "arguments": {"city": "Oslo"}}<|im_end|>'
    )


def test_the_users_turns_are_found_in_a_prompts_tokens(tiny_kimi):
    chat = Prompt([user("One\n"), assistant("Two"), user("Three")])
    for _, template in (load(tiny_kimi, trust_remote_code=True), load(SMOLLM)):
        decoder = PromptDecoder(template)
        plain, called, long = (
            decoder.decode(template.encode(template.render(p).text)) for p in (HI, AFTER_A_CALL, chat)
        )
        assert plain == (HI, True)
        assert (called[0].split_key, called[1]) == (AFTER_A_CALL.split_key, False)
        assert long[0].texts("user") == chat.texts("user")
        assert decoder.decode(template.encode("Once upon"))[0].texts("user") == ["Once upon"]
