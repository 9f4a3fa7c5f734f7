"""Build speculative-decoding drafters for large language models. See docs/reference/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from draftmill.api import (
        bench,
        compare,
        doctor,
        evaluate,
        follow,
        gc,
        pin,
        plan,
        promote,
        publish,
        refresh,
        run,
        runs,
        scaling,
        unpin,
    )
    from draftmill.errors import DraftmillError
    from draftmill.flows.result import RunResult
    from draftmill.recipe import load_recipe
    from draftmill.store import Store

__version__ = "0.1.0"
__all__ = [
    "DraftmillError",
    "RunResult",
    "Store",
    "bench",
    "compare",
    "doctor",
    "evaluate",
    "follow",
    "gc",
    "load_recipe",
    "pin",
    "plan",
    "promote",
    "publish",
    "refresh",
    "run",
    "runs",
    "scaling",
    "unpin",
]

_HOMES = {"DraftmillError": "errors", "RunResult": "flows.result", "Store": "store", "load_recipe": "recipe"}


def __getattr__(name: str) -> Any:
    """Imports each name at its first use, since SGLang and the ranks import this package and have no Prefect."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
