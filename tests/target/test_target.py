import json
import shutil

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoModelForCausalLM, LlamaConfig

from draftmill.errors import EngineError
from draftmill.target.files import fetch
from draftmill.target.weights import read_embedding, read_head
from tests.support.models import SMOLLM, TINY, save_tiny_model, target_of


def test_a_hub_model_resolves_to_a_commit():
    target = target_of(SMOLLM)
    assert len(target.revision) == 40
    assert (target.shape.num_layers, target.shape.head_dim, target.shape.rope["rope_theta"]) == (30, 64, 100_000)
    assert (target.tied_head, target.stop_token_ids, target.dtype) == (True, (2,), "bfloat16")


def test_a_folders_revision_follows_its_weights_and_not_its_place(tiny_model, tmp_path):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert target_of(copy).revision == target_of(tiny_model).revision
    save_tiny_model(copy, seed=1)
    assert target_of(copy).revision != target_of(tiny_model).revision


def test_it_stops_on_every_end_token_that_the_model_names(tiny_model):
    assert target_of(tiny_model).stop_token_ids == (1, *range(300, 308))


@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_and_head_are_read_without_the_other_weight_files(tmp_path, tied):
    save_tiny_model(tmp_path, LlamaConfig(**TINY, tie_word_embeddings=tied), max_shard_size="100KB")
    model, target = AutoModelForCausalLM.from_pretrained(tmp_path), target_of(tmp_path)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(files.values()) - {files["model.embed_tokens.weight"], files.get("lm_head.weight")}
    assert len(others) > 3
    for name in others:
        (tmp_path / name).unlink()

    assert torch.equal(read_embedding(target), model.model.embed_tokens.weight)
    assert torch.equal(read_head(target), model.lm_head.weight)


def test_a_file_that_a_hub_model_lacks_is_none():
    assert fetch(SMOLLM, target_of(SMOLLM).revision, "model.safetensors.index.json") is None


def test_a_hub_that_is_down_is_not_taken_for_a_missing_file(monkeypatch):
    def down(*_, **__):
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr("draftmill.target.files.hf_hub_download", down)
    with pytest.raises(EngineError, match="can't reach the hub"):
        fetch("org/never-cached", "0" * 40, "generation_config.json")
