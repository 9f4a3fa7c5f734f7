"""Each family of target, from prompts to an evaluated export, on the embedded engine."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from draftmill.engines.loading import load_model
from draftmill.store.tables import decode_rows
from tests.support.families import CONFIGS, save_family


@pytest.mark.parametrize("name", CONFIGS)
def test_a_tiny_model_goes_from_prompts_to_an_export(project, name):
    project.write_prompts("sums", 10)
    project.write_prompts("stories", 6)
    engine = "vllm" if name == "mistral3" else "sglang"
    keys = "training.epochs=1", "generation.max_new_tokens=10", "evaluation.live_samples=1", "validation.second_pass=1"
    stages = project.stages(f"target.model={save_family(project.folder / 'm', name)}", f"export.engine={engine}", *keys)
    assert stages.target.family.title != "unknown"

    generations = stages.generate()
    row = min(decode_rows(generations.read(generations.manifest.shards[0])), key=lambda row: len(row["prompt_ids"]))
    tokens = torch.tensor([[*row["prompt_ids"], *row["output_ids"]]])
    logits = load_model(stages.target, torch.float32)(tokens, use_cache=False).logits[
        0, len(row["prompt_ids"]) - 1 : -1
    ]
    assert logits.argmax(-1).tolist() == list(row["output_ids"])  # It was decoded with padding and a cache.

    stats = stages.validate().manifest.stats
    assert (stats["samples"], stats["damaged"], stats["second_pass_differs"]) == (10, 0, 0)
    live = stages.evaluate()["live"]
    assert (live["identical_outputs"], live["tau"]) == (live["samples"], pytest.approx(live["replay_tau"]))
    folder = stages.export().uri
    if engine == "sglang":
        assert AutoConfig.from_pretrained(folder).hidden_size == 64
    else:
        assert json.loads(Path(folder, "config.json").read_text())["eagle_aux_hidden_state_layer_ids"] == [2, 4, 5]
