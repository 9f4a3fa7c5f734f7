"""Finding the suffixes of each request in the trie, and remembering them from one step to the next.

The trie holds every substring of what it holds, so the suffixes that match are those of lengths 1 to some `n`. A state
has an anchor for each: a node and its version. It never records that a suffix is missing, which an insert could
make untrue, so a stateful match always equals a stateless one.
"""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from draftmill.drafters.ngram.compiling import Int32s, Int64s, kernel, wide
from draftmill.drafters.ngram.trie import CHILD, EPOCH, VERSION, Trie, find_child

_EPOCH, _TOTAL_LEN, _MATCHED = range(3)  # A state. No trie has epoch 0, so a zeroed state is stale.
_NODE, _VERSION, _FIRST_TOKEN = range(3)  # An anchor. Its first token shows whether the next tail continues this one.
_STATELESS = 0  # The slot that stateless matches work in.


class Matcher:
    def __init__(self, trie: Trie) -> None:
        self._trie = trie
        self._slots: dict[Hashable, int] = {}
        self._spare: list[int] = []
        self._states: Int64s = np.zeros((1, 3), np.int64)
        # [slots, max_depth - 1, 3]. A suffix of `max_depth` tokens has no children, so it needs no anchor.
        self._anchors: Int32s = np.zeros((1, trie.max_depth - 1, 3), np.int32)

    def __len__(self) -> int:
        return len(self._slots)

    def follow(self, req_ids: Sequence[Hashable], ids: Int32s, offsets: Int64s, total_lens: Int64s) -> Int32s:
        """Gives the `starts` that trees grow from, for packed tails."""
        known = self._slots.get
        slots = np.array([known(req_id) or self._admit(req_id) for req_id in req_ids], np.int64)
        return self._starts(slots, ids, offsets, total_lens)

    def match(self, ids: Int32s, offsets: Int64s) -> Int32s:
        slots = np.full(len(offsets) - 1, _STATELESS, np.int64)
        return self._starts(slots, ids, offsets, offsets)

    def forget(self, req_ids: Iterable[Hashable]) -> None:
        for req_id in req_ids:
            if slot := self._slots.pop(req_id, None):
                self._states[slot] = 0
                self._spare.append(slot)

    def forget_all(self) -> None:
        self.forget(list(self._slots))

    def _admit(self, req_id: Hashable) -> int:
        if not self._spare:
            self._spare.extend(range(len(self._states), 2 * len(self._states)))
            self._states = np.concatenate([self._states, np.zeros_like(self._states)])
            self._anchors = np.concatenate([self._anchors, np.zeros_like(self._anchors)])
        slot = self._slots[req_id] = self._spare.pop()
        return slot

    def _starts(self, slots: Int64s, ids: Int32s, offsets: Int64s, total_lens: Int64s) -> Int32s:
        trie = self._trie
        starts = np.zeros((len(slots), trie.max_depth), np.int32)
        _match(
            trie.nodes, trie.buckets, trie.header, self._states, self._anchors, slots, ids, offsets, total_lens, starts
        )
        return starts


@kernel
def _match(
    nodes: Int32s,
    buckets: Int32s,
    header: Int64s,
    states: Int64s,
    all_anchors: Int32s,
    slots: Int64s,
    ids: Int32s,
    offsets: Int64s,
    total_lens: Int64s,
    starts: Int32s,
) -> None:
    for row in range(len(slots)):
        slot = slots[row]
        end = offsets[row + 1]
        anchors = all_anchors[slot]
        longest = min(end - offsets[row], len(anchors))
        appended = total_lens[row] - states[slot, _TOTAL_LEN]

        matched = wide(0)
        may_be_longer = True
        if slot != _STATELESS and states[slot, _EPOCH] == header[EPOCH] and 0 <= appended < longest:
            # Keep the anchors up to the first that is stale, is not a suffix of this tail, or would outgrow it.
            while (
                matched < min(states[slot, _MATCHED], longest - appended)
                and anchors[matched, _VERSION] == nodes[anchors[matched, _NODE], VERSION]
                and anchors[matched, _FIRST_TOKEN] == ids[end - appended - 1 - matched]
            ):
                matched += 1
            for position in range(end - appended, end):
                advanced = _advance(nodes, buckets, header, anchors, matched, wide(ids[position]))
                # A live anchor without this child proves that no longer suffix is there.
                may_be_longer = may_be_longer and advanced > matched
                matched = advanced

        while may_be_longer and matched < longest:
            node = wide(0)
            for position in range(end - matched - 1, end):
                node = find_child(nodes, buckets, header, node, wide(ids[position]))
                if not node:
                    break
            if not node:
                break
            anchors[matched, _NODE] = node
            matched += 1

        states[slot, _EPOCH], states[slot, _TOTAL_LEN], states[slot, _MATCHED] = header[EPOCH], total_lens[row], matched
        for index in range(matched):
            anchors[index, _VERSION] = nodes[anchors[index, _NODE], VERSION]
            anchors[index, _FIRST_TOKEN] = ids[end - 1 - index]
            starts[row, index] = nodes[anchors[index, _NODE], CHILD]


@kernel
def _advance(nodes: Int32s, buckets: Int32s, header: Int64s, anchors: Int32s, matched: int, token: int) -> int:
    """Each anchor's child by `token` becomes the anchor that is one longer. Gives how many there now are."""
    parent = wide(0)
    for index in range(matched + 1):
        child = find_child(nodes, buckets, header, parent, token)
        if not child:
            return index
        parent = wide(anchors[index, _NODE])
        anchors[index, _NODE] = child
    return matched + 1
