"""A source that gains rows costs the work of those rows, and gives what a first reading would."""

import json

import numpy as np
import pytest

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.prompts import templating
from draftmill.samples.tables import PROMPTS
from draftmill.stages.own_answers import own_answers
from draftmill.stages.train import FEWEST_REPLAYED, to_replay
from draftmill.store.states.index import SampleRef
from draftmill.store.tables import read_rows
from tests.support.project import with_fault, write_jsonl

TOOL = {"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {"type": "object"}}}


def logged(number, answer="It is"):
    turns = {"user": f"What is number {number}?", "assistant": f"{answer} {number * 37}, of course"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    return {"messages": messages} | ({"tools": [TOOL]} if number % 4 == 0 else {})


def stages_on(project, rows, keys, *overrides):
    write_jsonl(project.folder / "log.jsonl", rows)
    dataset = {"name": "log", "source": str(project.folder / "log.jsonl"), **keys}
    return project.stages(f"datasets={json.dumps([dataset])}", *overrides)


def as_lists(prompts):
    rows = read_rows(prompts, None, PROMPTS)
    return [{key: cell.tolist() if isinstance(cell, np.ndarray) else cell for key, cell in r.items()} for r in rows]


@pytest.fixture
def encoded_texts(monkeypatch):
    texts, real = [], templating.encode_text
    monkeypatch.setattr(templating, "encode_text", lambda tokenizer, text: texts.append(text) or real(tokenizer, text))
    monkeypatch.setattr("draftmill.stages.tokenize.SHARD_ROWS", 4)
    return texts


@pytest.mark.parametrize("keys", [{"answers": "generate"}, {"answers": "import"}, {"regenerate": 0.25}])
def test_only_new_and_changed_rows_are_encoded(project, tmp_path, encoded_texts, keys):
    old = [logged(number) for number in range(20)] + [logged(3, "Or else")]
    stages_on(project, old, keys).tokenize("log")
    rows = [logged(100), *old[:7], logged(7, "It was"), *old[8:], logged(101)]
    encoded_texts.clear()
    grown = stages_on(project, rows, keys).tokenize("log")
    asked = {number for number in range(102) if any(f"number {number}?" in text for text in encoded_texts)}
    assert asked == {100, 101} | (set() if keys == {"answers": "generate"} else {7})

    afresh = stages_on(project, rows, keys, f"store={tmp_path / 'afresh'}").tokenize("log")
    assert as_lists(grown) == as_lists(afresh)
    assert grown.manifest.stats == afresh.manifest.stats
    assert grown.manifest.stats["adaptations"]


@pytest.mark.parametrize(
    "change", ["shuffled", "damaged", "unreadable", "a lower limit of tokens", "other keys' order"]
)
def test_rows_that_the_last_reading_cannot_give_are_encoded_again(project, tmp_path, encoded_texts, change):
    rows, keys = [logged(number) for number in range(40)], {"answers": "import"}
    first = stages_on(project, rows, keys).tokenize("log")
    if change == "shuffled":
        rows = [rows[number * 7 % 40] for number in range(40)]
    elif change == "damaged":
        (project.store / first.path / first.shards(PROMPTS)[1].file).write_bytes(b"damaged")
    elif change == "unreadable":
        file = project.store / first.path / first.shards(PROMPTS)[1].file
        file.unlink()
        file.symlink_to(file)
    elif change == "a lower limit of tokens":
        keys["max_prompt_tokens"] = max(len(row["prompt_ids"]) for row in as_lists(first)) - 1
    else:
        rows[0]["tools"] = [{**TOOL, "function": {**TOOL["function"], "parameters": {"title": "", "type": "object"}}}]
        stages_on(project, rows, keys).tokenize("log")
        rows[0]["tools"][0]["function"]["parameters"] = {"type": "object", "title": ""}
    rows.append(logged(41))
    afresh = stages_on(project, rows, keys, f"store={tmp_path / 'afresh'}").tokenize("log")
    assert as_lists(stages_on(project, rows, keys).tokenize("log")) == as_lists(afresh)


def answered_by_the_target(project, count, *overrides):
    """Gives the held-out prompts' answers, and the ids of those that the engine was asked for."""
    asked = set()
    stages = stages_on(project, map(logged, range(count)), {"answers": "import"}, *overrides)
    with_fault(stages, "generate", lambda answers: (asked.add(each.sample_id) or each for each in answers))
    answers = own_answers(stages.workspace, stages.answered())["log"]
    return {sample_id: output.tolist() for sample_id, (_, output) in answers.items()}, asked


def test_the_target_answers_only_a_logs_new_held_out_prompts(project, tmp_path):
    first, _ = answered_by_the_target(project, 40)
    grown, asked = answered_by_the_target(project, 80)
    assert asked
    assert first
    assert asked.isdisjoint(first)
    assert grown == answered_by_the_target(project, 80, f"store={tmp_path / 'afresh'}")[0]

    shorter, asked = answered_by_the_target(project, 80, "generation.max_new_tokens=8")
    assert asked.isdisjoint(grown)
    assert {key: shorter[key] for key in grown} == {key: output[:8] for key, output in grown.items()}
    cut_off = {key for key, output in grown.items() if len(output) == 16}
    assert cut_off
    assert answered_by_the_target(project, 80, "generation.max_new_tokens=24")[1] >= cut_off
    assert answered_by_the_target(project, 80, "generation.temperature=0.5")[1] >= set(grown)


def test_an_answer_that_is_left_out_is_not_asked_for_again(project):
    kept, asked = answered_by_the_target(project, 80, "training.keep_cut_off=false")
    assert asked - set(kept)
    assert answered_by_the_target(project, 81, "training.keep_cut_off=false")[1].isdisjoint(asked)


def test_a_days_replay_is_bounded_and_has_a_small_dataset_that_the_draw_would_miss():
    settings = Hyperparameters(1, 1e-3, 0.1, 512, 1, 3, held_out=0.1, seed=0, init="yesterday", share=0.1)
    long_log = [SampleRef("log", f"0{number:05d}", 4, 8, None) for number in range(5000)]
    new = [SampleRef("new", f"f{number:05d}", 4, 8, None) for number in range(100)]
    assert to_replay(long_log + new, settings, trained_on=10) == long_log[:FEWEST_REPLAYED] + new[:32]
    assert to_replay(long_log, settings, trained_on=2000) == long_log[:2000]
