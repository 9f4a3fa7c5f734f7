"""The corpus that SGLang's NGRAM algorithm drafts from. See docs/reference/ngram-corpus.md."""

from array import array
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral
from typing import Literal

import numpy as np

from draftmill.drafters.ngram import trees
from draftmill.drafters.ngram.automaton import BY_FREQUENCY, BY_RECENCY, SuffixAutomaton
from draftmill.drafters.ngram.compiling import INT32_MAX, Int32s, Int64s, pack
from draftmill.drafters.ngram.matching import Matcher
from draftmill.drafters.ngram.trees import DraftTrees
from draftmill.drafters.ngram.trie import CHILD, Trie

__all__ = ["DraftTrees", "MatchType", "NgramCorpus"]

MatchType = Literal["BFS", "PROB"]


class NgramCorpus:
    """Each argument means what SGLang's flag does, so `draft_tokens` and `capacity` count the root.

    A bad argument raises ValueError and changes nothing. One thread at a time may use a corpus.
    """

    def __init__(
        self,
        *,
        max_depth: int = 18,
        min_breadth: int = 1,
        max_breadth: int = 10,
        draft_tokens: int = 8,
        match_type: MatchType = "BFS",
        capacity: int = 10_000_000,
        external: SuffixAutomaton | None = None,
        external_budget: int = 0,
    ) -> None:
        if match_type not in ("BFS", "PROB"):
            raise ValueError(f"match_type must be 'BFS' or 'PROB', not {match_type!r}")
        max_depth = _within("max_depth", max_depth, 2)
        capacity = _within("capacity", capacity, max_depth + 1, why="room for the root and max_depth nodes")
        self._min_breadth = _within("min_breadth", min_breadth, 1)
        self._max_breadth = _within("max_breadth", max_breadth, min_breadth, why="at least min_breadth")
        self._draft_tokens = _within("draft_tokens", draft_tokens, 1)
        self._external_budget = _within("external_budget", external_budget, 0)
        if external is None:
            self._external_budget = 0  # As in SGLang, the trie then has the whole budget.
        else:
            _within("external_budget", external_budget, 1, draft_tokens - 1, why="a share of draft_tokens - 1")
        self._external = external
        self._by_frequency = match_type == "PROB"
        self._trie = Trie(capacity, max_depth, ranked=self._max_breadth if self._by_frequency else 0)
        self._matcher = Matcher(self._trie)
        self._scratch = trees.scratch_space(self._draft_tokens, self._max_breadth)

    def __len__(self) -> int:
        """Counts the n-grams in the trie: its nodes without the root, so fewer than `capacity`."""
        return len(self._trie)

    @property
    def open_requests(self) -> int:
        """Counts the requests that have a match state."""
        return len(self._matcher)

    def batch_put(self, token_lists: Iterable[Sequence[int]]) -> None:
        """Learns every n-gram of each list, up to `max_depth` tokens. The next match sees them."""
        self._trie.insert(*pack(token_lists, "token_lists"))

    def batch_get(
        self, req_ids: Sequence[Hashable], batch_tokens: Sequence[Sequence[int]], total_lens: Sequence[int]
    ) -> DraftTrees:
        """Drafts from each request's last `max_depth` tokens, given its whole length. Equals `batch_match`."""
        if not len(req_ids) == len(batch_tokens) == len(total_lens):
            counts = f"{len(req_ids)}, {len(batch_tokens)} and {len(total_lens)}"
            raise ValueError(f"req_ids, batch_tokens and total_lens must be equally long, not {counts}")
        if len(set(req_ids)) < len(req_ids):
            raise ValueError(f"req_ids holds {Counter(req_ids).most_common(1)[0][0]!r} more than once")
        ids, offsets = _pack_tails(batch_tokens)
        starts = self._matcher.follow(req_ids, ids, offsets, _pack_lengths(total_lens, offsets))
        return self._draft(starts, ids, offsets)

    def batch_match(self, batch_tokens: Sequence[Sequence[int]]) -> DraftTrees:
        """Drafts with no match state."""
        ids, offsets = _pack_tails(batch_tokens)
        return self._draft(self._matcher.match(ids, offsets), ids, offsets)

    def erase_match_state(self, req_ids: Iterable[Hashable]) -> None:
        """Forgets requests that have ended. An id with no state is ignored."""
        if isinstance(req_ids, str):
            raise ValueError(f"req_ids must be a list of ids, not the string {req_ids!r}")
        self._matcher.forget(req_ids)

    def reset(self) -> None:
        """Empties the trie and drops every match state. The external corpus stays."""
        self._trie.clear()
        self._matcher.forget_all()

    def _draft(self, starts: Int32s, ids: Int32s, offsets: Int64s) -> DraftTrees:
        width = self._draft_tokens
        tokens, parents, sizes = self._grow(self._trie.nodes, CHILD, starts, width - self._external_budget)
        if self._external is not None:
            order = BY_FREQUENCY if self._by_frequency else BY_RECENCY
            starts = self._external.match(ids, offsets, self._trie.max_depth, order)
            external_trees = self._grow(self._external.edges, order, starts, 1 + self._external_budget)
            trees.merge(tokens, parents, sizes, *external_trees)
        mask = np.zeros((len(starts), width, width), np.bool_)
        trees.finish(ids, offsets, tokens, parents, mask)
        return DraftTrees(tokens, parents, sizes, mask)

    def _grow(self, edges: Int32s, order: int, starts: Int32s, limit: int) -> tuple[Int64s, Int64s, Int64s]:
        """Tokens, parents and sizes of trees with at most `limit` nodes."""
        shape = (len(starts), self._draft_tokens)
        grown = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.ones(len(starts), np.int64)
        if self._by_frequency:
            trees.grow_by_frequency(edges, order, starts, self._max_breadth, limit, self._scratch, *grown)
        else:
            breadths = self._min_breadth, self._max_breadth
            trees.grow_by_recency(edges, order, starts, *breadths, limit, self._scratch, *grown)
        return grown


def _within(name: str, value: object, least: int, most: int = INT32_MAX, why: str = "") -> int:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        reason = f" ({why})" if why else ""
        raise ValueError(f"{name} must be an integer from {least} to {most}{reason}, not {value!r}")
    return int(value)


def _pack_tails(batch_tokens: Sequence[Sequence[int]]) -> tuple[Int32s, Int64s]:
    ids, offsets = pack(batch_tokens, "batch_tokens")
    empty = offsets[1:] == offsets[:-1]
    if np.count_nonzero(empty):
        raise ValueError(f"batch_tokens[{empty.argmax()}] is empty, but a draft needs a last token to follow")
    return ids, offsets


def _pack_lengths(total_lens: Sequence[int], offsets: Int64s) -> Int64s:
    try:
        lengths = np.frombuffer(array("q", total_lens), np.int64)
    except (OverflowError, TypeError) as error:
        raise ValueError(f"total_lens must hold 64-bit integers ({error})") from None
    too_short = lengths < offsets[1:] - offsets[:-1]
    if np.count_nonzero(too_short):
        row = too_short.argmax()
        raise ValueError(f"total_lens[{row}] is {lengths[row]}, which is less than the length of its tail")
    return lengths
