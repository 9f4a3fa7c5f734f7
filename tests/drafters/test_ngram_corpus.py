import importlib.util
import json

import numba
import numpy as np
import psutil
import pytest

from draftmill.drafters.ngram.automaton import SuffixAutomaton
from draftmill.drafters.ngram.compiling import pack
from draftmill.drafters.ngram.corpus import NgramCorpus
from draftmill.drafters.ngram.matching import Matcher
from draftmill.drafters.ngram.sglang_format import ExternalCorpus, external_corpus
from draftmill.drafters.ngram.trees import TOKEN
from draftmill.drafters.ngram.trie import Trie
from tests.support.ngram import PlainCorpus, sample_set_of


def drafted(corpus, tail, total_len=None):
    return corpus.batch_get(["a"], [tail], [total_len or len(tail)]).paths(0)


def test_a_tree_comes_with_its_parents_mask_and_padding():
    corpus = NgramCorpus(draft_tokens=5)
    corpus.batch_put([[1, 2, 3], [1, 4]])
    trees = corpus.batch_match([[1], [7]])
    assert trees.tokens.tolist() == [[1, 4, 2, 3, 0], [7, 0, 0, 0, 0]]
    assert trees.parents.tolist() == [[-1, 0, 0, 2, 0], [-1, 0, 0, 0, 0]]
    assert trees.sizes.tolist() == [4, 1]
    assert [np.flatnonzero(row).tolist() for row in trees.mask[0]] == [[0], [0, 1], [0, 2], [0, 2, 3], [0, 4]]


@pytest.mark.parametrize(("match_type", "first"), [("BFS", 3), ("PROB", 2)])
def test_recency_and_frequency_choose_differently(match_type, first):
    corpus = NgramCorpus(draft_tokens=2, match_type=match_type)
    corpus.batch_put([[1, 2], [1, 2], [1, 3]])
    assert drafted(corpus, [1]) == [(first,)]


def test_a_suffix_that_was_missing_is_found_once_it_is_inserted():
    corpus = NgramCorpus(draft_tokens=2)
    assert drafted(corpus, [1, 2]) == []
    corpus.batch_put([[1, 2, 3, 4], [2, 8], [3, 9]])
    assert drafted(corpus, [1, 2]) == [(3,)]

    corpus.reset()
    assert drafted(corpus, [1, 2]) == []
    corpus.batch_put([[1, 2, 3, 4], [3, 9]])
    assert drafted(corpus, [1, 2, 3]) == [(4,)]


def test_an_anchor_whose_node_now_holds_other_text_is_not_followed():
    corpus = NgramCorpus(max_depth=3, capacity=7)
    corpus.batch_put([[1, 2, 3]])
    assert drafted(corpus, [1]) == [(2,), (2, 3)]
    for first in range(10, 20):
        corpus.batch_put([[first, 2, 9]] * 2)
        assert drafted(corpus, [1]) == []


def follow(matcher, tail, total_len):
    return matcher.follow(["a"], *pack([tail], "tails"), np.array([total_len]))[0]


def test_the_epoch_alone_makes_anchors_stale():
    trie = Trie(100, 4, ranked=0)
    matcher = Matcher(trie)
    trie.insert(*pack([[1, 2]], "lists"))
    assert follow(matcher, [1], 1).any()
    trie.clear()
    trie.insert(*pack([[5, 6]], "lists"))  # The same rows, at the same versions.
    assert not follow(matcher, [1], 1).any()


def test_anchors_advance_without_walking_again_from_the_root():
    trie = Trie(100, 5, ranked=0)
    matcher = Matcher(trie)
    trie.insert(*pack([[1, 2, 3, 4]], "lists"))
    follow(matcher, [1, 2], 2)
    trie.nodes[1, TOKEN] = 99  # Row 1 is the n-gram (1,). Only an anchor can now reach what is below it.
    assert np.count_nonzero(follow(matcher, [1, 2, 3], 3)) == 3
    assert np.count_nonzero(matcher.match(*pack([[1, 2, 3]], "tails"))) == 2


def test_eviction_follows_inserts_and_not_matches():
    corpus = NgramCorpus(max_depth=2, capacity=9)
    corpus.batch_put([[1, 2], [3, 4], [1, 2]])
    assert drafted(corpus, [3]) == [(4,)]
    corpus.batch_put([[5, 6]])
    assert corpus.batch_match([[1], [3], [5]]).sizes.tolist() == [2, 1, 2]


@pytest.mark.parametrize("breadth", [1, 2, 5])
def test_the_most_frequent_of_many_children_are_drafted_while_others_are_evicted(breadth):
    settings = {"max_depth": 2, "max_breadth": breadth, "draft_tokens": 6, "match_type": "PROB", "capacity": 50}
    corpus, plain = sample_set_of(settings), PlainCorpus(settings)
    for token in np.random.default_rng(breadth).integers(1, 60, 1500).tolist():
        corpus.batch_put([[0, token]])
        plain.put([0, token])
        assert drafted(corpus, [0]) == plain.paths([0])
    assert plain.evictions > 1000


def test_state_is_dropped_when_a_request_ends_and_on_reset():
    corpus = NgramCorpus(external=SuffixAutomaton([[7, 8]]), external_budget=1)
    corpus.batch_put([[7, 9]])
    corpus.batch_get(range(100), [[7]] * 100, [1] * 100)
    corpus.erase_match_state([*range(40), "unknown"])
    assert corpus.open_requests == 60
    corpus.reset()
    assert (corpus.open_requests, len(corpus)) == (0, 0)
    assert drafted(corpus, [7]) == [(8,)]


