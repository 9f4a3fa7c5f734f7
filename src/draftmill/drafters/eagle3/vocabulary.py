"""The draft vocabulary: the tokens that the target outputs most."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray


def most_frequent_tokens(outputs: Iterable[NDArray[np.int32]], vocab_size: int, size: int) -> torch.Tensor:
    """`size` target ids, rising. A small corpus leaves room, which goes to the lowest ids: BPE's commonest tokens."""
    counts = np.zeros(vocab_size, dtype=np.int64)
    for output in outputs:
        np.add.at(counts, output, 1)
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))
