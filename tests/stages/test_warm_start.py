"""Other people's drafters, and our export for vLLM."""

import codecs
import json
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

from draftmill.drafters.eagle3 import formats as sglang_format
from draftmill.drafters.eagle3 import formats as vllm_format
from draftmill.drafters.eagle3.formats import LAYER_IDS, decode_config, layer_ids
from draftmill.drafters.stored import load_exported, load_trained
from draftmill.drafters.warm_start import warm_start
from draftmill.errors import DrafterFormatError, RecipeError
from draftmill.stages.export import export
from draftmill.target.weights import read_embedding, read_head
from tests.support.eagle3 import AS_SPECULATORS, MLA, assert_same_logits, our_logits, random_sample
from tests.support.models import TINY, TINY_DEEPSEEK, save_tiny_model, target_of
from tests.support.peers import scramble, specforge_logits, speculators_logits
from tests.support.saved import VOCABULARY, YARN, drafter_of, save_drafter
from tests.support.training import contents, trained

STEPS = 3

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flash_attn is not found")]


@pytest.fixture(scope="module")
def target(tiny_model):
    return target_of(tiny_model)


def loaded(folder, target):
    return warm_start(str(folder), target).load(target)


def assert_agree(model, target, peer, logits_of):
    sample = random_sample(model.config, 9, 30)
    with torch.no_grad():
        assert_same_logits(
            our_logits(model, read_embedding(target), sample, STEPS), logits_of(peer, sample, STEPS), sample
        )


@pytest.mark.parametrize(
    ("changes", "layers"),
    [({}, [2, 4, 5]), ({"fc_norm": True, "rope_parameters": YARN, "eagle_config": {LAYER_IDS: [0, 2, 5]}}, [1, 3, 6])],
    ids=["plain", "yarn"],
)
def test_specforges_drafter_gives_its_logits(tmp_path, target, changes, layers):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    config = LlamaConfig(**TINY | {"num_hidden_layers": 1, "intermediate_size": 96}, draft_vocab_size=100, **changes)
    peer = scramble(LlamaForCausalLMEagle3(config, attention_backend="sdpa"))
    peer.embed_tokens.weight.data.copy_(read_embedding(target))
    peer.d2t.copy_(VOCABULARY - torch.arange(100))
    peer.t2d.fill_(False)[VOCABULARY] = True
    peer.save_pretrained(tmp_path, max_shard_size="100kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1

    model = loaded(tmp_path, target)
    assert (model.config.layers, model.target_ids(torch.arange(100)).tolist()) == (layers, VOCABULARY.tolist())
    assert_agree(model, target, peer, specforge_logits)


def new_speculator(target, arch="llama", vocabulary=VOCABULARY, **options):
    """By the functions that its training script calls."""
    from speculators.models.eagle3 import Eagle3DraftModel
    from speculators.train.cli import create_transformer_layer_config

    config = create_transformer_layer_config(target.model, 1, arch, "silu", sliding_window=7, full_attention_indices=[])
    t2d = torch.zeros(320, dtype=torch.bool).index_fill_(0, vocabulary, True)
    options |= {"verifier_name_or_path": target.model, "draft_vocab_size": len(vocabulary), "ttt_steps": STEPS}
    options |= {"target_layer_ids": [1, 3, 6], "draft_attn_impl": "eager"}
    return scramble(
        Eagle3DraftModel.from_training_args(config, t2d, vocabulary - torch.arange(len(vocabulary)), **options)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
        {"norm_before_residual": False, "fc_norm": True, "vocabulary": torch.arange(320)},
    ],
    ids=["its defaults", "whole vocabulary"],
)
def test_speculators_drafter_gives_its_logits(tmp_path, target, options):
    peer = new_speculator(target, **options)
    peer.save_pretrained(tmp_path)
    model = loaded(tmp_path, target)
    assert (model.config.layers, model.config.window) == ([1, 3, 6], 7)
    assert_agree(model, target, peer, speculators_logits)


def test_its_qwen3_layer_is_refused(tmp_path, target):
    new_speculator(target, "qwen3", norm_before_residual=False).save_pretrained(tmp_path)
    with pytest.raises(DrafterFormatError, match="model_type: qwen3"):
        loaded(tmp_path, target)


@pytest.mark.parametrize(
    "changes", [{"rope": YARN}, AS_SPECULATORS, {"draft_vocab_size": 320}], ids=lambda c: next(iter(c))
)
def test_speculators_loads_our_export_for_vllm(generated, target, changes):
    from speculators import SpeculatorModel

    folder = save_drafter(generated.folder / "start", model := drafter_of(**changes), target, "vllm")
    stages = generated.stages(f"training.init={folder}", "training.epochs=0", "export.engine=vllm")
    exported = export(stages.store, target, trained(stages), stages.recipe.export)
    config = SpeculatorModel.config_class.from_pretrained(exported.uri)
    config.transformer_layer_config._attn_implementation = "eager"
    peer = SpeculatorModel.from_pretrained(exported.uri, config=config)

    assert peer.target_layer_ids == [1, 2, 3]
    assert_agree(model, target, peer, speculators_logits)
    assert load_exported(stages.drafter.family, exported, stages.target).config == model.config
    assert "vllm serve" in Path(exported.uri, "README.md").read_text()


