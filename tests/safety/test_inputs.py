"""What a user writes means what it says, and a small file can't take a great deal."""

import re
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from tokenizers import Tokenizer

from draftmill.errors import DataError
from draftmill.planning.preflight import check_recipe
from draftmill.prompts.answer_tokens import AnswerEncoder
from draftmill.prompts.prompt import Answer
from draftmill.prompts.reader import MOST_JUNK_ROWS, Kept, PromptReader
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import load_dataset_settings
from draftmill.stages.workspace import open_workspace
from draftmill.target.files import fetch
from tests.support.models import SMOLLM
from tests.support.project import write_jsonl

REFERENCE = Path(__file__).parents[2] / "docs/reference/recipes.md"


def reader_of(file, *overrides):
    dataset = load_dataset_settings(str(file), overrides)
    return PromptReader(dataset, resolve_source(dataset), lambda prompt: None)


@pytest.mark.parametrize("revision", ["1.10", "0123456", "2026-01-01", "1_000", "12:30", "1.5"])
def test_a_revision_stays_as_it_is_written(project, revision):
    assert project.recipe(f"target.revision={revision}").target.revision == revision
    recipe = project.recipe("generation.top_p=0.90", "training.seed=010", "training.learning_rate=1.0e-3")
    assert (recipe.generation.top_p, recipe.training.seed, recipe.training.learning_rate) == (0.9, 10, 0.001)


def test_where_tells_3_10_from_3_1(tmp_path):
    rows = [{"prompt": str(index), "version": version} for index, version in enumerate(["3.10", "3.1", 3.1, 3.2])]
    items = reader_of(write_jsonl(tmp_path / "rows.jsonl", rows), "where={version: 3.10}")
    assert [item.prompt.texts("user")[0] for item in items if isinstance(item, Kept)] == ["0", "2"]


def test_writing_a_default_that_the_manual_shows_changes_nothing(project):
    def settled(*overrides):
        workspace = open_workspace(project.recipe("drafters=[eagle3, dspark]", *sections, *overrides))
        drafters = [(each.config, each.hyperparameters) for each in workspace.drafters.values()]
        return workspace.recipe.model_dump(), drafters, workspace.recipe.evaluation.for_drafter(7).draft_length

    sections = [f"{name}={{}}" for name in ("generation", "extraction", "training", "ngram", "evaluation")]
    shown = re.findall(r"^\| `(\w+\.\w+)` \| (`[^`]*`|[\d.,]+) \|", REFERENCE.read_text(), re.M)
    overrides = [f"{key}={value.strip('`') if '`' in value else value.replace(',', '')}" for key, value in shown]
    assert len(overrides) > 30
    assert settled(*(each for each in overrides if not each.startswith("columns."))) == settled()
    assert not {"engine.batch_size", "engine.batch_tokens", "engine.concurrency"} & dict(shown).keys()


def test_a_block_drafter_is_not_refused_over_a_key_that_it_ignores(project):
    recipe = project.recipe("drafters=dspark", "training={train_head: false, initialisation: random}")
    assert list(check_recipe(recipe).drafters) == ["dspark"]


def test_an_imported_answer_gets_the_tokens_that_the_model_writes(project):
    workspace = open_workspace(project.recipe(f"target.model={SMOLLM}"), "tokenize")
    own = Tokenizer.from_file(str(fetch(SMOLLM, workspace.target.hub_revision, "tokenizer.json")))
    text = "Steps:\n\n1. Add  12 and 30.\n\n2. Done."
    ids = AnswerEncoder(workspace.target, workspace.template).encode(Answer({"role": "assistant", "content": text}))
    assert ids[:-1] == own.encode(text).ids != workspace.template.encode(text)


def test_a_packed_parquet_file_is_refused_before_it_fills_the_disk(tmp_path):
    with (
        (file := tmp_path / "rows.parquet.zst").open("wb") as out,
        zstandard.ZstdCompressor().stream_writer(out) as packer,
    ):
        for block in (b"PAR1", *[bytes(1 << 20)] * 500):
            packer.write(block)
    with pytest.raises(DataError, match="unpacks to over 200 times"):
        list(reader_of(file))


def test_one_long_value_in_every_row_takes_little_memory(tmp_path):
    column = pa.DictionaryArray.from_arrays([0] * 64, ["a" * 9_000_000])
    pq.write_table(pa.table({"prompt": column}), tmp_path / "rows.parquet", compression="zstd", store_schema=False)
    tracemalloc.start()
    reasons = {item.reason for item in reader_of(tmp_path / "rows.parquet")}
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (reasons, peak < 100e6) == ({"the row is longer than 8,000,000 characters"}, True)


def test_a_file_of_junk_is_not_read_to_its_end(tmp_path):
    (file := tmp_path / "rows.jsonl").write_text('{"prompt": "one"}\n' + "junk\n" * (5 * MOST_JUNK_ROWS))
    with pytest.raises(DataError, match="10,000 of the first 10,001 rows"):
        list(reader_of(file))
    assert len(list(reader_of(file, "max_rejected=1"))) == 1 + 5 * MOST_JUNK_ROWS


def test_many_rejects_are_stored_in_several_shards(project, monkeypatch):
    monkeypatch.setattr("draftmill.stages.tokenize._REJECTS_IN_A_SHARD", 4)
    write_jsonl(project.folder / "sums.jsonl", [{"prompt": "the same"}] * 11)
    assert [shard.rows for shard in project.stages().tokenize().shards("rejects/")] == [4, 4, 2]
