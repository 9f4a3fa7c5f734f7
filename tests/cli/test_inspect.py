import json
import subprocess
import sys
from dataclasses import replace

import pytest

from draftmill.store.tables import read_rows
from tests.support.kimi import SHORT_BUT_WHOLE, kimi_rows
from tests.support.project import with_fault, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def inspect(kimi, command):
    def inspect(*arguments):
        code, output, errors = command("inspect", kimi.recipe_file, "--json", *arguments)
        assert code == 0, errors
        return json.loads(output)["samples"]

    return inspect


def test_the_shortest_and_the_longest_show_their_parts(kimi, inspect):
    lengths = sorted(len(row["output_ids"]) for row in read_rows(kimi.stages().generate()))
    shortest, (longest,) = inspect("--shortest", 2), inspect("--longest", 1, "--dataset", "sums")
    assert [sample["output"]["tokens"] for sample in (*shortest, longest)] == [*lengths[:2], lengths[-1]]
    assert [part["label"] for part in shortest[0]["output"]["parts"]] == ["thinking", "response", "stop"]
    assert [part["label"] for part in longest["output"]["parts"]] == ["thinking", "tool call", "stop"]
    assert [part["label"] for part in longest["prompt"]["parts"][1::2]] == ["tools", "system", "user"]
    assert longest["quarantined"] is None
    assert inspect("--sample", longest["sample_id"][:8]) == [longest]
    assert len({sample["sample_id"] for sample in inspect()}) == 3


def test_a_quarantined_sample_stays_inspectable_even_without_its_source(kimi, inspect):
    stages = kimi.stages("validation.max_quarantined=1")
    victim = next(read_rows(stages.tokenize()))["sample_id"]
    with_fault(
        stages, "extract", lambda all_: (replace(s, aux=s.aux / 0) if s.sample_id == victim else s for s in all_)
    )
    stages.validate()
    (kimi.folder / "sums.jsonl").unlink()
    (sample,) = inspect("--quarantined")
    assert (sample["sample_id"], sample["findings"][0]["code"]) == (victim, "not_finite")


def test_text_stays_text_and_no_flow_starts(kimi):
    write_jsonl(kimi.folder / "sums.jsonl", ["Tell me \x1b]0;title\x07\nOUTPUT, 1 tokens"])
    kimi.stages().generate()
    script = "import sys; from draftmill.cli import main; main(sys.argv[1:]); assert 'prefect' not in sys.modules"
    output = subprocess.check_output([sys.executable, "-c", script, "inspect", kimi.recipe_file], text=True)
    assert "user        | Tell me \\x1b]0;title\\x07\n" in output
    assert [line[:6] for line in output.splitlines() if line.startswith(("PROMPT", "OUTPUT"))] == ["PROMPT", "OUTPUT"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sample", "zz"], "no samples have an id"),
        (["--dataset", "x"], "it has sums"),
        (["--set", "generation.temperature=1"], "holds no samples"),
    ],
)
def test_what_is_not_there_is_named(kimi, command, arguments, words):
    kimi.stages().generate()
    code, output, errors = command("inspect", kimi.recipe_file, *arguments)
    assert (code > 0, output, words in errors) == (True, "", True)


def test_92_tokens_can_hold_a_system_prompt_a_question_thinking_and_a_response(kimi, inspect):
    write_jsonl(kimi.folder / "sums.jsonl", [*kimi_rows(8), SHORT_BUT_WHOLE])
    kimi.stages().validate()
    (sample,) = inspect("--longest", 1)
    assert (sample["quarantined"], sample["findings"], sample["explained"]) == (False, [], 1)
    parts = [(part["label"], part["tokens"]) for part in sample["output"]["parts"]]
    assert parts == [("thinking", 67), ("response", 24), ("stop", 1)]
    assert [token["position"] for token in sample["output"]["special_tokens"]] == [66, 91]
    assert [(p["label"], p["text"]) for p in sample["prompt"]["parts"][1::2]] == [
        ("system", "Be brief"),
        ("user", "Rain?"),
    ]
