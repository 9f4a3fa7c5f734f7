"""A tiny model with Kimi's structure, from prompts to an export."""

import json
from pathlib import Path

import polars as pl
import pytest

from draftmill.flows.build import build_drafter
from draftmill.recipe import load_recipe
from tests.support.kimi import IDS, kimi_rows
from tests.support.project import write_jsonl


@pytest.mark.usefixtures("prefect_url")
def test_the_bundled_recipe_with_a_tiny_target(tmp_path, tiny_kimi):
    overrides = [
        f"store={tmp_path / 'store'}",
        f"target.model={tiny_kimi}",
        f"datasets=[{{name: calls, source: {write_jsonl(tmp_path / 'calls.jsonl', kimi_rows(24))}}}]",
        "engine={}",
        "generation={max_new_tokens: 64}",
        "extraction.layers=[2, 4, 6]",
        "training={epochs: 2, draft_vocab_size: 64, held_out: 0.2}",
        "evaluation.live_samples=2",
    ]
    result = build_drafter(load_recipe("kimi-k2.5", overrides))

    samples = pl.read_parquet(f"{result.stages[1].uri}/*.parquet")
    assert set(samples["prompt_ids"].list.last()) == {IDS["<think>"]}
    assert set(samples["output_ids"].list.last()) == {IDS["<|im_end|>"]}
    assert samples["output_ids"].list.contains(IDS["<|tool_call_end|>"]).sum() == 12
    assert (result.stages[3].rows, result.evaluation["eagle3"]["live"]["identical_outputs"]) == (24, 2)
    config = json.loads(Path(result.drafter, "config.json").read_text())
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [2, 4, 6]
    assert (config["vocab_size"], config["rope_parameters"]["rope_type"]) == (352, "yarn")
    assert "--trust-remote-code" in result.serve_command


def test_the_bundled_recipe_is_the_whole_mix_on_eight_gpus():
    recipe = load_recipe("kimi-k2.5")
    assert sum(dataset.limit for dataset in recipe.datasets if dataset.is_sampled) == 88_000
    assert (recipe.engine.launch.tp, recipe.extraction.layers, recipe.store[:5]) == (8, (3, 31, 59), "s3://")
    assert recipe.training.processes == 8
