"""Compiling the n-gram kernels and packing tokens for them. They check no bounds, so their callers validate."""

import hashlib
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from draftmill.runtime.compiling import Function, compiled

Int32s: TypeAlias = NDArray[np.int32]
Int64s: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]

INT32_MAX = 2**31 - 1

# numba compiles a function again for each mix of int32, int64 and constant arguments. Passing `wide(x)` avoids that.
wide = cast(Callable[[Any], int], np.int64)

_RULE = f"token ids must be integers from 0 to {INT32_MAX}"


def kernel(function: Function) -> Function:
    return _compiled(function, nogil=False)


def long_kernel(function: Function) -> Function:
    """Compiles a kernel that can take seconds, and so releases the GIL. A short one would only wait to get it back."""
    return _compiled(function, nogil=True)


def _compiled(function: Function, *, nogil: bool) -> Function:
    # numba checks only a function's own file for changes, but bakes in kernels and constants from the others.
    function.__qualname__ += f"_{_source_digest()}"
    return compiled(function, nogil=nogil)


@cache
def _source_digest() -> str:
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(source for source in sources if b"@kernel" in source)).hexdigest()[:8]


@kernel
def edge_hash(source: int, token: int) -> int:
    """32 well-mixed bits."""
    return ((source * 0x1E3779B97F4A7C15 + token * 0x42B2AE3D27D4EB4F) >> 32) & 0xFFFFFFFF


def pack(token_lists: Iterable[Sequence[int]], name: str) -> tuple[Int32s, Int64s]:
    """Joins the lists, so that list `i` is `ids[offsets[i]:offsets[i + 1]]`. Errors call them `name`."""
    flat = array("i")
    ends = [0]
    for tokens in token_lists:
        try:
            flat.fromlist(tokens if type(tokens) is list else list(tokens))
        except (OverflowError, TypeError) as error:
            raise ValueError(f"{name}[{len(ends) - 1}] is not a list of token ids ({error}): {_RULE}") from None
        ends.append(len(flat))
    ids = np.frombuffer(flat, np.int32)
    offsets = np.array(ends, np.int64)
    if flat and ids.min() < 0:
        lowest = ids.argmin()
        raise ValueError(f"{name}[{offsets.searchsorted(lowest, 'right') - 1}] holds {ids[lowest]}: {_RULE}")
    return ids, offsets
