"""A PEFT adapter as the target, against peft's own unmerged model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, LoraModel, get_peft_model
from transformers import AutoModelForCausalLM, LlamaConfig

from draftmill.engines.transformers_model import load_model
from draftmill.errors import RecipeError
from draftmill.recipe import TargetSettings
from draftmill.store.states import read_states
from draftmill.target.resolve import resolve_target
from tests.support.adapters import save_adapter
from tests.support.models import SMOLLM, TINY, VOCAB_SIZE, save_tiny_model, target_of, tiny_tokenizer

pytestmark = pytest.mark.slow

IDS = torch.arange(3, 23)[None]


@torch.no_grad()
def assert_gives(target, adapted):
    torch.testing.assert_close(load_model(target, torch.float32)(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=1e-4)


def edit_config(folder, **keys):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


@pytest.mark.parametrize("beside", [False, True])
@torch.no_grad()
def test_its_answers_and_states_are_the_adapted_models(project, tiny_model, beside):
    folder = project.folder / "tuned"
    adapted = save_adapter(folder, tiny_model)
    if beside:
        shutil.copytree(tiny_model, folder, dirs_exist_ok=True)
        edit_config(folder, base_model_name_or_path="/on/the/training/host")
    stages = project.stages(f"target.model={folder}")
    states = stages.extract()
    header, samples = read_states(states, states.shards()[0])
    for sample in samples:
        output = adapted(sample.token_ids[None, :-1].long(), output_hidden_states=True)
        answer = output.logits[0, sample.prompt_length - 1 :].argmax(-1)
        assert answer.tolist() == sample.token_ids[sample.prompt_length :].tolist()
        aux = torch.cat([output.hidden_states[layer][0] for layer in header.layers], -1)
        torch.testing.assert_close(sample.aux.float(), aux, atol=1e-3, rtol=1e-2)
    assert stages.generate().manifest.content != project.stages().generate().manifest.content


def test_it_is_merged_once_and_its_weights_and_scale_are_its_identity(tmp_path, tiny_model):
    save_adapter(tmp_path / "a", tiny_model)
    first = target_of(tmp_path / "a")
    written = {file: file.stat().st_mtime_ns for file in Path(first.model).iterdir()}
    assert target_of(tmp_path / "a") == first
    assert written == {file: file.stat().st_mtime_ns for file in written}
    assert target_of(shutil.copytree(tmp_path / "a", tmp_path / "b")).revision == first.revision

    edit_config(tmp_path / "b", lora_alpha=3)
    save_adapter(tmp_path / "a", tiny_model, seed=1)
    assert len({each.revision for each in (first, *map(target_of, (tmp_path / "a", tmp_path / "b", tiny_model)))}) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"target_modules": ["v_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens", "lm_head"], "vocabulary": VOCAB_SIZE + 8},
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_adapters_of_a_model_with_one_table_merge_exactly(tmp_path, options):
    base = save_tiny_model(tmp_path / "base", LlamaConfig(**TINY, tie_word_embeddings=True))
    adapted = save_adapter(tmp_path / "tuned", base, **options)
    assert_gives(target_of(tmp_path / "tuned"), adapted)


@torch.no_grad()
def test_rounding_to_bf16_is_not_taken_for_a_bad_merge(tmp_path):
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.bfloat16)
    adapted = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.normal_(0, 0.02)
    adapted.save_pretrained(tmp_path)
    assert target_of(tmp_path).dtype == "bfloat16"


def test_a_merge_that_loses_the_adapter_is_refused(tmp_path, tiny_model, monkeypatch):
    save_adapter(tmp_path, tiny_model, lora_alpha=32)
    monkeypatch.setattr(LoraModel, "merge_and_unload", lambda self, **options: self.unload())
    with pytest.raises(RecipeError, match=r"logits differ from the adapter's by \d+%; merge it with"):
        target_of(tmp_path)


def test_the_adapters_own_template_wins(tmp_path, tiny_model):
    save_adapter(tmp_path, tiny_model)
    before = target_of(tmp_path)
    tiny_tokenizer("{{ messages[0].content }}?<|turn|>").save_pretrained(tmp_path)
    target, tokenizer = resolve_target(TargetSettings(model=str(tmp_path)))
    assert (tokenizer.chat_template, target.revision) == ("{{ messages[0].content }}?<|turn|>", before.revision)


def test_the_adapter_and_its_base_may_be_on_the_hub(hub, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    shutil.copytree(tiny_model, hub.folder / "acme/base")
    adapted = save_adapter(hub.folder / "acme/tuned", tiny_model)
    edit_config(hub.folder / "acme/tuned", base_model_name_or_path="acme/base")
    assert_gives(target_of("acme/tuned"), adapted)


def test_a_base_that_has_moved_is_named_in_the_recipe(tmp_path, tiny_model):
    adapted = save_adapter(tmp_path, tiny_model)
    edit_config(tmp_path, base_model_name_or_path="/on/the/training/host")
    with pytest.raises(RecipeError, match=r"target.base_model: set this.*/on/the/training/host"):
        target_of(tmp_path)
    assert_gives(resolve_target(TargetSettings(model=str(tmp_path), base_model=str(tiny_model)))[0], adapted)


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ({"num_hidden_layers": 6}, "tensors don't fit"),
        ({"num_hidden_layers": 9}, "tensors don't fit"),
        ({"hidden_size": 32}, "size mismatch"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_for_another_base_is_refused(tmp_path, tiny_model, sizes, reason):
    save_adapter(tmp_path / "tuned", tiny_model)
    other = save_tiny_model(tmp_path / "other", LlamaConfig(**TINY | sizes))
    with pytest.raises(RecipeError, match=reason):
        resolve_target(TargetSettings(model=str(tmp_path / "tuned"), base_model=str(other)))


def test_a_pickled_adapter_is_refused(tmp_path, tiny_model):
    save_adapter(tmp_path, tiny_model)
    (tmp_path / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with pytest.raises(RecipeError, match="pickled weights are never loaded"):
        target_of(tmp_path)
