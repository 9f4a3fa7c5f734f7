"""Tool definitions and calls, in OpenAI's form."""

from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, list_of, unpacked
from draftmill.prompts.prompt import Tool
from draftmill.prompts.rows import UnusableRowError


def to_tools(value: Any) -> list[Tool]:
    return [_tool(tool) for tool in list_of(value, "tools")]


def _tool(value: Any) -> Tool:
    """Templates expect OpenAI's wrapper, and some print a bare function wrongly without a word."""
    fields = _function(value, "a tool")
    function = {key: item for key, item in fields.items() if key not in ("type", "input_schema")}
    if (schema := first_of(fields, "parameters", "input_schema")) is not None:
        function["parameters"] = unpacked(schema)
    return {"type": "function", "function": _without_nulls(function)}


def name_and_arguments(call: Any) -> tuple[str, dict[str, Any]]:
    fields = _function(call, "a tool call")
    try:
        arguments = unpacked(first_of(fields, "arguments", "parameters", "input", "args") or {})
    except UnusableRowError as error:
        raise UnusableRowError(f"a tool call's arguments are {error}") from None
    if not isinstance(arguments, dict):
        raise UnusableRowError("a tool call's arguments are not a JSON object")
    return fields["name"], arguments


def _function(value: Any, what: str) -> dict[str, Any]:
    fields = fields_of(value, what)
    function = fields_of(fields["function"], f"{what}'s function") if "function" in fields else fields
    if not isinstance(function.get("name"), str):
        raise UnusableRowError(f"{what} has no name")
    return function


def _without_nulls(schema: Any) -> Any:
    """A table gives each tool the properties of all others, as nulls. Only as a value can a null be meant."""
    if isinstance(schema, dict):
        return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("default", "const")}
    return [_without_nulls(item) for item in schema] if isinstance(schema, list) else schema
