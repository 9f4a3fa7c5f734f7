"""Drafters in the layouts that their makers ship. The configs are model-written, after the makers' own."""

import json

import pytest
import safetensors.torch
import torch

from draftmill.drafters.warm_start import warm_start
from draftmill.errors import DrafterFormatError
from draftmill.target.weights import read_embedding, read_head
from tests.support.models import target_of
from tests.support.saved import drafter_of

PLAIN = {"fc_norm": False, "norm_output": False, "rope": {"rope_type": "default", "rope_theta": 10_000.0}}
NULLS = dict.fromkeys(("rope_scaling", "attention_bias", "mlp_bias", "pretraining_tp", "rope_theta"))
MULTIMODAL_ROPE = {"type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True}
OPTIMIZERS_SECTION = {"eagle_aux_hidden_state_layer_ids": [1, 4, 3], "use_aux_hidden_state": True}
OPTIMIZERS_SECTION |= {"use_mtp_layernorm": None, "next_layer_regular": True, "parallel_draft_heads_num_layers": 1}


@pytest.fixture(scope="module")
def target(tiny_model):
    return target_of(tiny_model)


def shipped(folder, model, config, tensors):
    sizes = {name: getattr(model.config, name) for name in ("hidden_size", "intermediate_size", "head_dim")}
    sizes |= {"num_attention_heads": model.config.num_heads, "num_key_value_heads": model.config.num_kv_heads}
    sizes |= {"vocab_size": 320, "draft_vocab_size": model.config.draft_vocab_size, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **sizes, **config}))
    safetensors.torch.save_file(
        {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors"
    )
    return str(folder)


def assert_same_weights(start, target, expected):
    loaded = start.load(target).state_dict()
    assert loaded.keys() == expected.keys()
    assert all(torch.equal(loaded[name], each.to(loaded[name].dtype)) for name, each in expected.items())


def test_eagles_own_calls_itself_a_llama(tmp_path, target):
    model = drafter_of(**PLAIN)
    weights = {name: w.half() if w.is_floating_point() else w for name, w in model.state_dict().items()}
    start = warm_start(shipped(tmp_path, model, {"architectures": ["LlamaForCausalLM"]}, weights), target)
    assert (start.family, start.config.layers) == ("eagle3", [2, 4, 5])
    assert_same_weights(start, target, weights)


def test_a_real_llama_is_still_refused(tiny_model, target):
    with pytest.raises(DrafterFormatError, match="its architecture is LlamaForCausalLM"):
        warm_start(str(tiny_model), target)


@pytest.mark.parametrize("rope", [None, MULTIMODAL_ROPE])
def test_angelslims_keeps_the_targets_tie_flag_and_the_export_clears_it(generated, tmp_path, target, rope):
    model = drafter_of(**PLAIN)
    weights = {name: w.float() if w.is_floating_point() else w for name, w in model.state_dict().items()}
    config = {"architectures": ["Eagle3LlamaForCausalLM"], "tie_word_embeddings": True, "rope_scaling": rope}
    folder = shipped(tmp_path, model, config, weights | {"embed_tokens.weight": read_embedding(target)})
    assert_same_weights(warm_start(folder, target), target, weights)

    stages = generated.stages(f"training.init={folder}")
    export = stages.drafter.family.export(stages.drafter.config, weights, target, "sglang", [1, 3, 4])
    assert export.config["tie_word_embeddings"] is False


def test_model_optimizers_shares_the_targets_head_and_may_list_layers_in_any_order(tmp_path, target):
    model = drafter_of(**PLAIN, draft_vocab_size=320)
    own = {name: w.float() for name, w in model.state_dict().items() if name not in ("lm_head.weight", "d2t", "t2d")}
    config = {"architectures": ["LlamaForCausalLMEagle3"], "eagle_config": OPTIMIZERS_SECTION, **NULLS}
    renamed = {name.replace("midlayer.", "layers.0."): each for name, each in own.items()}
    start = warm_start(shipped(tmp_path, model, config, renamed), target)
    assert start.config.layers == [2, 4, 5]
    maps = {"d2t": torch.zeros(320), "t2d": torch.ones(320)}
    assert_same_weights(start, target, own | maps | {"lm_head.weight": read_head(target)})

    with pytest.raises(DrafterFormatError, match="it has tie_word_embeddings, and the target has not"):
        warm_start(shipped(tmp_path, model, config | {"tie_word_embeddings": True}, renamed), target)
