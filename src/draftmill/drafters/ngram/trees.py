"""Growing draft trees from matches, by recency or by frequency, and merging them.

The trie and the automaton are read alike, as an int32 table with a row for each edge. Row 0 stands for none. Column
`order` holds the best edge that can follow this one, and column `order + 1` this edge's next best sibling.

A match is `starts` [batch, max_depth]: `starts[b, n - 1]` is the best edge after the last `n` tokens, or 0.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftmill.drafters.ngram.compiling import Floats, Int32s, Int64s, kernel, wide

TOKEN = 0
COUNT = 1  # The columns that every table of edges starts with.
_WEIGHT, _EDGE, _NODE = range(3)  # A candidate in the queue or heap. Floats hold the two indices exactly.


@dataclass(frozen=True)
class DraftTrees:
    """Node 0 is the last token of the context. Padding is as SGLang's: token 0, as a child of node 0."""

    tokens: Int64s  # [batch, draft_tokens]
    parents: Int64s  # [batch, draft_tokens]; -1 for node 0, and otherwise an earlier node
    sizes: Int64s  # [batch]; the nodes before the padding, node 0 included
    mask: NDArray[np.bool_]  # [batch, draft_tokens, draft_tokens]; [b, i, j] says that j is i or an ancestor of i

    def paths(self, row: int) -> list[tuple[int, ...]]:
        """Gives the tokens that lead from node 0 to each drafted node, its own included."""
        paths: list[tuple[int, ...]] = [()]
        for node in range(1, self.sizes[row]):
            paths.append((*paths[self.parents[row, node]], int(self.tokens[row, node])))
        return paths[1:]


def scratch_space(draft_tokens: int, max_breadth: int) -> Floats:
    """One match reaches each node of the tree at most once, and each node offers at most `max_breadth` children."""
    return np.empty((draft_tokens * max_breadth + 1, 3))


@kernel
def grow_by_recency(
    edges: Int32s,
    order: int,
    starts: Int32s,
    min_breadth: int,
    max_breadth: int,
    limit: int,
    queue: Floats,
    tokens: Int64s,
    parents: Int64s,
    sizes: Int64s,
) -> None:
    """Breadth first from each match, the longest first, up to `limit` nodes. Breadth falls as the context lengthens."""
    longest = starts.shape[1] - 1
    narrowing = (max_breadth - min_breadth) / longest
    for row in range(len(starts)):
        for length in range(longest + 1, 0, -1):
            if not starts[row, length - 1]:
                continue
            _write(queue, wide(0), (longest - length) * narrowing + min_breadth, wide(starts[row, length - 1]), wide(0))
            head, tail = 0, 1
            while head < tail and sizes[row] < limit:
                breadth = queue[head, _WEIGHT]
                edge = wide(queue[head, _EDGE])
                parent = wide(queue[head, _NODE])
                head += 1
                for _ in range(max(1, wide(breadth))):
                    if not edge or sizes[row] == limit:
                        break
                    node = _place(tokens, parents, sizes, row, parent, wide(edges[edge, TOKEN]))
                    _write(queue, wide(tail), breadth - narrowing, wide(edges[edge, order]), node)
                    tail += 1
                    edge = wide(edges[edge, order + 1])


@kernel
def grow_by_frequency(
    edges: Int32s,
    order: int,
    starts: Int32s,
    max_breadth: int,
    limit: int,
    heap: Floats,
    tokens: Int64s,
    parents: Int64s,
    sizes: Int64s,
) -> None:
    """Likeliest path first from each match, the longest first, up to `limit` nodes."""
    for row in range(len(starts)):
        for length in range(starts.shape[1], 0, -1):
            best = wide(starts[row, length - 1])
            node = wide(0)
            probability = 1.0
            waiting = wide(0)
            while sizes[row] < limit:
                # A child's probability is its share among the `max_breadth` most frequent, not among all.
                edge = best
                offered = 0
                total = 0
                while edge and offered < max_breadth:
                    total += edges[edge, COUNT]
                    offered += 1
                    edge = wide(edges[edge, order + 1])
                edge = best
                for _ in range(offered):
                    _sift_up(heap, waiting, edges[edge, COUNT] / total * probability, edge, node)
                    waiting += 1
                    edge = wide(edges[edge, order + 1])
                if not waiting:
                    break
                probability = heap[0, _WEIGHT]
                edge = wide(heap[0, _EDGE])
                parent = wide(heap[0, _NODE])
                waiting -= 1
                _drop_top(heap, waiting)
                node = _place(tokens, parents, sizes, row, parent, wide(edges[edge, TOKEN]))
                best = wide(edges[edge, order])


@kernel
def merge(
    tokens: Int64s, parents: Int64s, sizes: Int64s, more_tokens: Int64s, more_parents: Int64s, more_sizes: Int64s
) -> None:
    """Adds the second trees' paths to the first, which must have room. It overwrites `more_tokens`."""
    for row in range(len(sizes)):
        more_tokens[row, 0] = 0  # Once a node is placed, this holds its index in the first tree.
        for node in range(1, more_sizes[row]):
            parent = more_tokens[row, more_parents[row, node]]
            more_tokens[row, node] = _place(tokens, parents, sizes, row, parent, more_tokens[row, node])


@kernel
def finish(ids: Int32s, offsets: Int64s, tokens: Int64s, parents: Int64s, mask: NDArray[np.bool_]) -> None:
    """Writes node 0 from the packed tails, and the mask, which comes zeroed."""
    for row in range(len(tokens)):
        tokens[row, 0] = ids[offsets[row + 1] - 1]
        parents[row, 0] = -1
        for node in range(tokens.shape[1]):
            ancestor = node
            while ancestor >= 0:
                mask[row, node, ancestor] = True
                ancestor = parents[row, ancestor]


@kernel
def _place(tokens: Int64s, parents: Int64s, sizes: Int64s, row: int, parent: int, token: int) -> int:
    """Gives the child of `parent` with this token, which is added unless an earlier match gave it."""
    size = wide(sizes[row])
    for node in range(parent + 1, size):
        if tokens[row, node] == token and parents[row, node] == parent:
            return node
    tokens[row, size] = token
    parents[row, size] = parent
    sizes[row] = size + 1
    return size


@kernel
def _write(candidates: Floats, at: int, weight: float, edge: int, node: int) -> None:
    candidates[at, _WEIGHT] = weight
    candidates[at, _EDGE] = edge
    candidates[at, _NODE] = node


@kernel
def _sift_up(heap: Floats, hole: int, weight: float, edge: int, node: int) -> None:
    while hole and heap[(hole - 1) // 2, _WEIGHT] < weight:
        above = (hole - 1) // 2
        _write(heap, hole, heap[above, _WEIGHT], wide(heap[above, _EDGE]), wide(heap[above, _NODE]))
        hole = above
    _write(heap, hole, weight, edge, node)


@kernel
def _drop_top(heap: Floats, last: int) -> None:
    """Bottom-up deletion, going right on a tie. Equal probabilities are common, and in this way they leave the heap
    in the order in which they leave the C++ library's, and so SGLang's."""
    hole = wide(0)
    while 2 * hole + 1 < last:
        below = 2 * hole + 1
        if below + 1 < last and heap[below + 1, _WEIGHT] >= heap[below, _WEIGHT]:
            below += 1
        _write(heap, hole, heap[below, _WEIGHT], wide(heap[below, _EDGE]), wide(heap[below, _NODE]))
        hole = below
    _sift_up(heap, hole, heap[last, _WEIGHT], wide(heap[last, _EDGE]), wide(heap[last, _NODE]))
