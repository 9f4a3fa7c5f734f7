import pytest
import torch

from draftmill.drafters.eagle3.drafting import Eagle3Drafter
from draftmill.drafters.eagle3.initialise import start_lookup_heads
from draftmill.store.states import SampleStates
from tests.support.eagle3 import random_drafter

CPU = torch.device("cpu")
SHAPE = {"hidden_size": 192, "vocab_size": 300, "draft_vocab_size": 300, "head_dim": 64, "num_heads": 6}


def repeating(meanings, seed):
    """Twelve random tokens, twice. A state is a function of its token, so only looking back can predict the next."""
    tokens = torch.randperm(300, generator=torch.Generator().manual_seed(seed))[:12].repeat(2)
    return SampleStates(str(seed), 12, tokens, meanings[tokens[:-1]], torch.zeros(12, 192))


@pytest.mark.parametrize("kv_heads", [2, 6])
def test_with_no_training_they_copy_what_followed_before_also_to_an_untied_head(kv_heads):
    rope = {"rope_type": "default", "rope_theta": 1e5}
    model, embedding, head = random_drafter(**SHAPE, num_kv_heads=kv_heads, rope=rope)
    model, meanings = type(model)(model.config), embedding @ torch.randn(192, 3 * 192)
    model.initialise(torch.arange(300), embedding @ torch.linalg.qr(head[:192]).Q, seed=0)

    def accuracy():
        counts = Eagle3Drafter(model, embedding, CPU).replay([repeating(meanings, 1000 + n) for n in range(20)], 1)
        return sum(each.accepted[0] for each in counts) / sum(each.reached[0] for each in counts)

    assert accuracy() < 0.05
    start_lookup_heads(model, [repeating(meanings, seed) for seed in range(200)], embedding, 0, CPU)
    assert accuracy() > 0.3


def test_too_few_samples_to_fit_give_finite_weights():
    model, embedding, _ = random_drafter(**SHAPE | {"draft_vocab_size": 2, "head_dim": 256})
    start_lookup_heads(model, [repeating(torch.ones(300, 3 * 192), 0)], embedding, 0, CPU)
    assert all(weight.isfinite().all() for weight in model.parameters())
