"""The block drafters' maths and checkpoints, beside SpecForge's and speculators'."""

import json

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F
from transformers import Qwen3Config

from draftmill.drafters.warm_start import warm_start
from draftmill.target.weights import read_embedding, read_final_norm, read_head
from tests.support.block import (
    LAYERS,
    MASK_TOKEN,
    drafter_of,
    loss_and_gradients,
    random_model,
    save,
    scrambled,
    states_of,
    trainable_of,
)
from tests.support.eagle3 import random_sample
from tests.support.models import target_of
from tests.support.saved import VOCABULARY, YARN

pytestmark = pytest.mark.filterwarnings("ignore:flash_attn is not found")

DECAY = (-torch.arange(7) / 4).exp()


@pytest.fixture(scope="module")
def target(tiny_model):
    return target_of(tiny_model)


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that short samples cross the edges of groups, tiles and chunks."""
    monkeypatch.setattr("draftmill.drafters.block.batch.GROUP_ROWS", 120)
    monkeypatch.setattr("draftmill.drafters.block.attention.TILE_BLOCKS", 5)
    monkeypatch.setattr("draftmill.drafters.block.model.WorkingWeights.chunk_rows", 50)


def as_the_peers_take(sample):
    """Token ids, aux states, the loss mask and final states, each with a row for every token."""
    final = F.pad(sample.final, (0, 0, sample.prompt_length - 1, 1))
    is_output = torch.arange(len(sample.token_ids)) >= sample.prompt_length
    return sample.token_ids, F.pad(sample.aux, (0, 0, 0, 1)), is_output.float(), final


def assert_same_gradients(ours, peer, scale):
    theirs = {name: weight.grad for name, weight in peer.named_parameters() if weight.requires_grad}
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        assert (ours[name] * scale - gradient).norm() < 1e-4 * gradient.norm(), name


def specforge_drafter(folder):
    from specforge.modeling.draft.dspark import DSparkDraftModel

    config = Qwen3Config.from_dict(json.loads((folder / "config.json").read_text()))
    config._attn_implementation = "sdpa"
    peer = DSparkDraftModel(config)
    peer.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    return peer


@pytest.mark.parametrize("changes", [{}, {"rope": YARN, "num_kv_heads": 4}], ids=["plain", "yarn"])
def test_dsparks_loss_and_gradients_are_specforges(tmp_path, target, changes):
    from specforge.algorithms.common.dflash_family_model import OnlineDSparkModel

    model = random_model("dspark", target, **changes)
    samples = [random_sample(model.config, *lengths) for lengths in [(9, 30, 0), (1, 2, 1), (20, 5, 2)]]
    peer, head = specforge_drafter(save(tmp_path, model, target)), nn.Linear(64, 320, bias=False).requires_grad_(False)
    head.weight.copy_(read_head(target))
    embedding = nn.Embedding.from_pretrained(read_embedding(target))
    online = OnlineDSparkModel(peer, head, embedding, MASK_TOKEN, 7, "sdpa", 512, loss_decay_gamma=4)
    padded = (nn.utils.rnn.pad_sequence(each, True) for each in zip(*map(as_the_peers_take, samples), strict=True))
    expected = online(*padded)[0]
    expected.backward()

    published = trainable_of(model, target, draft_weights="decay", loss="l1_blend", anchors=512)
    loss, gradients = loss_and_gradients(published, [samples])
    # It divides by the weights of the drafts that have a label. We count those past a sample's end too.
    labels_left = [left for sample in samples for left in range(1, len(sample.final))]
    scale = len(labels_left) * DECAY.sum() / sum(DECAY[:left].sum() for left in labels_left)
    assert (loss * scale).item() == pytest.approx(expected.item(), abs=1e-4)
    assert_same_gradients(gradients, peer, scale)


def test_specforges_checkpoint_is_read(tmp_path, target):
    model = random_model("dspark", target)
    specforge_drafter(save(tmp_path / "ours", model, target)).save_pretrained(tmp_path / "theirs")
    start = warm_start(str(tmp_path / "theirs"), target)
    assert (start.family, start.config) == ("dspark", model.config)
    torch.testing.assert_close(start.load(target).state_dict(), model.state_dict())


def speculators_drafter(kind, target, folder, vocabulary=None, **options):
    """By the functions that its training script calls. Also gives what we read from its checkpoint."""
    from speculators.model import SpeculatorModel
    from speculators.train.cli import create_transformer_layer_config

    # Its window is measured from the anchor, unlike an engine's, so this one is too long to matter.
    config = create_transformer_layer_config(target.model, 2, "qwen3", "silu", 100, full_attention_indices=[1])
    maps = [None, None]
    if vocabulary is not None:
        maps = torch.zeros(320, dtype=torch.bool).index_fill_(0, vocabulary, True), vocabulary - torch.arange(100)
    options |= {"verifier_name_or_path": target.model, "draft_vocab_size": 320 if vocabulary is None else 100}
    options |= {"target_layer_ids": LAYERS, "mask_token_id": MASK_TOKEN, "draft_attn_impl": "eager"}
    peer = scrambled(SpeculatorModel.registry[kind].from_training_args(config, *maps, **options))
    peer.save_pretrained(folder)
    start = warm_start(str(folder), target)
    assert (start.family, start.config.layers) == (kind, LAYERS)
    return peer, start.load(target)


def as_speculators_takes(sample, target):
    """It norms the final state itself."""
    ids, aux, mask, final = (each[None] for each in as_the_peers_take(sample))
    return aux, ids, mask, final / read_final_norm(target), torch.zeros_like(ids)


def normed_sample(config, target):
    sample = random_sample(config, 9, 30)
    sample.final.copy_(F.rms_norm(sample.final, [64], read_final_norm(target)))
    return sample


@pytest.mark.parametrize(
    ("kind", "options", "drafts"),
    [
        ("dflash2", {}, 7),
        ("dflash", {"block_size": 5}, 4),
        ("dspark", {"vocabulary": VOCABULARY}, 8),
        ("dspark", {"sample_from_anchor": False}, 7),
    ],
    ids=["dflash2", "dflash", "dspark with a draft vocabulary", "dspark with a silent anchor"],
)
@torch.no_grad()
def test_states_and_logits_are_speculators(tmp_path, target, kind, options, drafts):
    peer, model = speculators_drafter(kind, target, tmp_path, **options)
    assert model.config.drafts == drafts
    sample = normed_sample(model.config, target)
    anchors = len(sample.final) - peer.block_size  # It leaves out the last ones.
    theirs = peer._backbone_forward(*as_speculators_takes(sample, target), max_anchors=anchors)
    expected, logits = (each[0].unflatten(0, (anchors, -1))[:, -drafts:] for each in theirs[:2])
    states = states_of(model, target, sample)[:anchors]
    torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)

    if kind == "dspark":
        previous = sample.token_ids[9:].unfold(0, drafts, 1)[:anchors]
        logits = logits + peer.markov_head.block_bias(prev_token_ids=previous, hidden_states=expected)
        weights, states = drafter_of(model, target).weights, states.flatten(0, 1)
        scores = weights.scores(weights.head(states), states, previous.flatten())
        torch.testing.assert_close(scores, logits.flatten(0, 1), atol=1e-4, rtol=0)
    # Our export of it reads back as the same drafter.
    again = warm_start(str(save(tmp_path / "ours", model, target, "vllm")), target)
    assert again.config == model.config
    torch.testing.assert_close(again.load(target).state_dict(), model.state_dict())


def test_dflash2s_gradients_are_speculators(tmp_path, target, monkeypatch):
    from speculators.losses import resolve_loss_config

    peer, model = speculators_drafter("dflash2", target, tmp_path)
    sample, anchors = normed_sample(model.config, target), 22
    losses = {
        "loss_config": resolve_loss_config("kl_div", "eager"),
        "tv_loss_fn": resolve_loss_config("tv", "eager")["tv"][0],
    }
    peer(*as_speculators_takes(sample, target), max_anchors=anchors, **losses)[1].backward()

    monkeypatch.setattr(
        "draftmill.drafters.block.training._draw_anchors", lambda *_: (torch.arange(anchors), torch.ones(29))
    )
    _, gradients = loss_and_gradients(trainable_of(model, target, draft_weights="decay"), [[sample]])
    assert_same_gradients(gradients, peer, 29 * DECAY.sum() / (anchors * 7))  # It divides by the number of drafts.
