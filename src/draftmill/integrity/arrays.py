"""States as NumPy arrays, for the checks that every sample goes through.

Eight threads run those checks at once. Each torch call, however small, hands the GIL to another of them, and hundreds
of those for each sample would set the pace. A larger call also waits for all cores, some of which a server is using.
"""

import math
import statistics
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

_VALUES_AT_ONCE = 1 << 21


def as_array(tensor: Tensor) -> np.ndarray:
    """NumPy lacks bf16, so that is given as a view of its bits, which `in_fp32` reads."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.float()).numpy()


def in_fp32(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`out` is uint32, of the same shape."""
    return np.left_shift(values, 16, out, dtype=np.uint32).view(np.float32) if values.dtype == np.uint16 else values


def pieces_in_fp32(values: np.ndarray) -> Iterator[np.ndarray]:
    """Yields some rows at a time. Each piece overwrites the last, since fresh memory would take twice as long."""
    rows = max(1, _VALUES_AT_ONCE // math.prod(values.shape[1:]))
    buffer = np.empty(values[:rows].shape, np.uint32)
    for start in range(0, max(1, len(values)), rows):
        piece = values[start : start + rows]
        yield in_fp32(piece, buffer[: len(piece)])


def row_norms(pieces: Iterable[np.ndarray]) -> np.ndarray:
    norms: np.ndarray = np.sqrt(np.concatenate([np.vecdot(rows, rows) for rows in pieces]))
    return norms


def lower_median(values: np.ndarray) -> float:
    return float(statistics.median_low(values.tolist()))
