"""A block drafter's step, where no peer can be the oracle."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from draftmill.drafters.block.attention import tiles_of
from draftmill.drafters.block.batch import Blocks, pack
from draftmill.drafters.block.initialise import choose_mask_token
from draftmill.drafters.family import TrainingSetup
from draftmill.drafters.registry import family_named
from draftmill.nn.projection import Fp8BackwardHead
from draftmill.runtime.devices import default_device
from draftmill.samples.sources import StoredStates, read_copies
from draftmill.store.states import SampleStates
from draftmill.target.weights import read_embedding, read_head
from tests.support.block import (
    CPU,
    KINDS,
    LAYERS,
    drafter_of,
    loss_and_gradients,
    random_model,
    states_of,
    trainable_of,
)
from tests.support.eagle3 import random_sample
from tests.support.models import target_of
from tests.support.training import planned

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def target(tiny_model):
    return target_of(tiny_model)


def ragged_samples(config):
    return [random_sample(config, *lengths) for lengths in [(5, 9, 0), (1, 2, 1), (7, 40, 2), (3, 4, 3)]]


def assert_near(ours, expected, tolerance):
    assert ours[0].item() == pytest.approx(expected[0].item(), rel=tolerance / 5)
    for name, gradient in expected[1].items():
        assert (ours[1][name].cpu() - gradient).norm() < tolerance * gradient.norm(), name


@pytest.mark.parametrize(("window", "causal"), [(None, False), (None, True), (6, True), (2, False)])
def test_a_row_sees_its_samples_past_and_its_block_within_the_window(window, causal):
    starts, ends, rows = [0, 0, 0, 12, 12], [1, 2, 11, 15, 30], 4
    blocks = Blocks(torch.zeros(5, 1), torch.tensor(starts), torch.tensor(ends), torch.tensor(ends), rows)
    (tile,) = tiles_of(blocks, rows, window, causal, 5)
    keys = [
        *((None, key) for key in range(31)[tile.context]),
        *((b, ends[b] + r) for b in range(5) for r in range(rows)),
    ]
    for index, mask in enumerate(tile.mask(torch.float32)):
        block, place = index // rows, ends[index // rows] + index % rows
        own = [(block, key) for key in range(ends[block], place + 1 if causal else ends[block] + rows)]
        visible = [*((None, key) for key in range(starts[block], ends[block])), *own]
        expected = [key for key in visible if not window or key[1] > place - window]
        assert [key for key, bias in zip(keys, mask, strict=True) if bias == 0] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_how_samples_are_batched_changes_neither_anchors_nor_noise(target, kind):
    model, tensors = (
        random_model(kind, target),
        {"aux_noise": torch.full([256], 0.3), "state_metric": torch.eye(64) / 64},
    )
    a, b, c, d = ragged_samples(model.config)

    def run(batches, step):
        return loss_and_gradients(trainable_of(copy.deepcopy(model), target, tensors, anchors=5), batches, step)

    together = run([[a, b, c, d]], 3)
    assert_near(run([[d], [c, a], [b]], 3), together, 1e-5)
    assert run([[a, b, c, d]], 4)[0].item() != pytest.approx(together[0].item(), rel=1e-4)


def test_recomputing_a_long_contexts_attention_changes_no_gradient(target, monkeypatch):
    model = random_model("dspark", target)
    batches = [ragged_samples(model.config)]
    saved = loss_and_gradients(trainable_of(copy.deepcopy(model), target), batches)
    monkeypatch.setattr("draftmill.drafters.block.attention.MOST_SAVED_KEYS", 0)
    assert_near(loss_and_gradients(trainable_of(model, target), batches), saved, 1e-6)


def test_fp8_training_scores_drafts_with_the_head_that_is_served(target):
    weights = trainable_of(random_model("dflash", target), target, fp8=True).weights
    states = torch.randn(16, target.shape.hidden_size)
    assert torch.equal(weights.head(states), weights.teacher_logits(states))


def test_the_heads_fp8_gradient_is_near_even_if_its_rows_share_a_large_part():
    torch.manual_seed(0)
    head = torch.randn(256, 64) + 5 * torch.randn(64)
    d_logits = (3 * torch.randn(40, 256)).softmax(-1) - (3 * torch.randn(40, 256)).softmax(-1)
    found, exact = Fp8BackwardHead([head], torch.float32).backward(d_logits, ()), d_logits @ head
    assert 0 < (found - exact).norm() < 0.08 * exact.norm()


def test_drawn_anchors_give_the_loss_of_all_anchors_on_average(target):
    model = random_model("dflash", target, depth=1)
    batches = [ragged_samples(model.config)]
    few = trainable_of(model, target, anchors=6)
    mean = np.mean([loss_and_gradients(few, batches, step)[0].item() for step in range(25)])
    assert mean == pytest.approx(loss_and_gradients(trainable_of(model, target), batches)[0].item(), rel=0.03)


@pytest.mark.parametrize("loss", ["cross_entropy", "lk_log"])
def test_dspark_takes_other_losses_a_capped_teacher_and_a_state_loss(target, loss):
    target = replace(target, shape=replace(target.shape, logit_cap=1.5))
    model = random_model("dspark", target)
    sample, markov = random_sample(model.config, 4, 12), model.markov_head
    expected, states = 0, states_of(model, target, sample)
    for anchor, step in ((anchor, step) for anchor in range(11) for step in range(7) if anchor + step < 11):
        state, final = states[anchor, step], sample.final[anchor + step + 1]
        previous = markov.markov_w1(sample.token_ids[4 + anchor + step])
        q = (read_head(target) @ state + markov.markov_w2(previous)).softmax(0)
        p = (1.5 * (read_head(target) @ final / 1.5).tanh() / 0.5).softmax(0)
        accepted, confidence = (
            torch.minimum(p, q).sum(),
            model.confidence_head.proj(torch.cat([state, previous])).sigmoid(),
        )
        row = -(p * q.log()).sum() if loss == "cross_entropy" else -accepted.log()
        row = (
            row
            + (state - final).square().mean()
            - accepted * confidence.log()
            - (1 - accepted) * (1 - confidence).log()
        )
        expected += row * (-torch.arange(7) / 4).softmax(0)[step] / 11
    keys = {"loss": loss, "teacher_temperature": 0.5, "draft_weights": "decay"}
    trainable = trainable_of(model, target, {"state_metric": torch.eye(64) / 64}, **keys)
    assert loss_and_gradients(trainable, [[sample]])[0].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("kind", ["dspark", "dflash"])
def test_by_default_a_draft_weighs_what_it_and_the_rest_of_its_block_are_expected_to_add(target, kind, monkeypatch):
    monkeypatch.setattr("draftmill.drafters.block.model.WorkingWeights.chunk_rows", 20)
    model = random_model(kind, target, confidence_inputs=0)
    sample, head = random_sample(model.config, 4, 12), read_head(target)
    plain = trainable_of(copy.deepcopy(model), target).weights
    plain.allocate_gradients()
    batch = pack([sample], plain.embedding, CPU)
    ((blocks, _),) = batch.groups(torch.arange(11), 7)
    states = plain.backbone.run(plain.backbone.read_context(batch.aux, batch.positions), blocks).view(11, 7, -1)
    expected = 0
    for anchor in range(11):
        x, final = states[anchor, : 11 - anchor], sample.final[anchor + 1 :][:7]
        q = plain.scores(x @ head.T, x, sample.token_ids[4 + anchor :][: len(x)]).softmax(1)
        p = (final @ head.T).softmax(1)
        chances = (0.3 + 0.7 * torch.minimum(p, q).sum(1)).tolist()
        for step in range(len(x)):
            stake = sum(np.prod(chances[: last + 1]) for last in range(step, len(x)))
            expected += -(p[step] * q[step].log()).sum() * stake / 7 / 11
    expected.backward()
    gradients = {name: weight.grad for name, weight in plain.model.named_parameters()}
    assert_near(loss_and_gradients(trainable_of(model, target), [[sample]]), (expected, gradients), 1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fp8", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["fp8", "bf16"])
def test_in_low_precision_the_step_is_within_its_error(target, kind, fp8):
    model = random_model(kind, target, depth=1)
    batches = [ragged_samples(model.config)]
    narrow = loss_and_gradients(trainable_of(copy.deepcopy(model), target, device=default_device(), fp8=fp8), batches)
    exact = loss_and_gradients(trainable_of(model, target), batches)
    assert narrow[0].item() != exact[0].item()
    assert_near(narrow, exact, 0.4 if fp8 else 0.15)


def test_the_mask_token_is_one_that_never_occurs_and_whose_row_is_not_empty():
    embedding = torch.ones(8, 4)
    embedding[7] = 1e-21
    assert choose_mask_token(embedding, [np.array([0, 6, 6]), np.array([5, 1])]) == 4


def test_on_gemma_only_dspark_reads_the_scaled_embedding_which_vllm_would_not(target):
    gemma = replace(target, architecture="Gemma4ForCausalLM")
    for kind, scale in (("dspark", 8), ("dflash", 1)):
        family, model = family_named(kind), random_model(kind, target)
        model.config = family.for_target(model.config, gemma)
        torch.testing.assert_close(drafter_of(model, gemma).weights.embedding, scale * read_embedding(target))
        assert bool(family.ignored_options(model.config, "vllm")) == (kind == "dspark")


def fitted(target, kind, samples, **keys):
    family, settings = family_named(kind), planned(kind, target, **keys).settled
    config = family.configure(settings, target.shape, LAYERS)
    setup = TrainingSetup(
        config, family.hyperparameters(settings, target.shape, config), family.frozen_tensors(config, target, [], None)
    )
    return family.trainable(replace(setup, tensors=setup.tensors | family.fit(setup, samples)), CPU)


def test_fitted_first_weights_draft_before_any_training(generated, target):
    stages = generated.stages("drafters=dspark", f"extraction.layers={LAYERS}")
    samples = read_copies(StoredStates(), stages.sample_set().split(0.2)[0])

    def tau(kind, initialisation):
        counts = fitted(target, kind, samples, initialisation=initialisation).replay(samples, 7)
        return sum(each.tokens for each in counts) / sum(each.steps for each in counts)

    assert min(tau("dspark", "lookup"), tau("dflash", "lookup")) > 1.4 * tau("dspark", "head")


def test_look_up_heads_draft_what_followed_earlier_in_the_context(target):
    """Each sample repeats a phrase of its own, so only its context can tell what comes next. The head is not tied."""
    torch.manual_seed(0)
    shape = replace(target.shape, hidden_size=192, num_heads=3, num_kv_heads=3, head_dim=64, vocab_size=60)
    family, embedding, head = family_named("dspark"), 0.1 * torch.randn(60, 192), torch.randn(60, 192)

    def repeating(name):
        tokens = torch.randperm(59)[:9].repeat(6)
        aux = torch.cat([embedding[tokens], embedding[tokens.roll(1)]], dim=1)[:-1]
        return SampleStates(str(name), 18, tokens, aux, head[tokens[18:]])

    seen, unseen = [repeating(n) for n in range(80)], [repeating(n) for n in range(10)]

    def accepted(depth):
        settings = planned("dspark", replace(target, shape=shape), depth=depth).settled
        config, tensors = family.configure(settings, shape, [1, 3]), {"embedding": embedding, "head": head}
        setup = TrainingSetup(config, family.hyperparameters(settings, shape, config), tensors | {"mask_token": 59})
        trainable = family.trainable(replace(setup, tensors=setup.tensors | family.fit(setup, seen)), CPU)
        counts = trainable.replay(unseen, 1)
        return sum(each.tokens for each in counts) / sum(each.steps for each in counts) - 1

    assert accepted(1) < 0.1 < 0.6 < accepted(2)


@pytest.mark.parametrize("depth", [1, 3])
def test_the_fits_of_one_drafted_token_are_finite(target, depth):
    sample = random_sample(random_model("dspark", target).config, 3, 2)
    loss, gradients = loss_and_gradients(fitted(target, "dspark", [sample], depth=depth), [[sample]])
    assert all(each.isfinite().all() for each in (loss, *gradients.values()))


def test_a_draft_counts_as_far_as_a_sources_text_before_it_is_the_targets_choice(target):
    model, head = random_model("dflash", target), read_head(target).float()
    sample = random_sample(model.config, 5, 9)
    sample = replace(sample, final=1000 * sample.final)  # The teacher is sure of each choice.
    chosen = (sample.final @ head.T).argmax(-1)

    def run(output, source_texts):
        text = replace(sample, token_ids=torch.cat([sample.token_ids[:5], output]))
        keys = {"draft_weights": "decay", "state_loss": 0, "source_texts": source_texts}
        return loss_and_gradients(trainable_of(copy.deepcopy(model), target, **keys), [[text]])

    assert_near(run(chosen, {sample.sample_id}), run(chosen, ()), 1e-5)
    # Where every token leaves the choice, only each block's first draft counts.
    other = (sample.final @ head.T).argmin(-1)
    first_share = (-torch.arange(7) / 4).softmax(0)[0]
    states = states_of(model, target, replace(sample, token_ids=torch.cat([sample.token_ids[:5], other])))
    expected = first_share * torch.nn.functional.cross_entropy(states[:, 0] @ head.T, chosen[1:])
    assert run(other, {sample.sample_id})[0].item() == pytest.approx(expected.item(), rel=1e-3)
