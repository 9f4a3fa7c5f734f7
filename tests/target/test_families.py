"""Each family of target, from prompts to an evaluated export, on the embedded engine."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, GemmaConfig

from draftmill.drafters.eagle3.config import with_dividing_heads
from draftmill.engines import ExtractionRequest
from draftmill.engines.registry import SGLANG
from draftmill.engines.transformers_model import load_model
from draftmill.errors import RecipeError
from draftmill.store.tables import decode_rows
from draftmill.target import Shape
from tests.support.families import CONFIGS, save_family
from tests.support.models import TINY, save_tiny_model, target_of

pytestmark = pytest.mark.slow


def short_run(project, name):
    project.write_prompts("sums", 10)
    project.write_prompts("stories", 6)
    keys = "training.epochs=1", "generation.max_new_tokens=10", "evaluation.live_samples=1", "validation.second_pass=1"
    return f"target.model={save_family(project.folder / 'm', name)}", *keys


@pytest.mark.parametrize("name", ["gpt-oss", "glm5", "qwen3.5-moe", "qwen3-vl", "gemma4", "phi3", "llama4-text"])
def test_a_family_with_a_hook_for_block_drafters_gets_them(project, name):
    keys = short_run(project, name)
    for drafter in ("dspark", "dflash2"):
        live = project.stages(*keys, f"drafters={drafter}", "evaluation.sweep_samples=0").evaluate()["live"]
        assert (live["identical_outputs"], live["tau"]) == (live["samples"], pytest.approx(live["replay_tau"]))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_tiny_model_goes_from_prompts_to_an_export(project, name):
    engine = "vllm" if name == "mistral3" else "sglang"
    stages = project.stages(*short_run(project, name), f"export.engine={engine}")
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


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "deepseek_v4"}, "has no single rope for a drafter to take; its rope has compress, main"),
        ({"model_type": "gemma4_text", "architectures": ["Gemma5ForCausalLM"]}, "sets head_dim layer by layer"),
    ],
)
def test_a_shape_that_no_drafter_can_take_is_refused_in_one_line(tmp_path, config, cause):
    (save_tiny_model(tmp_path) / "config.json").write_text(json.dumps(config))
    with pytest.raises(RecipeError, match=f"^target.model: [^\n]*{cause}[^\n]*$"):
        target_of(tmp_path)


def test_an_unknown_class_needs_its_numbering_stated_and_is_told_when_nothing_tests_it(project, caplog):
    model = f"target.model={save_tiny_model(project.folder / 'm', GemmaConfig(**TINY, head_dim=16, pad_token_id=None))}"
    with pytest.raises(RecipeError, match=r"not known for GemmaForCausalLM\. Set target\.layer_numbering"):
        project.stages(model)
    stages = project.stages(model, "target.layer_numbering=inputs")
    assert "Nothing in this run tests target.layer_numbering" in caplog.text
    assert stages.validate().manifest.stats["damaged"] == 0  # Its norm multiplies by one plus the weight.
    assert SGLANG.layer_ids(stages.target, [2, 4, 5], "EAGLE3") == [2, 4, 5]


def test_a_class_without_a_hook_is_sent_to_vllm(project):
    with pytest.raises(RecipeError, match=r"no EAGLE3 hook for Mistral3ForConditionalGeneration.*export\.engine: vllm"):
        project.stages(f"target.model={save_family(project.folder / 'm', 'mistral3')}")


def test_gemma_3s_states_are_those_that_the_serving_engine_feeds_a_drafter(project):
    model = f"target.model={save_family(project.folder / 'm', 'gemma3')}"
    for_sglang, for_vllm = project.stages(model), project.stages(model, "export.engine=vllm")
    request = ExtractionRequest("one", np.arange(3, 23), 4)
    mlp, stream = (next(each.engine.extract([[request]], [2])).aux for each in (for_sglang, for_vllm))
    plain = load_model(for_vllm.target, torch.float32)(torch.arange(3, 22)[None], output_hidden_states=True)
    assert torch.allclose(stream, plain.hidden_states[2][0], atol=1e-5)
    assert (mlp - stream).norm() > 0.5 * stream.norm()
    assert for_sglang.extract().uri != for_vllm.extract().uri
    with pytest.raises(RecipeError, match=r"^engine\.kind: SGLang captures other states of Gemma 3"):
        project.stages(model, "export.engine=vllm", "engine.kind=sglang", "engine.launch.tp=1")


@pytest.mark.parametrize(("hidden", "heads", "expected"), [(4096, (96, 8), (64, 8)), (2048, (20, 20), (16, 4))])
def test_the_drafters_heads_divide_its_width(hidden, heads, expected):
    shape = with_dividing_heads(Shape(8, hidden, 1, *heads, 128, 1, 1, 0, {}))
    assert (shape.num_heads, shape.num_kv_heads) == expected
