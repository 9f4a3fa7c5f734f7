"""States as NumPy arrays, for the checks that every sample goes through.

Eight threads run those checks at once. Each torch call, however small, hands the GIL to another of them, and hundreds
of those for each sample would set the pace. A larger call also waits for all cores, some of which a server is using.
"""

import statistics

import numpy as np
import torch
from torch import Tensor


def as_array(tensor: Tensor) -> np.ndarray:
    """NumPy lacks bf16, so that is given as a view of its bits, which `in_fp32` reads."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor.float()).numpy()


def in_fp32(values: np.ndarray) -> np.ndarray:
    return np.left_shift(values, 16, dtype=np.uint32).view(np.float32) if values.dtype == np.uint16 else values


def lower_median(values: np.ndarray) -> float:
    return float(statistics.median_low(values.tolist()))
