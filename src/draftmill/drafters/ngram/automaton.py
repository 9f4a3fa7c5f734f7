"""The external corpus: a suffix automaton over fixed documents.

A state stands for the substrings that end at the same set of positions. State 0 is the empty string. Edge 0 is none.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from draftmill.drafters.ngram.compiling import INT32_MAX, Int32s, Int64s, edge_hash, kernel, long_kernel, pack, wide
from draftmill.drafters.ngram.trees import COUNT, TOKEN

# An edge is as `trees` reads it, with a pair of columns for each order, and then its two states.
BY_RECENCY = 2
BY_FREQUENCY = 4
_SOURCE = 6
_TARGET = 7
# A state has its best edges in the same two columns as an edge has. _LINK is the state of its longest other suffix.
_LENGTH = 0
_LINK = 1
_OCCURRENCES = 3
_LAST_END = 5
_SEPARATOR = -1  # Between documents. No tail holds it and no draft follows it.
_MAX_TOKENS = INT32_MAX // 3 - 1  # There are at most three edges and two states for each.


class SuffixAutomaton:
    """It never changes once built, so any number of corpora can share it. A later document is more recent."""

    def __init__(self, documents: Iterable[Sequence[int]]) -> None:
        ids, offsets = pack(documents, "documents")
        if not len(ids):
            raise ValueError("The external corpus has no tokens")
        text = np.insert(ids, np.unique(offsets)[1:-1], _SEPARATOR)
        if len(text) > _MAX_TOKENS:
            raise ValueError(f"The external corpus has {len(text):,} tokens, and at most {_MAX_TOKENS:,} fit")
        self.tokens = len(text)  # Separators included, as SGLang counts.

        states = np.zeros((2 * len(text) + 1, _LAST_END + 1), np.int32)
        edges = np.zeros((3 * len(text) + 1, _TARGET + 1), np.int32)
        self._table = np.zeros(1 << (4 * len(text)).bit_length(), np.int32)  # Edges, by source and token.
        state_count, edge_count = _build(text, states, edges, self._table)
        self._states = states[:state_count]
        self.edges = edges[:edge_count]

        _count_occurrences(self._states, np.argsort(self._states[:, _LENGTH]))
        self._order_edges()

    def match(self, ids: Int32s, offsets: Int64s, max_depth: int, order: int) -> Int32s:
        """Gives the `starts` that trees grow from, for packed tails."""
        starts = np.zeros((len(offsets) - 1, max_depth), np.int32)
        _match(self._states, self.edges, self._table, order, ids, offsets, starts)
        return starts

    def _order_edges(self) -> None:
        states, edges = self._states, self.edges
        edges[:, COUNT] = states[edges[:, _TARGET], _OCCURRENCES]
        _link_siblings(states, edges, BY_RECENCY, np.argsort(states[edges[:, _TARGET], _LAST_END]))
        rank = edges[:, COUNT].astype(np.int64)
        rank <<= 32
        rank -= edges[:, TOKEN]
        _link_siblings(states, edges, BY_FREQUENCY, np.argsort(rank))


@kernel
def _slot(edges: Int32s, table: Int32s, state: int, token: int) -> int:
    """Tells where the table has this edge, or else the empty place where it would go."""
    slot = edge_hash(state, token) & (len(table) - 1)
    while table[slot] and (edges[table[slot], _SOURCE] != state or edges[table[slot], TOKEN] != token):
        slot = (slot + 1) & (len(table) - 1)
    return slot


@kernel
def _add_edge(states: Int32s, edges: Int32s, table: Int32s, edge: int, source: int, token: int, target: int) -> None:
    table[_slot(edges, table, source, token)] = edge
    edges[edge, TOKEN], edges[edge, _SOURCE], edges[edge, _TARGET] = token, source, target
    # Until the edges are ordered, these columns list them as they came.
    edges[edge, BY_RECENCY + 1], states[source, BY_RECENCY] = states[source, BY_RECENCY], edge


@long_kernel
def _build(text: Int32s, states: Int32s, edges: Int32s, table: Int32s) -> tuple[int, int]:
    """Builds by the usual online construction, and gives the numbers of states and of edges."""
    states[0, _LINK] = -1
    whole = wide(0)
    state_count = wide(1)
    edge_count = wide(1)
    for position in range(len(text)):
        token = wide(text[position])
        suffix = whole
        whole = state_count
        state_count += 1
        states[whole, _LENGTH], states[whole, _OCCURRENCES], states[whole, _LAST_END] = position + 1, 1, position
        edge = 0
        while suffix >= 0:
            edge = table[_slot(edges, table, suffix, token)]
            if edge:
                break
            _add_edge(states, edges, table, edge_count, suffix, token, whole)
            edge_count += 1
            suffix = wide(states[suffix, _LINK])
        if not edge:
            continue
        seen = edges[edge, _TARGET]
        if states[seen, _LENGTH] == states[suffix, _LENGTH] + 1:
            states[whole, _LINK] = seen
            continue

        # Only the shorter strings of `seen` end here too, so they move to a state of their own.
        shorter = state_count
        state_count += 1
        states[shorter, _LENGTH], states[shorter, _LINK] = states[suffix, _LENGTH] + 1, states[seen, _LINK]
        states[seen, _LINK] = states[whole, _LINK] = shorter
        copied = states[seen, BY_RECENCY]
        while copied:
            target = wide(edges[copied, _TARGET])
            _add_edge(states, edges, table, edge_count, shorter, wide(edges[copied, TOKEN]), target)
            edge_count += 1
            copied = edges[copied, BY_RECENCY + 1]
        while suffix >= 0:
            edge = table[_slot(edges, table, suffix, token)]
            if edges[edge, _TARGET] != seen:
                break
            edges[edge, _TARGET] = shorter
            suffix = wide(states[suffix, _LINK])
    return state_count, edge_count


@long_kernel
def _count_occurrences(states: Int32s, shortest_first: Int64s) -> None:
    for index in range(len(states) - 1, 0, -1):
        state = shortest_first[index]
        link = states[state, _LINK]
        states[link, _OCCURRENCES] += states[state, _OCCURRENCES]
        states[link, _LAST_END] = max(states[link, _LAST_END], states[state, _LAST_END])


@long_kernel
def _link_siblings(states: Int32s, edges: Int32s, order: int, worst_first: Int64s) -> None:
    for state in range(len(states)):
        states[state, order] = 0
    for index in range(len(edges)):
        edge = worst_first[index]
        if edge and edges[edge, TOKEN] != _SEPARATOR:
            source = edges[edge, _SOURCE]
            edges[edge, order + 1], states[source, order] = states[source, order], edge
    for edge in range(1, len(edges)):
        edges[edge, order] = states[edges[edge, _TARGET], order]


@kernel
def _match(
    states: Int32s, edges: Int32s, table: Int32s, order: int, ids: Int32s, offsets: Int64s, starts: Int32s
) -> None:
    for row in range(len(starts)):
        state, length = wide(0), wide(0)
        for position in range(max(offsets[row], offsets[row + 1] - starts.shape[1]), offsets[row + 1]):
            while True:
                edge = table[_slot(edges, table, state, wide(ids[position]))]
                if edge or not state:
                    break
                state = wide(states[state, _LINK])
                length = wide(states[state, _LENGTH])
            if edge:
                state = wide(edges[edge, _TARGET])
                length = length + 1
        # Suffixes that end at the same positions share a state, and only the longest of them counts as a match.
        while state:
            starts[row, length - 1] = states[state, order]
            state = wide(states[state, _LINK])
            length = wide(states[state, _LENGTH])
