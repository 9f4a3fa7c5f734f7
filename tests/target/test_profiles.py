"""Recognising a profile. The templates are model-written, with each family's tokens."""

import json

import pytest
from transformers import Qwen3Config

from draftmill.errors import RecipeError
from draftmill.target.profiles import MARKUPS, PROFILES
from tests.integrity.test_structure import codes
from tests.prompts.test_templating import HI, load, model_with
from tests.support.models import TEMPLATE, TINY, save_tiny_model

ROOMY = TINY | {"vocab_size": 400}
EVERY_TOKEN = sorted({t for p in (*PROFILES.values(), *MARKUPS) for t in (*p.tokens, p.signature) if t} - {"[EOS]"})


def template(opening="", closing="<|end|>", first="", call="", last=""):
    calls = "{% for c in m.tool_calls or [] %}" + call.replace("CALL", "{{ c.function | tojson }}") + "{% endfor %}"
    turns = "{% for m in messages %}" + opening + "{{ m.role }}\n{{ m.content }}" + calls + closing + "{% endfor %}"
    return first + turns + "{% if add_generation_prompt %}" + opening + "assistant\n" + last + "{% endif %}"


def target_with(folder, source):
    """Its vocabulary has every family's tokens, so only the template can tell."""
    return load(model_with(folder, EVERY_TOKEN, source, Qwen3Config(**ROOMY, head_dim=16)))


@pytest.mark.parametrize(
    ("name", "source", "stop"),
    [
        ("qwen3", template(closing="<|im_end|>"), "<|im_end|>"),
        ("llama3", template(closing="<|eot_id|>"), "<|eom_id|>"),
        ("llama4", template("<|header_start|>", "<|eot|>"), "<|eom|>"),
        ("gpt-oss", template("<|channel|>", "<|return|>"), "<|call|>"),
        ("glm", template("<|user|>", "", first="[gMASK]"), "<|observation|>"),
        ("minimax-m2", template("]~b]", "[e~["), "[e~["),
        ("gemma4", template("<|turn>", "<turn|>"), "<turn|>"),
        ("generic", template(), "<|end|>"),
    ],
)
def test_a_profile_is_recognised_by_what_the_template_writes(tmp_path, name, source, stop):
    target, chat = target_with(tmp_path, source)
    assert target.profile.name == name
    assert chat.encode(stop)[0] in target.stop_token_ids
    assert (chat.encode("<|eot_id|>")[0] in target.stop_token_ids) == (name == "llama3")


@pytest.mark.parametrize("closing", ["<|end|>", "<|eot_id|>"])
def test_a_llama_that_was_taught_to_reason_has_its_reasoning_checked(tmp_path, closing):
    family = target_with(tmp_path, template(closing=closing, last="<think>"))
    assert codes(family, family[1].encode("Still pondering<|end|>"), HI) == ["think_not_closed"]


def test_markers_of_calls_come_from_the_template(tmp_path):
    deepseek = MARKUPS[-1]
    source = template(closing="<|eot_id|>", call=f"{deepseek.call[0]}CALL{deepseek.call[1]}")
    assert target_with(tmp_path, source)[0].profile.call == deepseek.call


def test_a_template_may_lie_with_the_processor_or_be_named_in_the_recipe(project):
    folder = save_tiny_model(project.folder / "model", template=None)
    with pytest.raises(RecipeError, match=r"no chat template; .* target\.chat_template"):
        load(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert load(folder)[1].render(HI).text == "<|bos|><|turn|>user\nHi<|end|><|turn|>assistant\n"

    (project.folder / "own.jinja").write_text("Q: {{ messages[-1].content }}", encoding="utf-8-sig")
    project.recipe_file.write_text(
        project.recipe_file.read_text().replace("target:", "target:\n  chat_template: own.jinja")
    )
    assert project.stages().template.render(HI).text == "Q: Hi"
    with pytest.raises(RecipeError, match=r"^target\.chat_template: .*No such file"):
        project.stages("target.chat_template=/no/such.jinja")