@pytest.mark.parametrize(
    ("prefix", "ids"), [("midlayer.", [1, 3, 5]), ("layers.0.", [2, 4, 6])], ids=["own", "for vLLM"]
)
def test_torchspecs_layouts_of_an_mla_drafter(tmp_path, prefix, ids):
    """As its converter writes them: transformers 4's keys, the embedding, and no map for a whole vocabulary."""
    target = target_of(save_tiny_model(tmp_path / "target", TINY_DEEPSEEK))
    model = drafter_of(mla=MLA, rope=YARN, num_kv_heads=4, draft_vocab_size=320, fc_norm=False, norm_output=False)
    scaling = {key: value for key, value in YARN.items() if not key.startswith("rope")}
    config = {
        "architectures": ["Eagle3DeepseekV2ForCausalLM"],
        "model_type": "kimi_k2",
        **{"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4},
        **{**MLA, "v_head_dim": 16, "rms_norm_eps": 1e-5, "vocab_size": 320, "draft_vocab_size": 320},
        **{"rope_theta": 1e4, "rope_scaling": {"type": "yarn", **scaling}, "_torchspec_version": "0.1.0"},
        "eagle_config": {LAYER_IDS: ids, "use_last_layernorm": True, "use_mtp_layernorm": False},
    }
    weights = {name.replace("midlayer.", prefix): weight for name, weight in model.named_parameters()}
    safetensors.torch.save_file(
        weights | {"embed_tokens.weight": read_embedding(target).bfloat16()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_bytes(codecs.BOM_UTF8 + json.dumps(config).encode())

    ours = loaded(tmp_path, target)
    assert ours.config == replace(model.config, layers=[2, 4, 6], context_length=2048)
    torch.testing.assert_close(ours.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({}, {"mask_hidden": torch.zeros(3)}, "unknown tensors: mask_hidden"),
        ({}, {"midlayer.hidden_norm.weight": None}, "missing tensors: midlayer.hidden_norm.weight"),
        ({}, {"d2t": None}, "missing tensors: d2t"),
        ({}, {"d2t": torch.zeros(100, dtype=torch.long)}, "d2t and t2d name different tokens"),
        ({}, {"d2t": torch.full((100,), 300)}, "d2t does not hold offsets"),
        ({}, {"norm.weight": torch.full((64,), torch.nan)}, "norm.weight has values that are not finite"),
        ({}, {"norm.weight": torch.ones(64, dtype=torch.int8)}, "norm.weight is torch.int8"),
        ({}, {"model.norm.weight": torch.ones(64)}, "under two names"),
        ({}, {"embed_tokens.weight": torch.ones(320, 64)}, "embed_tokens.weight is not the target's"),
        ({"fc_norm": False}, {}, "unknown tensors: fc_norm.0.weight"),
        ({"intermediate_size": 2**24}, {}, r"and the config asks for \[.*16777216"),
        ({"hidden_size": 32}, {}, "its hidden_size is 32, and the target's 64"),
        ({"hidden_size": "wide"}, {}, "hidden_size: input should be a valid integer"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers: 2"),
        ({"target_hidden_size": 128}, {}, "target_hidden_size: 128"),
        ({"architectures": ["Qwen3ForCausalLM"]}, {}, "its architecture is Qwen3ForCausalLM,"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, {}, "rope is of type dynamic"),
        ({"rope_scaling": YARN | {"truncate": False}}, {}, "truncate: False"),
        ({"rope_scaling": YARN | {"mscale": None}}, {}, "only one of mscale and mscale_all_dim"),
        ({"eagle_config": {LAYER_IDS: [1, 2, 7]}}, {}, r"reads layers \[2, 3, 8\]"),
        ({"eagle_config": {LAYER_IDS: [1, 2, 3, 4]}}, {}, "not three layers"),
        ({"eagle_config": {"use_last_layernorm": False}}, {}, "use_last_layernorm: False"),
    ],
)
def test_what_cannot_be_reproduced_is_named_before_any_work(project, target, config, tensors, cause):
    folder = save_drafter(project.folder / "start", drafter_of(), target, config=config, tensors=tensors)
    with pytest.raises(RecipeError, match=f"^training.init: .*start: .*{cause}"):
        project.stages(f"training.init={folder}")
    assert not project.store.exists()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"model.safetensors": None, "pytorch_model.bin": b"x"}, "pickled weights are never loaded"),
        ({"model.safetensors": b"version https://git-lfs"}, "model.safetensors is damaged"),
        ({"model.safetensors": None, "model.safetensors.index.json": b'{"weight_map": {"a": "../b"}}'}, "beside it"),
        ({"config.json": b"[1"}, "config.json can't be read as JSON"),
        ({"config.json": None}, "no folder with a config.json"),
    ],
)
def test_so_is_a_damaged_folder(tmp_path, target, files, cause):
    save_drafter(tmp_path, drafter_of(), target)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data) if data else (tmp_path / name).unlink()
    with pytest.raises(DrafterFormatError, match=cause):
        loaded(tmp_path, target)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["yarn", "llama", "", "x"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*YARN, LAYER_IDS, "type", "model_type"]), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(st.data(), st.booleans())
