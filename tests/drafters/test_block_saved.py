"""Published block drafters, and those that must be refused."""

import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftmill.drafters.block.formats import decode_config
from draftmill.drafters.registry import family_named
from draftmill.drafters.warm_start import warm_start
from draftmill.errors import DrafterFormatError
from draftmill.target.weights import read_embedding, read_head
from tests.support.block import KINDS, LAYERS, random_model, save, states_of
from tests.support.eagle3 import random_sample
from tests.support.models import target_of


@pytest.fixture(scope="module")
def target(tiny_model):
    return target_of(tiny_model)


@pytest.fixture(scope="module")
def configs(target, tmp_path_factory):
    folders = {kind: save(tmp_path_factory.mktemp(kind), random_model(kind, target), target) for kind in KINDS}
    return {kind: json.loads((folder / "config.json").read_text()) for kind, folder in folders.items()}


def with_tensors(folder, changes):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes()) | changes
    safetensors.torch.save_file({name: w for name, w in tensors.items() if w is not None}, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_both_engines_get_the_same_files_and_they_give_the_trained_states(tmp_path, target, kind):
    model = random_model(kind, target)
    model.aux_scale.uniform_(0.1, 3)
    one, other = (save(tmp_path / backend, model, target, backend) for backend in ("sglang", "vllm"))
    assert all(file.read_bytes() == (other / file.name).read_bytes() for file in one.iterdir())
    sample, loaded = random_sample(model.config, 3, 6), warm_start(str(one), target).load(target)
    torch.testing.assert_close(states_of(loaded, target, sample), states_of(model, target, sample), atol=1e-4, rtol=0)


def test_a_dspark_with_top_level_ids_and_copies_of_the_targets_tables_is_read(tmp_path, target):
    model = random_model("dspark", target)
    save(tmp_path, model, target, dflash_config=None, target_layer_ids=[0, 2, 3, 5], mask_token_id=317)
    tables = {"embed_tokens.weight": read_embedding(target).bfloat16(), "lm_head.weight": read_head(target).bfloat16()}
    loaded = warm_start(with_tensors(tmp_path, tables), target).load(target)
    assert (loaded.config, loaded.config.layers) == (model.config, LAYERS)


def test_sliding_layers_are_causal_unless_the_config_says_otherwise(configs, target):
    saved = configs["dflash"] | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
    for changes, expected in [({}, [(32, True), (None, False)]), ({"is_causal": False}, [(32, False), (None, False)])]:
        config = decode_config(saved | changes, "dflash", target.shape)
        assert [config.visibility(layer) for layer in range(2)] == expected


def test_sglang_is_not_given_a_draft_vocabulary(configs, target):
    config, family = (
        decode_config(configs["dspark"] | {"draft_vocab_size": 100}, "dspark", target.shape),
        family_named("dspark"),
    )
    assert [family.ignored_options(config, backend) for backend in ("sglang", "vllm")] == [["draft_vocab_size"], []]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (
            "dspark",
            {"architectures": ["DFlash2DraftModel"]},
            "of the kind dflash2, and this entry of drafters is dspark",
        ),
        ("dspark", {"dspark_config": {"markov_head_type": "rnn"}}, "markov_head_type: rnn"),
        ("dflash", {"projector_type": "domino"}, "projector_type: domino"),
        ("dflash", {"hidden_size": 128}, "its hidden_size is 128, and the target's 64"),
        ("dflash", {"dflash_config": {"target_layer_ids": [1, 2]}}, "mask_token_id: field required"),
        ("dflash", {"dflash_config": {"mask_token_id": 3}, "num_target_layers": None}, "not layers in rising order"),
        ("dflash", {"dflash_config": {"mask_token_id": 3, "target_layer_ids": [1, 7]}}, "the target has 1 to 7"),
        ("dflash", {"eagle_aux_hidden_state_layer_ids": [2, 3, 4, 5]}, "name different layers"),
        ("dflash", {"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ("dflash2", {"final_logit_softcapping": 30}, "final_logit_softcapping: 30"),
    ],
)
def test_a_config_that_cant_be_reproduced_is_refused(configs, target, kind, changes, message):
    with pytest.raises(DrafterFormatError, match=message):
        decode_config(configs[kind] | changes, kind, target.shape)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.weight": None}, "missing tensors: norm.weight"),
        ({"layers.0.self_attn.sinks": torch.ones(4)}, "unknown tensors: layers.0.self_attn.sinks"),
        ({"lm_head.weight": torch.ones(320, 64)}, "lm_head.weight is not the target's"),
    ],
)
def test_tensors_that_an_engine_would_pass_over_are_refused(tmp_path, target, changes, message):
    folder = with_tensors(save(tmp_path, random_model("dflash", target), target), changes)
    with pytest.raises(DrafterFormatError, match=message):
        warm_start(folder, target).load(target)


def test_a_mask_embedding_of_its_own_is_refused(tmp_path, target):
    (save(tmp_path, random_model("dflash", target), target) / "mask_embedding.pt").touch()
    with pytest.raises(DrafterFormatError, match=r"it has a mask_embedding\.pt"):
        warm_start(str(tmp_path), target).load(target)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)


@given(st.sampled_from(KINDS), st.data(), JSON)
def test_any_value_of_any_key_is_read_or_refused_in_words(configs, target, kind, data, value):
    saved = json.loads(json.dumps(configs[kind]))
    section = data.draw(st.sampled_from([saved, saved["dflash_config"]]))
    section[data.draw(st.sampled_from([*section, "speculators_model_type"]))] = value
    try:
        config = decode_config(saved, kind, target.shape)
    except DrafterFormatError:
        return
    assert (config.hidden_size, config.drafts > 0, config.layers == sorted(config.layers)) == (64, True, True)
