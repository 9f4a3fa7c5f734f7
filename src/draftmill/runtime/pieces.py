"""Bytes that lie apart in memory, and are hashed and written as one without being joined."""

import os
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")


class Pieces:
    """Has a length, and gives bytes for a slice, which is all that s3fs asks of a large upload."""

    def __init__(self, parts: Iterable[bytes | memoryview]) -> None:
        self.parts = [memoryview(part).cast("B") for part in parts if len(part)]
        self._starts = [0, *accumulate(map(len, self.parts))]

    @classmethod
    def of(cls, data: "bytes | memoryview | Pieces") -> "Pieces":
        return data if isinstance(data, Pieces) else cls([data])

    def __len__(self) -> int:
        return self._starts[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)

    def __getitem__(self, stretch: slice) -> bytes:
        return bytes(self.between(*stretch.indices(len(self))[:2]))

    def between(self, start: int, end: int) -> "Pieces":
        numbers = range(bisect_right(self._starts, start) - 1, min(bisect_right(self._starts, end), len(self.parts)))
        return Pieces(self.parts[n][max(0, start - self._starts[n]) : end - self._starts[n]] for n in numbers)

    def write_to(self, descriptor: int) -> None:
        left = self
        while len(left):  # Linux writes at most 2 GB in one call.
            left = left.between(os.writev(descriptor, left.parts[:_MOST_BUFFERS]), len(left))
