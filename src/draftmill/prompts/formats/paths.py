"""JMESPath over a row. A level may be JSON kept as text, and a key's letter case makes no difference."""

from functools import lru_cache
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.visitor import TreeInterpreter

from draftmill.prompts.formats.fields import parse_if_nested
from draftmill.prompts.rows import column_name

Node = dict[str, Any]

_PROJECTIONS = ("projection", "filter_projection", "value_projection", "flatten")
_OTLP_VALUES = ("stringValue", "intValue", "doubleValue", "boolValue")


class _Interpreter(TreeInterpreter):  # type: ignore[misc]
    def visit_field(self, node: Node, value: Any) -> Any:
        return member(parse_if_nested(value), node["value"])

    def visit_subexpression(self, node: Node, value: Any) -> Any:
        """Also finds keys that have dots in them, as OpenTelemetry's do, without their being quoted."""
        pending = ""
        for step in node["children"]:
            found = self.visit(_with_prefix(step, pending) if pending else step, value)
            if found is None and step["type"] == "field":
                pending += f"{step['value']}."
            else:
                value = found
                pending = ""
        return None if pending else value

    def visit_index(self, node: Node, value: Any) -> Any:
        return super().visit_index(node, parse_if_nested(value))

    def visit_parsed(self, node: Node, value: Any) -> Any:
        return parse_if_nested(self.visit(node["children"][0], value))


_INTERPRETER = _Interpreter()


def _with_prefix(node: Node, prefix: str) -> Node:
    """Puts the prefix before the first key that the node looks up."""
    if node["type"] == "field":
        return node | {"value": prefix + node["value"]}
    if node["type"] not in (*_PROJECTIONS, "parsed", "index_expression", "subexpression"):
        return {"type": "literal", "value": None, "children": []}
    return node | {"children": [_with_prefix(node["children"][0], prefix), *node["children"][1:]]}


def member(value: Any, name: str) -> Any:
    if isinstance(value, list):  # OTLP writes a mapping as a list of keys with typed values.
        typed = next((item.get("value") for item in value if isinstance(item, dict) and item.get("key") == name), None)
        return next((typed[key] for key in _OTLP_VALUES if key in typed), typed) if isinstance(typed, dict) else typed
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    wanted = column_name(name)
    return next((item for key, item in value.items() if column_name(key) == wanted), None)


@lru_cache(1024)
def _compiled(path: str) -> Node | None:
    try:
        return _parsing_before_projections(jmespath.compile(path).parsed)
    except (JMESPathError, RecursionError):
        return None


def _parsing_before_projections(node: Node) -> Node:
    children = [_parsing_before_projections(each) if isinstance(each, dict) else each for each in node["children"]]
    if node["type"] in _PROJECTIONS:
        children[0] = {"type": "parsed", "children": [children[0]]}
    return node | {"children": children}


def is_path(name: str) -> bool:
    """Tells whether a name in a recipe can mean more than one column of that very name."""
    node = _compiled(name)
    return node is not None and node["type"] != "field"


def first_column(path: str) -> str:
    node = _compiled(path)
    while node and node["type"] != "field" and node["children"] and isinstance(node["children"][0], dict):
        node = node["children"][0]
    return column_name(node["value"] if node and node["type"] == "field" else path)


def value_at(row: Any, path: str) -> Any:
    """Gives what the path leads to, or None."""
    node = _compiled(path)
    try:
        return _INTERPRETER.visit(node, row) if node else None
    except (JMESPathError, TypeError, ValueError):  # A function or a comparison was given another type.
        return None
