"""How the n-gram kernels are compiled. They check no bounds, so their callers validate."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Int32s: TypeAlias = NDArray[np.int32]
Int64s: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Function = TypeVar("Function", bound=Callable[..., Any])

INT32_MAX = 2**31 - 1

# numba compiles a function again for each mix of int32, int64 and constant arguments. Passing `wide(x)` avoids that.
wide = cast(Callable[[Any], int], np.int64)


def kernel(function: Function) -> Function:
    """Compiled at its first call, and kept beside the source or else in the user's cache folder.

    A kernel allocates nothing, so it does without numba's reference counts, which cost more than a trie step.
    """
    return _compiled(function, nogil=False)


def long_kernel(function: Function) -> Function:
    """A kernel that can take seconds, so it lets other threads run. A short one would only wait to get the GIL back."""
    return _compiled(function, nogil=True)


def _compiled(function: Function, *, nogil: bool) -> Function:
    # numba checks only a function's own file for changes, but bakes in kernels and constants from the others.
    function.__qualname__ += f"_{_source_digest()}"
    options: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy", "nogil": nogil}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither folder can be written.
        return cast(Function, numba.njit(**options)(function))


@cache
def _source_digest() -> str:
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(source for source in sources if b"@kernel" in source)).hexdigest()[:8]


@kernel
def edge_hash(source: int, token: int) -> int:
    """32 well-mixed bits."""
    return ((source * 0x1E3779B97F4A7C15 + token * 0x42B2AE3D27D4EB4F) >> 32) & 0xFFFFFFFF
