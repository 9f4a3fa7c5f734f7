"""Finding the embedding and the head, however a checkpoint stores them."""

import json

import pytest
import safetensors.torch
import torch
import transformers as tr

from draftmill.errors import RecipeError
from draftmill.target.weights import check_tensor_names, read_embedding, read_head
from tests.support.models import TINY, save_tiny_model, target_of

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def rewritten(folder, change, config=None):
    """Gives the target, and its weights as they were."""
    file = save_tiny_model(folder, config) / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    changed = {name: each for name, each in change(dict(weights)).items() if each is not None}
    safetensors.torch.save_file(changed, file, {"format": "pt"})
    return target_of(folder), weights


def test_a_tied_table_may_be_stored_as_the_head(project):
    tied, folder = tr.LlamaConfig(**TINY, tie_word_embeddings=True), project.folder / "model"
    target, weights = rewritten(folder, lambda w: w | {EMBEDDING: None, HEAD: w[EMBEDDING]}, tied)
    assert torch.equal(read_embedding(target), weights[EMBEDDING])
    assert project.stages(f"target.model={folder}").validate().manifest.stats["damaged"] == 0


@pytest.mark.parametrize("prefix", ["language_model.", "model.language_model.", "thinker."])
def test_nested_tables_are_found_beside_a_vision_towers(tmp_path, prefix):
    decoy = {"visual.embed_tokens.weight": torch.zeros(320, 64)}
    target, weights = rewritten(tmp_path, lambda w: {prefix + name: each for name, each in w.items()} | decoy)
    assert torch.equal(read_embedding(target), weights[EMBEDDING])
    assert torch.equal(read_head(target), weights[HEAD])


@pytest.mark.parametrize(
    ("dtype", "suffix", "block", "stored_shape"),
    [
        (torch.float8_e4m3fn, "_scale_inv", (128, 32), (3, 2)),  # The last rows are a short block.
        (torch.float8_e4m3fn, "_scale", (1, 64), (320, 1)),
        (torch.int8, "_scale", (1, 64), (320,)),
        (torch.float8_e4m3fn, "_scale", (320, 64), ()),
    ],
)
def test_a_quantized_head_is_multiplied_by_its_scales(tmp_path, dtype, suffix, block, stored_shape):
    scales = 0.002 * (1 + torch.rand(-(-320 // block[0]), 64 // block[1], generator=torch.Generator().manual_seed(0)))
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:320]

    def quantize(w):
        return w | {HEAD: (w[HEAD] / spread).round().to(dtype), HEAD + suffix: scales.reshape(stored_shape)}

    target, weights = rewritten(tmp_path, quantize)
    check_tensor_names(target)
    assert (read_head(target) - weights[HEAD]).norm() < 0.04 * weights[HEAD].norm()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w | {HEAD: w[HEAD].to(torch.float8_e4m3fn)}, "unquantized or with its scales"),
        (lambda w: w | {HEAD: None, "lm_head.weight_packed": torch.zeros(320, 8)}, "has lm_head.weight_packed"),
        (lambda w: w | {HEAD: None}, "none of the tensors lm_head.weight"),
    ],
)
def test_a_head_that_cannot_be_read_is_refused_before_any_work(project, change, cause):
    rewritten(project.folder / "model", change)
    with pytest.raises(RecipeError, match=f"^target.model: .*{cause}"):
        project.stages(f"target.model={project.folder / 'model'}")


def test_a_factor_on_the_logits_is_folded_into_the_head(project):
    folder = save_tiny_model(project.folder / "model", tr.GraniteConfig(**TINY, logits_scaling=8.0))
    stats = project.stages(f"target.model={folder}", "export.engine=vllm").validate().manifest.stats
    assert (stats["samples"], stats["damaged"]) == (24, 0)


def fp8_weights(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        blocks = [size // 32 for size in weights[name].shape]
        weights[name] = (weights[name] * 500).to(torch.float8_e4m3fn)
        weights[name + "_scale_inv"] = torch.full(blocks, 1 / 500)
    return weights


def int8_weights(weights):
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name + "_scale"] = scale = weights[name].abs().amax(1, keepdim=True) / 127
        weights[name] = (weights[name] / scale).round().to(torch.int8)
    return weights


INT8 = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}}
INT8 |= {"format": "int-quantized"}
QUANTIZED = {
    "fp8": (fp8_weights, {"activation_scheme": "dynamic", "weight_block_size": [32, 32]}),
    "compressed-tensors": (
        int8_weights,
        {"format": "int-quantized", "quantization_status": "compressed", "ignore": ["lm_head"]}
        | {"config_groups": {"group_0": INT8}},
    ),
}


@pytest.mark.parametrize("method", QUANTIZED)
def test_a_quantized_target_runs_with_the_extra_and_names_it_without(project, monkeypatch, method):
    folder, (quantize, settings) = project.folder / "model", QUANTIZED[method]
    rewritten(folder, quantize)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": method} | settings})
    )
    stats = project.stages(f"target.model={folder}").validate().manifest.stats
    assert (stats["samples"], stats["damaged"]) == (24, 0)

    monkeypatch.setattr("draftmill.engines.transformers_model.find_spec", lambda module: None)
    with pytest.raises(RecipeError, match=rf"quantized with {method}.*'\.\[quantized\]'"):
        project.stages(f"target.model={folder}")
