from contextlib import nullcontext

import numpy as np
import pytest
import torch

from draftmill.drafters import Acceptance, Draft, speculate
from draftmill.engines import GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.recipe import EngineSettings
from tests.support.models import target_of

PROMPT = [0, 2, 40, 41, 42]


class Cheat:
    """Knows the answer, and gets the first `right` tokens of each draft right."""

    layers = ()

    def __init__(self, answer, right):
        self.answer, self.right = answer, right

    def session(self):
        return nullcontext(self)

    def propose(self, tokens, aux, length):
        ahead = (self.answer[len(tokens) - len(PROMPT) :] + [5] * length)[:length]
        return Draft([token if i < self.right else (token + 1) % 300 for i, token in enumerate(ahead)])


@pytest.fixture(scope="module")
def engine(tiny_model):
    return TransformersEngine(target_of(tiny_model), EngineSettings(), torch.device("cpu"))


@pytest.fixture(scope="module")
def answer(engine):
    (plain,) = engine.generate([[GenerationRequest("a", np.array(PROMPT), 13)]], Sampling())
    assert plain.finish_reason == "length"
    return plain.output_ids


@pytest.mark.parametrize(("right", "steps"), [(0, 12), (1, 6), (2, 4), (3, 3)])
def test_the_output_is_plain_decodings_whatever_is_drafted(engine, answer, right, steps):
    output, acceptance = speculate(
        engine.verifier(()), Cheat(answer, right), PROMPT, max_new_tokens=13, stop_token_ids=(), draft_length=3
    )
    assert output == answer
    assert (acceptance.steps, acceptance.tau) == (steps, right + 1)


def test_a_stop_token_inside_an_accepted_draft_ends_the_output(engine, answer):
    output, _ = speculate(
        engine.verifier(()), Cheat(answer, 3), PROMPT, max_new_tokens=13, stop_token_ids=[answer[2]], draft_length=3
    )
    assert output == answer[: answer.index(answer[2]) + 1]


def test_a_position_counts_only_when_it_is_reached():
    acceptance = Acceptance(3)
    for matched, produced in [(3, 4), (0, 1), (1, 2), (1, 1)]:  # The last step ends the output on its first draft.
        acceptance.record_step(matched, produced, context=1)
    assert acceptance.tau == 2
    assert acceptance.summary()["by_position"] == [3 / 4, 1 / 2, 1]
