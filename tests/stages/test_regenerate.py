"""`regenerate`: the target answers a share of the prompts, and teaches on the source's answers to the rest."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from draftmill.drafters.eagle3.training import Eagle3Trainable
from draftmill.errors import IntegrityError, RecipeError
from draftmill.planning.plan import make_plan
from draftmill.recipe.datasets import CATALOG
from draftmill.runtime.progress import watching
from draftmill.stages.lookup import Lookup
from draftmill.store.tables import read_rows
from tests.support.project import with_fault, write_jsonl
from tests.support.reading import read
from tests.support.shapes import assistant, user

pytestmark = pytest.mark.slow


@pytest.fixture
def mixed(project):
    rows = [{"prompt": f"Add {n}", "response": f"{n} 1 2 3" + " 7" * (n % 9)} for n in range(60)]
    write_jsonl(project.folder / "sums.jsonl", [*rows, {"prompt": "Add nothing 1"}])
    only = f"datasets=[{{name: sums, source: {project.folder / 'sums.jsonl'}, answers: generate}}]"
    return lambda share, *keys: project.stages(only, f"datasets.sums.regenerate={share}", *keys)


def answered(stages):
    """Gives the stored rows, and the ids of those that the engine was asked for."""
    asked = set()
    with_fault(stages, "generate", lambda results: (asked.add(each.sample_id) or each for each in results))
    return list(read_rows(stages.generate())), asked


def test_progress_counts_no_text_of_the_source_as_done_earlier(mixed):
    meters = {}
    with watching(lambda meter: meters.update({meter.label: meter})):
        _, asked = answered(mixed(0))
    meter = meters["generate sums"]
    assert (meter.total, meter.advanced, meter.resumed) == (len(asked), len(asked), 0)


def test_raising_the_share_costs_only_the_difference_and_ends_with_the_usual_answers(mixed, project):
    asked_so_far = set()
    for share in (0, 0.6, 1):
        rows, asked = answered(mixed(share))
        own = {row["sample_id"] for row in rows if row["revision"] != "source"}
        assert mixed(share).generate().manifest.new_and_reused == (len(asked), len(asked_so_far))
        assert (asked.isdisjoint(asked_so_far), own) == (True, asked_so_far | asked)
        asked_so_far |= asked
        below = {row["sample_id"] for row in rows if row["split_key"] < max(share, 0.3)}
        assert own == below | {rows[-1]["sample_id"]}
    assert (
        mixed(1).generate().manifest.content == mixed(1, f"store={project.folder / 'new'}").generate().manifest.content
    )


def test_a_text_is_written_in_the_targets_template_and_cut_like_an_answer(mixed):
    stages = mixed(0)
    texts = [row for row in read_rows(stages.generate()) if row["revision"] == "source"]
    assert {row["finish_reason"] for row in texts} == {"stop", "length"}
    for row in texts:
        number = int(stages.template.decode(row["prompt_ids"].tolist()).split("Add ")[1].split("<")[0])
        whole = f"{number} 1 2 3{' 7' * (number % 9)}<|end|>"
        assert row["output_ids"].tolist() == stages.template.encode(whole)[:16]
    assert stages.generate().manifest.stats["source_texts"] == len(texts)


@pytest.mark.parametrize(
    "keys",
    [[], ["extraction.mode=one_pass"], ["extraction.mode=online"], ["drafters=dflash2", "extraction.codec=int8"]],
)
def test_a_drafter_trains_on_the_texts_and_is_measured_only_on_the_targets_answers(mixed, keys):
    stages = mixed(
        0,
        "training={epochs: 1, held_out: 0.2, validation: 0.1}",
        "evaluation={live_samples: 0, sweep_samples: 0}",
        *keys,
    )
    stats = stages.validate().manifest.stats
    assert (stats["damaged"], "other_weights" in stats["warnings"]) == (0, False)
    sample_set = stages.sample_set()
    texts = set(sample_set.datasets[0].ids_with_source_text())
    training, held_out = sample_set.split(0.2)
    assert texts <= {sample.sample_id for sample in training}
    measured = [*held_out, *sample_set.validation(0.2, 0.5, 10**6), *sample_set.split(0.9)[1]]
    assert texts.isdisjoint(sample.sample_id for sample in measured)
    assert stages.evaluate()["samples"] == len(held_out) > 5


def test_shifted_states_fail_the_dataset_as_they_would_without_texts(mixed):
    stages = with_fault(mixed(0), "extract", lambda made: (replace(s, final=s.final.roll(1, 0)) for s in made))
    with pytest.raises(IntegrityError, match="rows_shifted"):
        stages.validate()


def test_plan_counts_only_the_answers_that_the_target_will_write(mixed):
    def hours(share):
        return next(each.hours for each in make_plan(Lookup(mixed(share).workspace)).stages if each.stage == "generate")

    assert hours(0.5) == pytest.approx(hours(1) / 2, rel=0.05)


def test_it_is_not_for_imported_answers(mixed):
    with pytest.raises(RecipeError, match="another model's answers"):
        mixed(0.5, "datasets.sums.answers=import")


CALL = '<functioncall> {"name": "rain", "arguments": \'{"town": "Ayr"}\'} <|endoftext|>'
TOOL = json.dumps({"name": "rain", "description": "Rainfall", "parameters": {"type": "object", "properties": {}}})
TURNS = [user("Dry?"), assistant("Yes."), user("Why?"), assistant("Sun.")]
ROWS = {
    "B1_glaive": (
        {
            "system": f"SYSTEM: Use these -\n{TOOL}",
            "chat": f"USER: Dry?\n\nASSISTANT: {CALL}\n\nFUNCTION RESPONSE: 0\n\nASSISTANT: Yes. <|endoftext|>",
        },
        [("", None, 1), ("Yes.", None, 0)],
    ),
    "B2_opencodeinstruct": ({"id": "a", "input": "Dry?", "output": "Yes.", "unit_tests": "[]"}, [("Yes.", None, 0)]),
    "B3_magicoder": ({"instruction": "Dry?", "response": "Yes."}, [("Yes.", None, 0)]),
    "B4_mixturethoughts": (
        {"messages": [TURNS[0], assistant("<think>\nLook.\n</think>\nYes.")]},
        [("Yes.", "Look.", 0)],
    ),
    "B5_openthoughts": (
        {
            "problem": "Dry?",
            "deepseek_reasoning": "Look.",
            "deepseek_solution": "Yes.",
            "ground_truth_solution": "1",
            "domain": "math",
        },
        [("Yes.", "Look.", 0)],
    ),
    "B6_ultrachat": ({"prompt": "Dry?", "messages": TURNS}, [("Yes.", None, 0), ("Sun.", None, 0)]),
    "B7_sharegpt": (
        {
            "id": "a_0",
            "conversations": [
                {"from": "human", "value": "Dry?"},
                {"from": "gpt", "value": "Yes."},
                {"from": "human", "value": "Why?"},
            ],
        },
        [("Yes.", None, 0), None],
    ),
    "B8_sweagent": (
        {
            "instance_id": "a",
            "exit_status": "submitted",
            "trajectory": [{"role": "user", "text": "Dry?"}, {"role": "ai", "text": "Yes."}],
        },
        [("Yes.", None, 0)],
    ),
}


@pytest.mark.parametrize("name", CATALOG)
def test_each_catalog_set_gives_its_usual_prompts_with_their_answers(name, tmp_path):
    row, expected = ROWS[name]
    keys = {"name": name, "files": None, "config": None, "split": None, "shuffle": False}
    file = write_jsonl(tmp_path / "rows.jsonl", [row])
    prompts = read(file, regenerate=0.25, **keys).prompts
    assert [replace(prompt, answer=None) for prompt in prompts] == read(file, **keys).prompts
    messages = [prompt.answer and prompt.answer.message for prompt in prompts]
    assert [
        m and (m["content"], m.get("reasoning_content"), len(m.get("tool_calls", ()))) for m in messages
    ] == expected


def test_each_epoch_has_the_texts_beside_the_targets_own_answers(mixed, monkeypatch):
    packed = []
    real = Eagle3Trainable.pack
    monkeypatch.setattr(Eagle3Trainable, "pack", lambda self, samples: packed.append(samples) or real(self, samples))
    stages = mixed(0.6, "training={epochs: 2, held_out: 0.2, validation: 0.1, batch_tokens: 200}")
    stages.train()
    seen = Counter(sample.sample_id for samples in packed for sample in samples)
    assert set() < stages.sample_set().source_texts < set(seen)
    assert set(seen.values()) == {2}
