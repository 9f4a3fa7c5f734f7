"""`KEY=VALUE` overrides: a dotted key, and a value in YAML."""

from typing import Any

import yaml

from draftmill.errors import RecipeError
from draftmill.yaml_text import TooManyValuesError, parse_yaml


def apply_override(fields: dict[str, Any], override: str) -> None:
    """A list's entry goes by its name or its index: `datasets.math.limit=32`, `datasets.0.limit=32`."""
    key, equals, text = override.partition("=")
    key = key.strip()
    parts = key.split(".")
    if not equals or not all(parts):
        raise RecipeError(f"{key}: an override has the form KEY=VALUE, as in training.epochs=2")
    try:
        value = parse_yaml(text, allows_repeats=True)
    except TooManyValuesError as error:
        raise RecipeError(f"{key}: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise RecipeError(f"{key}: the value is not valid YAML; put quotes around text") from None

    section: Any = fields
    while True:
        slot, parts = _slot(section, parts, key)
        if not parts:
            section[slot] = value
            return
        inner = section.get(slot) if isinstance(section, dict) else section[slot]
        # A copy, because a YAML alias may share this section with another.
        section[slot] = {} if inner is None else inner.copy() if isinstance(inner, dict | list) else inner
        section = section[slot]


def _slot(section: object, parts: list[str], key: str) -> tuple[Any, list[str]]:
    """The key or index that `parts` starts with, and the parts that are left."""
    if isinstance(section, dict):
        return parts[0], parts[1:]
    if not isinstance(section, list):
        raise RecipeError(f"{key}: {parts[0]} is not inside a mapping")
    names = [str(entry.get("name")) if isinstance(entry, dict) else None for entry in section]
    for length in range(len(parts), 0, -1):  # A name may hold dots.
        if (name := ".".join(parts[:length])) in names:
            return names.index(name), parts[length:]
    if parts[0] in map(str, range(len(section))):
        return int(parts[0]), parts[1:]
    raise RecipeError(f"{key}: the list has no entry {parts[0]}")
