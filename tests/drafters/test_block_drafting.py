"""Sampled drafts: a session's, block by block, beside the replay's."""

from dataclasses import dataclass, field

import pytest
import torch

from draftmill.drafters.acceptance import walk
from draftmill.drafters.live_loop import Sampler
from draftmill.engines.serving import DraftShape
from draftmill.target.weights import read_head
from tests.support.block import drafter_of, random_model
from tests.support.eagle3 import random_sample
from tests.support.models import target_of

PROMPT, LENGTH, COIN = 5, 3, 0.3


@dataclass(frozen=True)
class Rigged(Sampler):
    """It draws the ids that it is given, and its coin always falls the same way."""

    ids: list[int] = field(default_factory=list)

    def draw(self, weights):
        return torch.tensor([self.ids.pop(0)])

    def uniform(self, *size):
        return torch.full(size, COIN)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dspark", {}),
        ("dspark", {"draft_vocab_size": 250, "window": 4, "sliding_layers": [1]}),
        ("dflash2", {"candidates": 250}),
    ],
    ids=["dspark", "draft vocabulary and window", "dflash2"],
)
def test_the_replay_accepts_what_rejection_sampling_would_of_a_sessions_proposal(tiny_model, kind, changes):
    target, sampler = target_of(tiny_model), Rigged(0.7, lambda logits: (logits / 0.7).softmax(-1), torch.Generator())
    model, head = random_model(kind, target, drafts=LENGTH, **changes), read_head(target)
    model.vocabulary += 320 - len(model.vocabulary)
    drafter, sample = drafter_of(model, target), random_sample(model.config, PROMPT, 40)
    tokens, p = sample.token_ids.tolist(), sampler.distribution(sample.final @ head.T)

    matched = []
    with drafter.drafting(sampler).session() as session:
        for anchor in range(PROMPT, len(tokens) - 1):
            wanted = tokens[anchor + 1 :][:LENGTH]
            sampler.ids[:] = [*model.draft_ids(torch.tensor(wanted)).clamp(min=0).tolist(), 0, 0]
            new_states = sample.aux[anchor - 1 if matched else 0 : anchor]
            q = session.propose(tokens[: anchor + 1], new_states, LENGTH).proposal
            torch.testing.assert_close(q.sum(1), torch.ones(LENGTH))
            stands = [COIN * p[anchor + 1 + k - PROMPT, token] < q[k, token] for k, token in enumerate(wanted)]
            matched.append([*stands, False].index(False))
    assert set(matched) == {0, 1, 2, 3}
    replayed = drafter.replay_shapes(sample, head, sampler)[DraftShape(LENGTH, 1, LENGTH + 1), True]
    assert replayed == walk(matched, PROMPT, LENGTH)
