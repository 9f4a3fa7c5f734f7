import random

import numpy as np
import pytest

from draftmill.drafters.ngram.automaton import SuffixAutomaton
from draftmill.drafters.ngram.corpus import NgramCorpus
from tests.support.ngram import PlainCorpus


def drafted(documents, tail, **settings):
    corpus = NgramCorpus(external=SuffixAutomaton(documents), **{"external_budget": 7} | settings)
    return corpus.batch_match([tail]).paths(0)


@pytest.mark.parametrize("vocabulary", [1, 2, 3, 8])
def test_one_automaton_serves_many_corpora_as_brute_force_does(vocabulary):
    draw = random.Random(vocabulary)
    for _ in range(6):
        documents = [draw.choices(range(vocabulary), k=draw.randint(least, 30)) for least in (0, 1, 0, 0)]
        automaton = SuffixAutomaton(iter(documents))
        edges = automaton.edges.copy()
        for match_type, depth, breadth in [("BFS", 3, 2), ("PROB", 3, 2), ("BFS", 9, 8), ("PROB", 9, 8)]:
            settings = {"match_type": match_type, "max_depth": depth, "max_breadth": breadth}
            settings |= {"draft_tokens": 16, "external_budget": 15}
            text = [token for document in documents for token in document] + draw.choices(range(vocabulary + 1), k=20)
            tails = [text[:end] for end in draw.sample(range(1, len(text) + 1), 12)]
            trees = NgramCorpus(**settings, external=automaton).batch_match(tails)
            plain = PlainCorpus(settings, documents)
            assert [trees.paths(row) for row in range(len(tails))] == [plain.paths(tail) for tail in tails]
        assert np.array_equal(automaton.edges, edges)


@pytest.mark.parametrize("document", [[1] + [2] * 63, [1] + [2] * 62 + [3]], ids=["most states", "most edges"])
def test_the_largest_automata_for_their_length_fit(document):
    assert drafted([document], [2] * 5) == PlainCorpus({"external_budget": 7}, [document]).paths([2] * 5)


def test_neither_a_match_nor_a_draft_crosses_documents():
    documents = [[1, 2], [], [3, 4], [3, 5]]
    assert drafted(documents, [1]) == [(2,)]
    assert drafted(documents, [1, 2]) == []
    assert drafted(documents, [2, 3], external_budget=1) == [(5,)]


def test_a_draft_may_run_past_the_depth():
    assert drafted([range(20)], [3], max_depth=2)[-1] == tuple(range(4, 11))


def test_each_side_keeps_to_its_share_and_common_paths_merge():
    corpus = NgramCorpus(draft_tokens=6, external=SuffixAutomaton([[1, 2, 7, 8, 9]]), external_budget=2)
    assert corpus.batch_match([[1]]).paths(0) == [(2,), (2, 7)]
    corpus.batch_put([[1, 2, 3, 4, 5, 6]])
    assert corpus.batch_match([[1]]).paths(0) == [(2,), (2, 3), (2, 3, 4), (2, 7)]


def test_with_no_external_corpus_the_trie_has_the_whole_budget():
    corpus = NgramCorpus(external_budget=5)
    corpus.batch_put([range(20)])
    assert corpus.batch_match([[1]]).sizes.tolist() == [8]


@pytest.mark.parametrize("budget", [0, 8])
def test_an_external_corpus_needs_a_share_of_the_drafted_nodes(budget):
    with pytest.raises(ValueError, match="external_budget must be an integer from 1 to 7"):
        drafted([[1]], [1], external_budget=budget)


@pytest.mark.parametrize(
    ("documents", "message"), [([], "no tokens"), ([[], []], "no tokens"), ([[1], [-1]], r"documents\[1\] holds -1")]
)
def test_bad_documents_are_refused(documents, message):
    with pytest.raises(ValueError, match=message):
        SuffixAutomaton(documents)
