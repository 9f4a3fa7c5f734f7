"""A trie of token n-grams with a fixed capacity, which evicts the least recently used.

A node is a row of 40 bytes. Row 0 is the root, which is nobody's child, so 0 also stands for none.

Between inserts the trie holds every substring of whatever it holds: an n-gram is touched before its suffixes are, and
ranks behind its prefixes, so it is evicted before any of them. Matching relies on that.
"""

import numpy as np

from draftmill.drafters.ngram.compiling import Int32s, Int64s, edge_hash, kernel, wide
from draftmill.drafters.ngram.trees import COUNT, TOKEN

# Siblings are a doubly linked list in drafting order: CHILD, SIBLING, PREVIOUS. All nodes are a ring through the root
# in order of use: OLDER, NEWER. Most nodes are only children, so just those with siblings are hashed: CHAIN.
CHILD, SIBLING, PREVIOUS, PARENT, OLDER, NEWER, CHAIN, VERSION = range(2, 10)
_UNHASHED = -1

# The header. Rows from UNUSED on were never written, and evicted ones are listed from FREE through SIBLING.
SIZE, EPOCH, _UNUSED, _FREE, _HASHED, _BUCKETS = range(6)


class Trie:
    """`capacity` counts the root. With `ranked` of 0, siblings are kept by recency; otherwise the `ranked` most
    frequent come first, in order, and the rest in no order, since no draft reads them."""

    def __init__(self, capacity: int, max_depth: int, ranked: int) -> None:
        self.max_depth, self.ranked = max_depth, ranked
        # Both fill from the front, and the system lends a zeroed page only when it is first touched.
        self.nodes: Int32s = np.zeros((capacity, VERSION + 1), np.int32)
        self.buckets: Int32s = np.zeros(1 << capacity.bit_length(), np.int32)
        self.header: Int64s = np.zeros(_BUCKETS + 1, np.int64)
        self.clear()

    def __len__(self) -> int:
        return int(self.header[SIZE])

    def insert(self, ids: Int32s, offsets: Int64s) -> None:
        _insert(self.nodes, self.buckets, self.header, self.max_depth, self.ranked, ids, offsets)

    def clear(self) -> None:
        """Rows keep their versions: it is the new epoch that makes references to them stale."""
        self.nodes[0] = 0
        self.buckets[: self.header[_BUCKETS]] = 0
        self.header[[SIZE, _FREE, _HASHED]] = 0
        self.header[[_UNUSED, _BUCKETS]] = 1
        self.header[EPOCH] += 1


@kernel
def find_child(nodes: Int32s, buckets: Int32s, header: Int64s, parent: int, token: int) -> int:
    node = wide(nodes[parent, CHILD])
    if not node or nodes[node, TOKEN] == token:
        return node
    if not nodes[node, SIBLING]:
        return 0
    node = wide(buckets[edge_hash(parent, token) & (header[_BUCKETS] - 1)])
    while node and (nodes[node, TOKEN] != token or nodes[node, PARENT] != parent):
        node = wide(nodes[node, CHAIN])
    return node


@kernel
def _insert(
    nodes: Int32s, buckets: Int32s, header: Int64s, max_depth: int, ranked: int, ids: Int32s, offsets: Int64s
) -> None:
    for row in range(len(offsets) - 1):
        for start in range(offsets[row], offsets[row + 1]):
            stop = min(start + max_depth, offsets[row + 1])
            # As in SGLang, room is made for the whole window, though some of it may be there already.
            while header[SIZE] + stop - start >= len(nodes):
                _evict_oldest(nodes, buckets, header, ranked)
            parent = wide(0)
            for position in range(start, stop):
                token = wide(ids[position])
                node = find_child(nodes, buckets, header, parent, token)
                if node:
                    nodes[node, COUNT] += 1
                    _leave_ring(nodes, node)
                    _leave_siblings(nodes, node)
                else:
                    node = _new_node(nodes, buckets, header, parent, token)
                # No draft starts at the root, so its children need no ranking.
                _join_siblings(nodes, node, _last_better(nodes, node, ranked if parent else 0))
                # Just behind its parent, so that the oldest node is always a leaf.
                older = nodes[parent, OLDER]
                nodes[node, NEWER], nodes[node, OLDER] = parent, older
                nodes[parent, OLDER] = nodes[older, NEWER] = node
                parent = node


@kernel
def _new_node(nodes: Int32s, buckets: Int32s, header: Int64s, parent: int, token: int) -> int:
    node = wide(header[_FREE])
    if node:
        header[_FREE] = nodes[node, SIBLING]
    else:
        node = wide(header[_UNUSED])
        header[_UNUSED] += 1
    header[SIZE] += 1
    nodes[node, TOKEN], nodes[node, PARENT] = token, parent
    nodes[node, COUNT], nodes[node, CHILD], nodes[node, CHAIN] = 1, 0, _UNHASHED
    first = wide(nodes[parent, CHILD])
    if first:
        _hash(nodes, buckets, header, node)
        if nodes[first, CHAIN] == _UNHASHED:
            _hash(nodes, buckets, header, first)
    return node


