"""Answers in each family's markup, with no model."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftmill.integrity.samples import Sample
from draftmill.integrity.structure import check_structure
from draftmill.prompts.prompt import Prompt
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import ValidationSettings
from draftmill.report.labelling import label_sample
from draftmill.samples.listing import Entry
from draftmill.samples.tables import breach
from draftmill.target.profiles import LLAMA3, QWEN3
from tests.prompts.test_templating import AFTER_A_CALL, ASKED, load
from tests.support.kimi import CALL, IDS, VOCAB_SIZE
from tests.support.models import SMOLLM, target_of, tiny_tokenizer


@pytest.fixture(scope="module")
def families(tiny_kimi, tiny_model):
    found = {
        "kimi": load(tiny_kimi, trust_remote_code=True),
        "instant": load(tiny_kimi, trust_remote_code=True, thinking=False),
    }
    for profile in (QWEN3, LLAMA3):
        tokenizer = tiny_tokenizer()
        tokenizer.add_tokens(profile.tokens)
        profile = replace(profile, token_ids={token: tokenizer.get_vocab()[token] for token in profile.tokens})
        target = target_of(tiny_model)
        target = replace(target, profile=profile, stop_token_ids=(1,), shape=replace(target.shape, vocab_size=400))
        found[profile.name] = target, ChatTemplate(tokenizer, profile)
    return found


def sample_of(family, output_ids, prompt=ASKED):
    target, template = family
    reason = "stop" if output_ids and output_ids[-1] in target.stop_token_ids else "length"
    ids = np.array(template.encode(template.render(prompt).text)), np.array(output_ids, dtype=np.int32)
    return Sample("id", *ids, np.array([]), reason, 0.5, target.revision, prompt)


def codes(family, output_ids, prompt=ASKED):
    return [f.code for f in check_structure(sample_of(family, output_ids, prompt), *family) if f.severity == "error"]


def labelled(family, output_ids, prompt=ASKED):
    sample = sample_of(family, output_ids, prompt)
    return label_sample(Entry("set", "id", "shard", 0, 0, sample.finish_reason), sample, *family)


BARE_CALL = '{"name": "weather", "parameters": {"city": "a; b"}}'
QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("family", "answer", "expected"),
    [
        ("kimi", "</think>Y<|im_end|>", []),
        ("kimi", f"Hm.</think>Let me see.{CALL}{CALL}<|im_end|>", []),
        ("kimi", "Still thinking when it was cut", []),
        ("kimi", f"Hm.</think>{CALL[:90]}", []),
        ("kimi", "Hm.</think><|tool_call_end|>and then cut", ["unbalanced_tool_call"]),
        (
            "kimi",
            "Hm.</think><|tool_calls_section_begin|><|tool_calls_section_end|><|im_end|>",
            ["unbalanced_tool_call"],
        ),
        ("kimi", f"Hm.</think>{'0 ' * 40}<|im_end|>", []),
        ("instant", "Yes.<|im_end|>", []),
        ("instant", "Hm.</think>Yes.<|im_end|>", ["think_not_opened"]),
        ("qwen3", f"<think>Hm.</think>{QWEN_CALL}<|end|>", []),
        ("qwen3", "Yes.<|end|>", []),
        ("qwen3", "<think>Hm.<|end|>", ["think_not_closed"]),
        ("qwen3", "<think>Hm.</think>A<think>Hm.</think>B<|end|>", ["think_repeated"]),
        ("qwen3", f"{QWEN_CALL.replace('}}', '}')}<|end|>", ["bad_tool_arguments"]),
        ("llama3", '{"name": "weather", "parameters": {}}<|end|>', []),
        ("llama3", '{"name": "clock", "parameters": {}}<|end|>', ["undeclared_tool"]),
        *(("llama3", f"{BARE_CALL}{between}{BARE_CALL}<|end|>", []) for between in ("; ", "\n", ";<|python_tag|>")),
        ("llama3", f"{BARE_CALL}; {BARE_CALL.replace('weather', 'clock')}<|end|>", ["undeclared_tool"]),
        ("llama3", f"{BARE_CALL}; {BARE_CALL[:-1]}<|end|>", ["bad_tool_arguments"]),
        ("qwen3", f"{QWEN_CALL}\n{QWEN_CALL}<|end|>", []),
        ("qwen3", f"<tool_call>[{BARE_CALL}, {BARE_CALL}]</tool_call><|end|>", []),
        ("qwen3", "<tool_call>[]</tool_call><|end|>", ["bad_tool_arguments"]),
        ("llama3", '{"name": "Ann", "age": 3}<|end|>', []),
    ],
)
def test_an_answer(families, family, answer, expected):
    assert codes(families[family], families[family][1].encode(answer)) == expected


def test_a_token_outside_the_vocabulary(families):
    assert codes(families["kimi"], [5, VOCAB_SIZE]) == codes(families["kimi"], [-1]) == ["token_out_of_range"]


@pytest.mark.parametrize("family", ["kimi", "smollm"])
def test_labels_follow_the_tokens_through_a_history(families, family):
    family = families.get(family) or load(SMOLLM)
    prompt = Prompt(
        [*AFTER_A_CALL.messages, {"role": "user", "content": "user"}, {"role": "user", "content": "日本 🙂"}],
        ASKED.tools,
    )
    parts = labelled(family, [5], prompt).prompt.parts
    assert "".join(part.text for part in parts) == family[1].render(prompt).text
    assert [part.text.strip() for part in parts if part.label == "user"] == ["Rain?", "user", "日本 🙂"]
    assert [part.label for part in parts if "Dry" in part.text or "Å" in part.text] == ["tool call", "tool result"]
    assert parts[-5].text.endswith(("user<|im_middle|>", "user\n"))


@given(st.lists(st.sampled_from(list(IDS.values())) | st.integers(0, VOCAB_SIZE - 1), max_size=20))
def test_any_output_gets_a_verdict_and_labels_for_all_its_tokens(families, output):
    found = codes(families["kimi"], output)
    assert sum(labelled(families["kimi"], output).output.counts.values()) == len(output)
    if not found and output[-1] in families["kimi"][0].stop_token_ids:
        assert output.count(IDS["</think>"]) == 1
        assert output.count(IDS["<|tool_call_begin|>"]) == output.count(IDS["<|tool_call_end|>"])


@pytest.mark.parametrize(
    ("quarantined", "damaged", "ceiling", "fails"),
    [(20, 1, None, False), (20, 2, None, True), (51, 0, None, True), (20, 0, 0.1, True), (20, 20, 0.2, False)],
)
def test_by_default_a_small_models_bad_answers_have_more_room_than_damage(
    tiny_model, quarantined, damaged, ceiling, fails
):
    stats = {"samples": 100, "quarantined": quarantined, "damaged": damaged, "findings": {}}
    assert bool(breach(stats, ValidationSettings(max_quarantined=ceiling), target_of(tiny_model).shape)) == fails
