"""Reading YAML that users wrote, whose aliases could stand for more values than memory holds."""

from collections.abc import Hashable
from typing import Any

import yaml

MAX_VALUES = 200_000


class TooManyValuesError(yaml.MarkedYAMLError):
    """The document passes `MAX_VALUES`."""


def parse_yaml(text: bytes | str, *, allows_repeats: bool = False) -> Any:
    return yaml.load(text, _BoundedLoader if allows_repeats else _NoRepeatsLoader)


class _BoundedLoader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """Counts the values as if every alias were written out. One that contains itself passes the limit too."""
        count = 0
        waiting = [node]
        while waiting:
            value = waiting.pop()
            inner = (
                [part for pair in value.value for part in pair] if isinstance(value, yaml.MappingNode) else value.value
            )
            if isinstance(value, yaml.CollectionNode):
                waiting += inner
                count += len(inner)
            if count > MAX_VALUES:
                problem = f"it has more than {MAX_VALUES:,} values, with its aliases written out"
                raise TooManyValuesError(problem=problem)
        return super().construct_document(node)


def _number_or_text(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> Any:
    """Keeps as text what a number or a date would spell otherwise, such as 1.10 or 0123456.

    A key that takes a number still reads that text as one.
    """
    if node.tag.endswith("timestamp"):
        return node.value
    value = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    has_letters = any(char.isalpha() for char in node.value)  # As in 1.0e+3, 0x10 and .inf.
    return value if has_letters or str(value) == node.value else node.value


for _kind in ("int", "float", "timestamp"):
    _BoundedLoader.add_constructor(f"tag:yaml.org,2002:{_kind}", _number_or_text)


class _NoRepeatsLoader(_BoundedLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML lets a repeated key win silently, which would drop a whole section."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)
