"""A longest-suffix drafter, replayed: what repetition alone is worth on a dataset."""

from collections.abc import Iterable, Sequence

from draftmill.drafters.acceptance import Acceptance

ORDERS = (8, 5, 3, 2, 1)
MAX_CORPUS_TOKENS = 250_000

Table = dict[tuple[int, ...], int]


class SuffixBaseline:
    """Guesses the token that last followed the longest known suffix, in the request itself or else in the corpus."""

    def __init__(self, corpus: Iterable[Sequence[int]]) -> None:
        self._corpus: Table = {}
        room = MAX_CORPUS_TOKENS
        for tokens in corpus:
            _learn(self._corpus, tokens, 1, min(len(tokens), room))
            if (room := room - len(tokens)) <= 0:
                break

    def replay(self, tokens: Sequence[int], prompt_length: int, draft_length: int) -> Acceptance:
        acceptance = Acceptance(draft_length, samples=1)
        own: Table = {}
        learnt, known = 1, prompt_length + 1  # The first output token comes from the prefill.
        while known < len(tokens):
            _learn(own, tokens, learnt, known)
            matched, most = 0, min(draft_length, len(tokens) - known)
            while matched < most and self._guess(own, tokens, known + matched) == tokens[known + matched]:
                matched += 1
            produced = min(matched + 1, len(tokens) - known)
            acceptance.record_step(matched, produced, context=known)
            learnt, known = known, known + produced
        return acceptance

    def _guess(self, own: Table, tokens: Sequence[int], end: int) -> int | None:
        suffixes = (tuple(tokens[end - order : end]) for order in ORDERS if order <= end)
        return next((table[suffix] for suffix in suffixes for table in (own, self._corpus) if suffix in table), None)


def _learn(table: Table, tokens: Sequence[int], start: int, end: int) -> None:
    for position in range(start, end):
        for order in ORDERS:
            if order <= position:
                table[tuple(tokens[position - order : position])] = tokens[position]