def test_any_sequence_of_integers_will_do_and_so_will_an_empty_batch():
    corpus = NgramCorpus()
    corpus.batch_put([np.array([1, 2]), (), range(2, 4)])
    corpus.batch_put([])
    assert corpus.batch_get([0, 1], np.array([[1], [2]]), np.array([1, 5])).tokens[:, 1].tolist() == [2, 3]
    assert corpus.batch_get([], [], []).mask.shape == corpus.batch_match([]).mask.shape == (0, 8, 8)


def test_a_corpus_takes_memory_only_as_it_fills():
    NgramCorpus().batch_put([[1]])
    before = psutil.Process().memory_info().rss
    corpora = [NgramCorpus() for _ in range(5)]
    for corpus in corpora:
        corpus.batch_put([range(500)])
    assert psutil.Process().memory_info().rss - before < 100e6  # Full, they would take 2 GB.


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_depth": 1}, "max_depth must be an integer from 2"),
        ({"max_depth": 2.5}, "max_depth must be an integer"),
        ({"min_breadth": 0}, "min_breadth must be an integer from 1"),
        ({"min_breadth": 11}, "max_breadth .* from 11 .*at least min_breadth"),
        ({"draft_tokens": 0}, "draft_tokens must be an integer from 1"),
        ({"match_type": "bfs"}, "match_type must be 'BFS' or 'PROB', not 'bfs'"),
        ({"capacity": 18}, "capacity .* from 19 .*room for the root"),
        ({"capacity": 2**31}, "capacity .* to 2147483647"),
        ({"external_budget": -1}, "external_budget must be an integer from 0"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        NgramCorpus(**settings)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("batch_put", ([[1, 2], [], [-1]],), r"token_lists\[2\] holds -1"),
        ("batch_put", ([[1, 2], [2**31]],), r"token_lists\[1\] .* from 0 to 2147483647"),
        ("batch_put", ([np.array([2**32 + 1])],), r"token_lists\[0\] .* from 0 to 2147483647"),
        ("batch_put", ([[1.5]],), r"token_lists\[0\] is not a list of token ids"),
        ("batch_put", ([1, 2],), r"token_lists\[0\] is not a list of token ids"),
        ("batch_match", ([[1], []],), r"batch_tokens\[1\] is empty"),
        ("batch_match", (iter([[1], []]),), r"batch_tokens\[1\] is empty"),
        ("batch_match", ([[-5]],), r"batch_tokens\[0\] holds -5"),
        ("batch_get", (["a"], [[]], [0]), r"batch_tokens\[0\] is empty"),
        ("batch_get", (["a", "b"], [[1]], [1, 1]), "equally long, not 2, 1 and 2"),
        ("batch_get", (["a", "b", "b"], [[1]] * 3, [1] * 3), "'b' more than once"),
        ("batch_get", (["a"], [[1, 2]], [1]), r"total_lens\[0\] is 1, which is less than"),
        ("batch_get", (["a"], [[1]], [2**63]), "total_lens must hold 64-bit integers"),
        ("erase_match_state", ("request",), "a list of ids, not the string 'request'"),
    ],
)
def test_a_bad_call_names_its_fault_and_changes_nothing(method, arguments, message):
    corpus = NgramCorpus()
    with pytest.raises(ValueError, match=message):
        getattr(corpus, method)(*arguments)
    assert (len(corpus), corpus.open_requests) == (0, 0)


@pytest.mark.parametrize("writable", ["package", "user", "neither"])
def test_kernels_are_cached_where_they_can_be_and_run_anyway(tmp_path, monkeypatch, writable):
    for name in ("package", "user"):
        (tmp_path / name).mkdir()
    # A file in a folder's place stops root too, which permissions would not.
    if writable != "package":
        (tmp_path / "package" / "__pycache__").touch()
    if writable != "user":
        (tmp_path / "user" / "cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user" / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    file = tmp_path / "package" / "doubling.py"
    file.write_text("from draftmill.drafters.ngram.compiling import kernel\n@kernel\ndef double(x): return 2 * x\n")
    spec = importlib.util.spec_from_file_location("doubling", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.double(21) == 42
    cached_in = [index.relative_to(tmp_path).parts[0] for index in tmp_path.rglob("*.nbi")]
    assert cached_in == ([] if writable == "neither" else [writable])


def utf8(text):
    """Like a real tokenizer, it refuses a lone surrogate."""
    return list(text.encode())


@pytest.mark.parametrize(("limit", "kept", "tokens"), [(8, 3, 8), (7, 2, 6), (6, 2, 6), (5, 1, 2)])
def test_the_export_counts_a_separator_between_documents(limit, kept, tokens):
    export = external_corpus(["", "ab", "far too long to fit", "cde", "", "f"], utf8, limit)
    texts = ["ab", "cde", "f"][:kept]
    assert export == ExternalCorpus("".join(f'"{t}"\n' for t in texts).encode(), [utf8(t) for t in texts], tokens)
    assert SuffixAutomaton(export.documents).tokens == tokens


def test_the_export_gives_the_ids_of_odd_text_as_it_will_be_read():
    export = external_corpus(["a\u2028b\x85\r\n", "\ud83d", "\ud83d\ude00", " "], utf8, 100)
    read = [json.loads(line) for line in export.jsonl.decode().splitlines()]
    assert read == ["a\u2028b\x85\r\n", "\ufffd", "\U0001f600", " "]
    assert export.documents == [utf8(text) for text in read]


def test_the_export_may_be_empty_but_its_limit_must_be_positive():
    assert external_corpus([""], utf8, 5) == ExternalCorpus(b"", [], 0)
    with pytest.raises(ValueError, match="max_tokens must be positive"):
        external_corpus(["a"], utf8, 0)
