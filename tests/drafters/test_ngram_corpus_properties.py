import numpy as np
import pytest

from tests.support.ngram import PlainCorpus, replay, sample_set_of, scenario

pytestmark = pytest.mark.slow


def assert_well_formed(trees, tails, width):
    assert trees.tokens.shape == trees.parents.shape == (len(tails), width)
    for row, tail in enumerate(tails):
        tokens, parents, size = trees.tokens[row].tolist(), trees.parents[row].tolist(), trees.sizes[row]
        assert (tokens[0], parents[0]) == (tail[-1], -1)
        assert tokens[size:] == parents[size:] == [0] * (width - size)
        mask = np.eye(width, dtype=bool)
        for node in range(1, width):
            assert 0 <= parents[node] < node
            mask[node] |= mask[parents[node]]
        assert np.array_equal(trees.mask[row], mask)


@pytest.mark.parametrize("external", [False, True], ids=["trie", "merged"])
@pytest.mark.parametrize("evicting", [False, True], ids=["roomy", "evicting"])
@pytest.mark.parametrize("match_type", ["BFS", "PROB"])
def test_stateful_and_stateless_drafts_equal_brute_force(match_type, evicting, external):
    drafted = evictions = 0
    for seed in range(30 if evicting and not external else 8):
        settings, documents, operations = scenario(seed, match_type, evicting=evicting, external=external)
        corpus, plain, open_requests = sample_set_of(settings, documents), PlainCorpus(settings, documents), set()
        for kind, arguments, trees in replay(corpus, operations):
            if kind == "put":
                for tokens in arguments[0]:
                    plain.put(tokens)
            elif kind == "erase":
                open_requests -= set(arguments[0])
            elif kind == "reset":
                plain.grams.clear()
                open_requests.clear()
            else:
                names, tails, _ = arguments
                open_requests |= set(names)
                stateless = corpus.batch_match(tails)
                for row, tail in enumerate(tails):
                    assert trees.paths(row) == stateless.paths(row) == plain.paths(tail), f"seed {seed}"
                assert_well_formed(trees, tails, settings["draft_tokens"])
                drafted += (trees.sizes - 1).sum()
            assert len(corpus) == len(plain.grams) < settings["capacity"]
            assert corpus.open_requests == len(open_requests)
        evictions += plain.evictions
    assert drafted > 1000
    assert bool(evictions) == evicting


@pytest.mark.parametrize("match_type", ["BFS", "PROB"])
def test_stateful_equals_stateless_over_long_runs(match_type):
    for seed in range(100, 130):
        settings, _, operations = scenario(seed, match_type, evicting=True, external=False, steps=300)
        corpus = sample_set_of(settings)
        for kind, arguments, trees in replay(corpus, operations):
            if kind == "get":
                stateless = corpus.batch_match(arguments[1])
                assert trees.tokens.tolist() == stateless.tokens.tolist(), f"seed {seed}"
                assert trees.parents.tolist() == stateless.parents.tolist(), f"seed {seed}"