def test_any_value_in_a_config_is_read_or_refused(target, data, for_vllm):
    config = drafter_of(rope=YARN).config
    saved = (
        vllm_format.vllm_config(config, target, config.layers, 3)
        if for_vllm
        else sglang_format.sglang_config(config, [0, 1, 2], "float32")
    )
    assert decode_config(saved, config.layers) == config
    saved[data.draw(st.sampled_from(sorted(saved)))] = data.draw(JSON)
    try:
        layer_ids(saved)
        assert decode_config(saved, config.layers).hidden_size >= 1
    except DrafterFormatError:
        pass


def test_layers_on_which_the_engines_disagree_are_refused_and_so_is_a_url(tmp_path, target):
    model = drafter_of(layers=[1, 3, 6])
    assert loaded(save_drafter(tmp_path, model, target, config={LAYER_IDS: [1, 3, 6]}), target).config == model.config
    with pytest.raises(DrafterFormatError, match=r"SGLang would read layers \[1, 3, 6\] .* vLLM \[0, 2, 5\]"):
        loaded(save_drafter(tmp_path, model, target, config={LAYER_IDS: [0, 2, 5]}), target)
    with pytest.raises(DrafterFormatError, match="copy the drafter to a folder"):
        loaded("s3://bucket/export/abc", target)


def test_keys_that_the_saved_drafter_overrules_are_named(generated, target):
    folder = save_drafter(generated.folder / "start", drafter_of(fc_norm=False), target)
    notes = generated.stages(
        f"training={{init: {folder}, fc_norm: true, attention_width: 2}}"
    ).drafter.warm_start_notes(None)
    assert [note.split()[0] for note in notes] == ["training.fc_norm", "training.attention_width"]


def test_a_state_loss_takes_the_saved_heads_scale(generated, target):
    model, keys = drafter_of(), (f"training.init={generated.folder / 'start'}", "training.epochs=1")

    def first_loss(*more):
        save_drafter(generated.folder / "start", model, target)
        return contents(trained(generated.stages(*keys, "training.state_loss=1", *more)))["history"]["loss"][0]

    model.lm_head.weight.data.normal_()
    with pytest.raises(RecipeError, match="it needs a head like the target's"):
        first_loss()
    model.lm_head.weight.data.copy_(read_head(target)[model.t2d])
    plain = first_loss("training.unroll_steps=1")
    model.lm_head.weight.data *= (gains := torch.linspace(1, 4, 64))
    model.norm.weight.data /= gains
    assert first_loss("training.unroll_steps=1") == pytest.approx(plain, rel=1e-4)


def test_a_hub_id_is_pinned_to_its_commit(hub, target, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    save_drafter(hub.folder / "owner/drafter", model := drafter_of(), target)
    start = warm_start("owner/drafter", target)
    assert start == warm_start(f"owner/drafter@{hub.commit('owner/drafter')}", target)
    assert start.revision == hub.commit("owner/drafter")
    torch.testing.assert_close(start.load(target).state_dict(), model.state_dict())
    for wrong in ("owner/gone", "owner/drafter@v9", "not an id"):
        with pytest.raises(DrafterFormatError, match="can't be read as a folder, or from the hub"):
            warm_start(wrong, target)


def test_a_warm_start_keeps_the_saved_layers_and_vocabulary_and_follows_its_weights(generated, target):
    folder = save_drafter(generated.folder / "start", model := drafter_of(layers=[1, 3, 6]), target)
    keys = f"training.init={folder}", "extraction.layers=[2, 4, 5]", "training.learning_rate=1e-6"
    ours = load_trained(first := trained(stages := generated.stages(*keys)))
    assert (stages.sample_set().layers, ours.config) == ([1, 3, 6], model.config)
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), atol=1e-4, rtol=0)
    assert not torch.equal(ours.fc.weight, model.fc.weight)

    assert trained(generated.stages(*keys[1:], f"training.init={folder.rename(folder.with_name('moved'))}")).cached
    save_drafter(folder, model, target, tensors={"norm.weight": torch.ones(64)})
    assert trained(generated.stages(*keys)).path != first.path


@pytest.mark.parametrize(
    ("changes", "engine", "cause"),
    [
        (AS_SPECULATORS, "sglang", "SGLang would ignore the drafter's norm_before_residual and window; set it to vllm"),
        (
            {"mla": MLA, "fc_norm": False, "norm_before_fc": True},
            "vllm",
            "vLLM would ignore .*norm_before_fc; so would",
        ),
    ],
)
def test_an_option_that_the_engine_would_ignore_is_refused(generated, target, changes, engine, cause):
    folder = save_drafter(generated.folder / "start", drafter_of(**changes), target, "vllm")
    with pytest.raises(RecipeError, match=f"export.engine: {cause}"):
        generated.stages(f"training.init={folder}", f"export.engine={engine}")
