import shutil

import pytest
from transformers import AutoTokenizer

from draftmill.errors import DataError
from draftmill.samples.tables import PROMPTS, REJECTS
from draftmill.stages.graph import GRAPH
from draftmill.stages.step import Node, Step
from draftmill.store.tables import read_rows
from tests.support.models import SMOLLM
from tests.support.project import write_jsonl


def test_a_real_models_prompt_is_its_own_template(project):
    write_jsonl(project.folder / "sums.jsonl", [{"prompt": "Hi"}])
    (row,) = read_rows(project.stages(f"target.model={SMOLLM}").tokenize())
    assert AutoTokenizer.from_pretrained(SMOLLM).decode(row["prompt_ids"]) == (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_there_is_one_bos_though_template_and_tokenizer_both_add_one(project):
    assert {row["prompt_ids"].tolist().count(0) for row in read_rows(project.stages().tokenize())} == {1}


MIXED = ["fine", "x y " * 400, "fine", "refuse me", "a <|end|> b", {"a": 1, "b": 2}, "also fine"]


def test_rows_read_are_rows_kept_plus_rows_set_aside(project):
    write_jsonl(project.folder / "sums.jsonl", MIXED)
    prompts = project.stages("datasets.sums.max_rejected=0.6").tokenize()

    assert [row["line"] for row in read_rows(prompts, prefix=PROMPTS)] == [1, 7]
    reasons = {row["line"]: row["reason"] for row in read_rows(prompts, prefix=REJECTS)}
    expected = {2: "context is 512", 3: "same prompt as line 1", 4: "not this one", 5: "<|end|>", 6: "no prompt"}
    assert reasons.keys() == expected.keys()
    assert all(words in reasons[line] for line, words in expected.items())


def test_too_many_bad_rows_fail_the_dataset_on_every_run(project):
    write_jsonl(project.folder / "sums.jsonl", MIXED)
    for _ in range(2):
        with pytest.raises(DataError, match=r"4 of 7 rows .* datasets\.sums\.max_rejected .* line 2: "):
            project.stages().tokenize()


def test_a_sample_meets_its_quota_though_long_prompts_are_set_aside(project):
    write_jsonl(project.folder / "sums.jsonl", [f"{n} {'~' * (n % 2 * 100)}" for n in range(60)])
    keys = ("limit=20", "shuffle=true", "max_prompt_tokens=50")
    prompts = project.stages(*(f"datasets.sums.{key}" for key in keys)).tokenize()
    rejects = list(read_rows(prompts, prefix=REJECTS))
    assert (prompts.manifest.rows, {row["kind"] for row in rejects}) == (20, {"filtered"})
    assert prompts.manifest.stats["rows_read"] == 20 + len(rejects)


def test_a_run_says_when_the_tools_go_in_another_way(project, caplog):
    write_jsonl(project.folder / "sums.jsonl", [{"prompt": "Hi", "tools": [{"name": "clock"}]}, "Bye"])
    stages = project.stages()
    assert "clock" in stages.template.decode(next(read_rows(stages.tokenize()))["prompt_ids"].tolist())
    assert "in 1 prompts, the chat template has no place for tools" in caplog.text


@pytest.mark.parametrize(("keys", "warns"), [([], False), (["datasets.sums.group_by=set"], True)])
def test_a_dataset_on_one_side_of_the_split_is_reported_before_generation(project, caplog, keys, warns):
    shot = [{"role": "user", "content": "1 + 1?"}, {"role": "assistant", "content": "2"}]
    rows = [{"set": "a", "messages": [*shot, {"role": "user", "content": f"{n} + 2?"}]} for n in range(30)]
    write_jsonl(project.folder / "sums.jsonl", rows)
    workspace = project.stages("datasets.sums.turn=last", *keys).workspace
    GRAPH["tokenize"].build(Step(workspace, Node("tokenize", "sums"), {}))
    assert ("sums: all of its 30 prompts fall on the" in caplog.text) == warns
    assert ("They count as 1 conversation;" in caplog.text) == warns


def test_reading_a_source_again_keeps_the_answers_to_unchanged_prompts(project):
    first = project.stages().generate()
    shutil.rmtree(project.store / "tokenize" / "sums")
    stages = project.stages()
    assert not stages.tokenize().cached
    assert (stages.generate().cached, stages.generate().uri) == (True, first.uri)


def test_a_file_that_a_folder_gains_and_that_is_not_read_is_named_though_the_prompts_are_cached(project, caplog):
    (folder := project.folder / "prompts").mkdir()
    write_jsonl(folder / "a.jsonl", ["One"])
    stages = project.stages(f"datasets.sums.source={folder}")
    stages.tokenize()
    assert "not read" not in caplog.text
    (folder / "more.xlsx").write_bytes(b"PK")
    assert stages.tokenize().cached
    assert "sums: 1 file(s) of the folder are not read: more.xlsx" in caplog.text
