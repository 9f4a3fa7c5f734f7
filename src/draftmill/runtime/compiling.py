"""Compiling loops over arrays with numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, **options: Any) -> Function:
    """Compiles at the first call, and keeps the result beside the source or else in the user's cache folder.

    The function must allocate nothing. It does without numba's reference counts, which cost more than a short call.
    """
    options |= {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither folder can be written.
        return cast(Function, numba.njit(**options)(function))
