"""Typed settings, and the plain values that stand for them in a fingerprint and a manifest."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from typing import Any, Self

from draftmill.store.manifest import Spec


@dataclass(frozen=True)
class StageSettings:
    """A field at its default is left out. So a new field whose default gives the old result moves no fingerprint."""

    def as_settings(self) -> dict[str, Any]:
        values = asdict(self)
        changed = (each for each in fields(self) if each.default is MISSING or getattr(self, each.name) != each.default)
        return {each.name: values[each.name] for each in changed}

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls.from_settings(spec.settings)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Undoes `as_settings`. Keys that are not fields are ignored."""
        values = {each.name: settings[each.name] for each in fields(cls) if each.name in settings}
        for each in fields(cls):
            if each.name in values and isinstance(each.type, type) and is_dataclass(each.type):
                values[each.name] = each.type(**values[each.name])
        return cls(**values)
