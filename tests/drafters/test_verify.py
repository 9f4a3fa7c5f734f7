from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MistralConfig, Qwen3Config

from draftmill.drafters import Acceptance, Draft, speculate
from draftmill.drafters.ngram.automaton import SuffixAutomaton
from draftmill.drafters.ngram.drafter import NgramConfig, NgramDrafter
from draftmill.engines import GenerationRequest, Sampling
from draftmill.engines.embedded import TransformersEngine
from draftmill.recipe import EngineSettings
from tests.support.models import TINY, TINY_DEEPSEEK, save_tiny_model, target_of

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


@pytest.mark.parametrize("family", ["llama", "deepseek", "sliding", "partly sliding"])
@pytest.mark.parametrize("match_type", ["BFS", "PROB"])
def test_ngram_trees_give_plain_greedy_output_in_the_steps_that_the_replay_counts(tmp_path, family, match_type):
    config = {
        "llama": None,
        "deepseek": TINY_DEEPSEEK,
        "sliding": MistralConfig(**TINY, sliding_window=3),
        "partly sliding": Qwen3Config(
            **TINY, head_dim=16, use_sliding_window=True, sliding_window=3, max_window_layers=4
        ),
    }[family]
    engine = TransformersEngine(target_of(save_tiny_model(tmp_path, config)), EngineSettings(), torch.device("cpu"))
    prompts = [[*PROMPT, *range(60, 60 + n)] for n in range(3)]
    requests = [GenerationRequest(str(n), np.array(prompt), 24) for n, prompt in enumerate(prompts)]
    answers = [next(engine.generate([[request]], Sampling())).output_ids for request in requests]
    # Each answer, and later a decoy for each of its tokens, so that the right branch is seldom the first.
    decoys = [[*answer[max(0, n - 3) : n], 7, 8] for answer in answers for n in range(1, len(answer))]
    settings = NgramConfig(10, max_depth=4, match_type=match_type, external_budget=7)
    external = SuffixAutomaton([*answers, *decoys, *decoys])

    drafter, live, kept = NgramDrafter(settings, external), [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        verifier = engine.verifier(())
        verifier.keep = lambda rows, keep=verifier.keep: (kept.append(rows), keep(rows))
        output, acceptance = speculate(
            verifier, drafter, prompt, max_new_tokens=len(answer), stop_token_ids=(), draft_length=9
        )
        assert output == answer
        live.append(acceptance.steps)
    assert any(rows != list(range(len(rows))) for rows in kept)
    assert drafter.corpus.open_requests == 0

    samples = [([*prompt, *answer], len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]
    assert [counts.steps for _, counts in NgramDrafter(settings, external).replay(samples, 1)] == live


def test_each_node_of_a_tree_gets_the_states_of_its_own_path(engine):
    tree, chain = engine.verifier([5]), engine.verifier([5])
    tree.append(PROMPT, 1)
    _, states = tree.append([10, 11, 12, 13, 14], 5, parents=[-1, 0, 0, 1, 2])
    torch.testing.assert_close(states[[0, 2, 4]], chain.append([*PROMPT, 10, 12, 14], 1)[1][-3:])
    tree.keep([0, 2, 4])
    torch.testing.assert_close(tree.append([15], 1), chain.append([15], 1))


def test_the_replay_drafts_from_the_corpus_and_the_prompt_but_never_from_what_is_to_come():
    def tau(tokens, prompt_length, *documents):
        settings = NgramConfig(4, max_breadth=1, external_budget=3 * bool(documents))
        drafter = NgramDrafter(settings, SuffixAutomaton(documents) if documents else None)
        return next(drafter.replay([(tokens, prompt_length)], 1))[1].tau

    assert tau([9, 1, 2, 3, 4, 5], 1, [1, 2, 3, 4, 5]) == 4
    assert tau([1, 2, 3, 4, 5, 1, 2, 3, 4, 5], 5) == 4
    assert tau(list(range(30)), 5) == 1


@given(st.lists(st.lists(st.integers(0, 3), min_size=4, max_size=60), max_size=6), st.integers(2, 6), st.integers(1, 4))
def test_the_replay_counts_every_output_token_but_the_first_once(texts, draft_tokens, concurrency):
    counts = dict(NgramDrafter(NgramConfig(draft_tokens)).replay([(tokens, 2) for tokens in texts], concurrency))
    assert len(counts) == len(texts)
    for index, tokens in enumerate(texts):
        assert counts[index].tokens == counts[index].context_tokens.total() == len(tokens) - 3
        assert 1 <= counts[index].tau <= draft_tokens
