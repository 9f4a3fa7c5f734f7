"""Token lists as the flat arrays that the kernels read."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from draftmill.drafters.ngram.compiling import INT32_MAX, Int32s, Int64s

_RULE = f"token ids must be integers from 0 to {INT32_MAX}"


def pack(token_lists: Iterable[Sequence[int]], name: str) -> tuple[Int32s, Int64s]:
    """All the ids, and offsets [lists + 1]: list `i` is `ids[offsets[i]:offsets[i + 1]]`. Errors call them `name`."""
    flat, ends = array("i"), [0]
    for tokens in token_lists:
        try:
            flat.fromlist(tokens if type(tokens) is list else list(tokens))
        except (OverflowError, TypeError) as error:
            raise ValueError(f"{name}[{len(ends) - 1}] is not a list of token ids ({error}): {_RULE}") from None
        ends.append(len(flat))
    ids, offsets = np.frombuffer(flat, np.int32), np.array(ends, np.int64)
    if flat and ids[lowest := ids.argmin()] < 0:
        raise ValueError(f"{name}[{offsets.searchsorted(lowest, 'right') - 1}] holds {ids[lowest]}: {_RULE}")
    return ids, offsets
