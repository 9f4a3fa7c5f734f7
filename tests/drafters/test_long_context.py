"""Batches that are read as one long conversation."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftmill.drafters.block.batch import pack as pack_blocks
from draftmill.drafters.block.model import WorkingWeights as BlockWeights
from draftmill.drafters.eagle3.attention import choose_kernel
from draftmill.drafters.eagle3.batch import as_one_conversation
from draftmill.drafters.eagle3.batch import pack as pack_rows
from draftmill.nn.long_context import stretched_positions
from draftmill.store.states import SampleStates
from tests.support.block import random_model
from tests.support.models import target_of
from tests.support.training import contents, trained

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
SAMPLES = st.lists(st.tuples(st.integers(0, 300), st.integers(1, 300)), min_size=1, max_size=12)


@given(SAMPLES, st.integers(1, 300_000), st.integers(0, 1000))
def test_positions_rise_within_the_context_and_never_jump_inside_an_answer(lengths, context_length, step):
    rows, answers = [prompt + answer for prompt, answer in lengths], [answer for _, answer in lengths]
    positions = stretched_positions(rows, answers, context_length, 1, [0, step])
    assert positions.diff().ge(1).all()
    assert 0 <= positions[0] <= positions[-1] < max(context_length, sum(rows))
    for own, answer in zip(positions.split(rows), answers, strict=True):
        assert own[-answer:].diff().eq(1).all()
    assert torch.equal(positions, stretched_positions(rows, answers, context_length, 1, [0, step]))


def test_that_share_of_batches_is_stretched_over_short_and_long_spans():
    drawn = [stretched_positions([200] * 5, [150] * 5, 64_000, 0.25, [0, step]) for step in range(800)]
    spans = [int(positions[-1]) for positions in drawn if positions is not None]
    assert len(spans) == pytest.approx(200, abs=35)
    assert np.histogram(spans, [900, 4000, 16_000, 64_000])[0].min() > 40


def sample(name, prompt, output, width, hidden):
    tokens = torch.randint(50, (prompt + output,))
    return SampleStates(name, prompt, tokens, torch.randn(prompt + output - 1, width), torch.randn(output, hidden))


def test_eagle3s_joined_attention_is_causal_attention_over_the_whole_batch():
    torch.manual_seed(0)
    batch = pack_rows([sample("a", 4, 6, 6, 2), sample("b", 7, 3, 6, 2)], torch.randn(50, 2), CPU)
    batch = as_one_conversation(batch, torch.arange(len(batch.aux)))
    q = torch.randn(len(batch.supervised), 4, 8, requires_grad=True)
    k, v = (torch.randn(len(batch.aux), 2, 8, requires_grad=True) for _ in range(2))
    sees = torch.arange(len(k)) <= batch.supervised[:, None]
    by_head = (each.transpose(0, 1) for each in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, sees, enable_gqa=True).transpose(0, 1)
    d_out, kernel = torch.randn_like(expected), choose_kernel(q, batch.packing)
    with torch.no_grad():
        out, lse = kernel.forward(q, k, v)
        gradients = kernel.backward(d_out, q, k, v, out, lse)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (q, k, v), d_out))


def test_a_joined_block_drafts_as_if_the_earlier_sample_began_its_prompt(tiny_model):
    model = random_model("dflash2", target_of(tiny_model))
    hidden, width = model.config.hidden_size, model.fc.in_features
    table = torch.randn(model.config.vocab_size, hidden)
    backbone = BlockWeights(model, table, table, None, CPU).backbone
    first, second = sample("a", 4, 6, width, hidden), sample("b", 7, 5, width, hidden)

    def last_drafts(batch):
        ((blocks, _),) = batch.groups(torch.arange(len(batch.spans))[-4:], 3)
        return backbone.run(backbone.read_context(batch.aux, batch.positions), blocks)

    tokens, aux = torch.cat([first.token_ids[:-2], second.token_ids]), torch.cat([first.aux[:-1], second.aux])
    as_one = pack_blocks([replace(second, prompt_length=15, token_ids=tokens, aux=aux)], table, CPU)
    apart = pack_blocks([first, second], table, CPU)
    # Rope sees only distances, so a shift of all positions must change nothing.
    joined = apart.as_one_conversation(torch.arange(len(apart.aux)) + 100)
    torch.testing.assert_close(last_drafts(joined), last_drafts(as_one), atol=1e-3, rtol=1e-3)
    assert not torch.allclose(last_drafts(apart), last_drafts(as_one), atol=1e-2)


@pytest.mark.parametrize("family", ["eagle3", "dflash"])
def test_the_key_reaches_the_weights(generated, family):
    keys = f"drafters={family}", "training.epochs=1"
    plain, stretched = (trained(generated.stages(*keys, f"training.long_context={share}")) for share in (0, 1))
    assert not torch.equal(contents(plain)["model"]["fc.weight"], contents(stretched)["model"]["fc.weight"])
