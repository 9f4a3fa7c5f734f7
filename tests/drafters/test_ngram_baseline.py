from hypothesis import given
from hypothesis import strategies as st

from draftmill.drafters.ngram.baseline import SuffixBaseline


def test_it_drafts_from_the_corpus_and_from_the_request_but_never_from_what_is_to_come():
    assert SuffixBaseline([[1, 2, 3, 4, 5]]).replay([9, 1, 2, 3, 4, 5], 1, 3).tau == 4
    assert SuffixBaseline([]).replay([1, 2, 3, 4, 5, 1, 2, 3, 4, 5], 5, 3).tau == 4
    assert SuffixBaseline([]).replay(list(range(30)), 5, 3).tau == 1


@given(st.lists(st.integers(0, 3), min_size=4, max_size=200), st.integers(1, 4))
def test_every_output_token_but_the_first_is_counted_once(tokens, draft_length):
    counts = SuffixBaseline([tokens[::2]]).replay(tokens, 2, draft_length)
    assert counts.tokens == counts.context_tokens.total() == len(tokens) - 3
    assert 1 <= counts.tau <= draft_length + 1
