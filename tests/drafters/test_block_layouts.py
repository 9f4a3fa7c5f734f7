"""Block drafters as their makers ship them: each layout must give the drafter that was trained."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from draftmill.drafters.registry import family_named
from draftmill.drafters.warm_start import warm_start
from draftmill.errors import DrafterFormatError
from tests.support.block import LAYERS, MASK_TOKEN, loss_and_gradients, random_model, save, states_of, trainable_of
from tests.support.eagle3 import random_sample
from tests.support.models import target_of
from tests.support.saved import drafter_of, save_drafter

LAYER = {"model_type": "qwen3", "vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
LAYER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
IDS = {"mask_token_id": MASK_TOKEN, "target_layer_ids": [layer - 1 for layer in LAYERS]}


def flat(name, nested=(), **more):
    keys = {"architectures": [name], "block_size": 4, "num_target_layers": 8, "dflash_config": IDS | dict(nested)}
    return {key: value for key, value in (LAYER | keys | more).items() if value is not None}


def speculators(proposed, **more):
    keys = {"architectures": ["DSparkDraftModel"], "speculators_model_type": "dspark", "block_size": 4}
    keys |= {"markov_rank": 8, "mask_token_id": MASK_TOKEN, "aux_hidden_state_layer_ids": LAYERS}
    methods = {"proposal_methods": [{"speculative_tokens": proposed}] if proposed else []}
    return keys | {"transformer_layer_config": LAYER, "speculators_config": methods} | more


AS_DSPARK = {"projector_type": "dspark", "markov_rank": 8, "use_confidence_head": False}
PREFIXED = {"dspark_block_size": 4, "dspark_markov_rank": 8, "dspark_noise_token_id": MASK_TOKEN}
PREFIXED |= {"dspark_target_layer_ids": IDS["target_layer_ids"], "dflash_config": None, "block_size": None}
# The config; then its kind, whether the anchor's row drafts, its drafts, and the engines that read it so by themselves.
PUBLISHED = {
    "dflash": (flat("DFlashDraftModel"), "dflash", False, 3, ["sglang", "vllm"]),
    "dspark": (flat("Qwen3DSparkModel", markov_rank=8), "dspark", True, 4, ["sglang", "vllm"]),
    "older speculators": (speculators(3), "dspark", False, 3, []),
    "speculators without proposals": (speculators(None), "dspark", False, 3, []),
    "speculators without the key": (speculators(4), "dspark", True, 4, []),
    "speculators with a short proposal": (speculators(3, sample_from_anchor=True), "dspark", True, 4, ["vllm"]),
    "no Markov head": (flat("Qwen3DSparkModel", markov_rank=0), "dflash", True, 4, []),
    "named DFlash": (flat("DFlashDraftModel", AS_DSPARK | {"shift_label": True}), "dspark", True, 4, []),
    "named DFlash, unshifted": (flat("DFlashDraftModel", AS_DSPARK | {"shift_label": False}), "dspark", False, 3, []),
    "prefixed keys": (flat("DSparkDraftModel", **PREFIXED), "dspark", True, 4, []),
    "another class": (flat("QwenDFlashDraftModel"), "dflash", False, 3, []),
    "no head_dim": (flat("DFlashDraftModel", model_type="dflash", head_dim=None), "dflash", False, 3, []),
    "biases": (flat("DFlashDraftModel", attention_bias=True), "dflash", False, 3, ["sglang", "vllm"]),
    "TorchSpec's counts": (
        *(flat("DFlashDraftModel", num_target_layers=4, target_num_hidden_layers=8), "dflash", False, 3),
        ["sglang", "vllm"],
    ),
}


@pytest.fixture(scope="module")
def target(tiny_model):
    return target_of(tiny_model)


def publish(folder, config, model):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    prefix = "markov_head." if "projector_type" in config.get("dflash_config", {}) else ""
    tensors = {name.removeprefix(prefix): weight.detach() for name, weight in model.named_parameters()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_is_read_and_exported_as_it_was_trained(tmp_path, target, name):
    config, kind, anchor_drafts, drafts, engines = PUBLISHED[name]
    sizes = {"rank": 8 * (kind == "dspark"), "confidence_inputs": 0, "attention_bias": "attention_bias" in config}
    model = random_model(kind, target, anchor_drafts=anchor_drafts, drafts=drafts, **sizes)
    start = warm_start(publish(tmp_path / "theirs", config, model), target)
    exported = save(tmp_path / "ours", start.load(target), target, "vllm")
    assert json.loads((exported / "config.json").read_text())["sample_from_anchor"] is anchor_drafts

    sample = random_sample(model.config, 3, 6)
    for loaded in (start.load(target), warm_start(str(exported), target).load(target)):
        assert replace(loaded.config, context_length=512) == model.config
        torch.testing.assert_close(states_of(loaded, target, sample), states_of(model, target, sample))
    assert [each for each in ("sglang", "vllm") if family_named(kind).is_read_as_saved(config, each)] == engines


def test_a_config_without_layers_gets_those_of_dflashs_rule(tmp_path, target):
    config = flat("DFlashDraftModel", dflash_config={"mask_token_id": 3})
    assert warm_start(publish(tmp_path, config, random_model("dflash", target)), target).config.layers == [2, 6]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (flat("DFlashDraftModel", num_target_layers=12), "num_target_layers is 12, and this target has 8 layers"),
        (flat("DFlashDraftModel", num_target_layers=4, target_num_hidden_layers=9), "hidden_layers is 9, and this"),
        (flat("DFlashDraftModel", AS_DSPARK), "two layouts; set sample_from_anchor"),
        (flat("DFlashDraftModel", {"shift_label": True}, sample_from_anchor=False), "False and shift_label: True"),
        (flat("DFlash2BeamDraftModel"), "is DFlash2BeamDraftModel, and those known are .*Eagle3.*DFlashDraftModel"),
        (flat("Gemma4DSparkModel", model_type="gemma4_text", markov_rank=8), "model_type: gemma4_text"),
    ],
)
def test_what_is_for_another_target_or_could_mean_two_things_is_refused(tmp_path, target, config, message):
    with pytest.raises(DrafterFormatError, match=message):
        warm_start(publish(tmp_path, config, random_model("dflash", target)), target)


def test_an_eagle3_drafter_for_another_target_is_refused_too(tmp_path, target):
    save_drafter(tmp_path, drafter_of(layers=[1, 3, 6]), target, config={"num_target_layers": 12})
    with pytest.raises(DrafterFormatError, match="num_target_layers is 12, and this target has 8 layers"):
        warm_start(str(tmp_path), target)


def test_biases_count_and_learn_beside_their_weights(target):
    plain, biased = (random_model("dflash", target, attention_bias=each) for each in (False, True))
    zeros = {name: 0 * weight for name, weight in biased.state_dict().items() if name.endswith("_proj.bias")}
    sample = random_sample(plain.config, 3, 12)
    with_biases = states_of(biased, target, sample)
    plain.load_state_dict(biased.state_dict(), strict=False)
    assert not torch.allclose(with_biases, states_of(plain, target, sample), atol=0.01)

    biased.load_state_dict(zeros, strict=False)
    expected, found = (loss_and_gradients(trainable_of(each, target), [[sample]])[1] for each in (plain, biased))
    assert all(found.pop(name).any() for name in zeros)
    torch.testing.assert_close(found, expected)