@kernel
def _evict_oldest(nodes: Int32s, buckets: Int32s, header: Int64s, ranked: int) -> None:
    node = wide(nodes[0, NEWER])
    _leave_ring(nodes, node)
    _leave_siblings(nodes, node)
    if nodes[node, CHAIN] != _UNHASHED:
        _unhash(nodes, buckets, header, node)
        if ranked and nodes[node, PARENT]:
            _refill_ranks(nodes, node, ranked)
    nodes[node, VERSION] += 1
    nodes[node, SIBLING] = header[_FREE]
    header[_FREE] = node
    header[SIZE] -= 1


@kernel
def _refill_ranks(nodes: Int32s, evicted: int, ranked: int) -> None:
    """If the evicted node had a rank, the best of its unranked siblings takes the last one."""
    last, rest = wide(0), wide(nodes[nodes[evicted, PARENT], CHILD])
    for _ in range(ranked - 1):
        if not rest:
            return
        last = rest
        rest = wide(nodes[rest, SIBLING])
    if rest and _outranks(nodes, evicted, rest):
        best = rest
        while rest:
            if _outranks(nodes, rest, best):
                best = rest
            rest = wide(nodes[rest, SIBLING])
        _leave_siblings(nodes, best)
        _join_siblings(nodes, best, last)


@kernel
def _outranks(nodes: Int32s, node: int, other: int) -> bool:
    lead = wide(nodes[node, COUNT] - nodes[other, COUNT])
    return lead > 0 or (lead == 0 and wide(nodes[node, TOKEN]) < wide(nodes[other, TOKEN]))


@kernel
def _last_better(nodes: Int32s, node: int, ranked: int) -> int:
    """Gives the last of the ranked siblings that outranks `node`, or 0."""
    last, sibling = wide(0), wide(nodes[nodes[node, PARENT], CHILD])
    for _ in range(ranked):
        if not sibling or _outranks(nodes, node, sibling):
            break
        last = sibling
        sibling = wide(nodes[sibling, SIBLING])
    return last


@kernel
def _join_siblings(nodes: Int32s, node: int, previous: int) -> None:
    holder, column = (previous, SIBLING) if previous else (wide(nodes[node, PARENT]), CHILD)
    sibling = nodes[holder, column]
    nodes[holder, column] = node
    nodes[node, PREVIOUS], nodes[node, SIBLING] = previous, sibling
    if sibling:
        nodes[sibling, PREVIOUS] = node


@kernel
def _leave_siblings(nodes: Int32s, node: int) -> None:
    previous = nodes[node, PREVIOUS]
    sibling = nodes[node, SIBLING]
    if previous:
        nodes[previous, SIBLING] = sibling
    else:
        nodes[nodes[node, PARENT], CHILD] = sibling
    if sibling:
        nodes[sibling, PREVIOUS] = previous


@kernel
def _leave_ring(nodes: Int32s, node: int) -> None:
    newer = nodes[node, NEWER]
    older = nodes[node, OLDER]
    nodes[newer, OLDER], nodes[older, NEWER] = older, newer


@kernel
def _bucket_of(nodes: Int32s, header: Int64s, node: int) -> int:
    return edge_hash(wide(nodes[node, PARENT]), wide(nodes[node, TOKEN])) & wide(header[_BUCKETS] - 1)


@kernel
def _hash(nodes: Int32s, buckets: Int32s, header: Int64s, node: int) -> None:
    header[_HASHED] += 1
    if header[_HASHED] > header[_BUCKETS]:  # Double in place: each chain splits between its bucket and a new one.
        header[_BUCKETS] *= 2
        for old in range(header[_BUCKETS] // 2):
            moving = wide(buckets[old])
            buckets[old] = 0
            while moving:
                bucket = _bucket_of(nodes, header, moving)
                following = wide(nodes[moving, CHAIN])
                nodes[moving, CHAIN], buckets[bucket] = buckets[bucket], moving
                moving = following
    bucket = _bucket_of(nodes, header, node)
    nodes[node, CHAIN], buckets[bucket] = buckets[bucket], node


@kernel
def _unhash(nodes: Int32s, buckets: Int32s, header: Int64s, node: int) -> None:
    header[_HASHED] -= 1
    bucket = _bucket_of(nodes, header, node)
    before = buckets[bucket]
    if before == node:
        buckets[bucket] = nodes[node, CHAIN]
        return
    while nodes[before, CHAIN] != node:
        before = nodes[before, CHAIN]
    nodes[before, CHAIN] = nodes[node, CHAIN]
