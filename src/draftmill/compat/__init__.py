"""Released import paths and signatures, on top of today's code. Nothing else in draftmill uses them.

An import hook serves the table in `names.py`, so that no other folder needs a stub. It imports nothing until asked.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from draftmill.compat.names import ADAPTED_NAMES, MOVED_MODULES, REMOVED_PACKAGES

_PREFIX = "draftmill."


def serve_released_names() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        released = name.removeprefix(_PREFIX)
        if released == name:
            return None
        if released in REMOVED_PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        if released in MOVED_MODULES:
            loader: Any = _MovedLoader()
            return ModuleSpec(name, loader)
        if released in ADAPTED_NAMES and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _ExtendingLoader(name, spec.origin)
            return spec
        return None


class _ExtendingLoader(SourceFileLoader):
    """Loads a module that is still in its place, and lets it offer the names that it has lost."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _adapted(module.__name__, name)
        super().exec_module(module)


class _MovedLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        released = module.__name__.removeprefix(_PREFIX)
        moved = importlib.import_module(_PREFIX + MOVED_MODULES[released])
        if released not in ADAPTED_NAMES:
            sys.modules[module.__name__] = moved
            return
        names = {name: value for name, value in vars(moved).items() if not name.startswith("__")}
        vars(module).update(names, __doc__=moved.__doc__)
        vars(module).update({name: _adapted(module.__name__, name) for name in ADAPTED_NAMES[released][1].split()})
        module.__class__ = _Forwarding


class _Forwarding(ModuleType):
    """Passes assignments on to the moved module, so that a program can still change a constant such as a limit."""

    def __setattr__(self, name: str, value: Any) -> None:
        moved = sys.modules[_PREFIX + MOVED_MODULES[self.__name__.removeprefix(_PREFIX)]]
        if not name.startswith("__") and name in vars(moved) and vars(moved)[name] is vars(self).get(name):
            setattr(moved, name, value)
        super().__setattr__(name, value)


def _adapted(module: str, name: str) -> Any:
    adapter, names = ADAPTED_NAMES[module.removeprefix(_PREFIX)]
    if name not in names.split():
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{adapter}"), name)
