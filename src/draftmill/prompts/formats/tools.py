"""Tool definitions and calls, in OpenAI's form."""

import json
from collections.abc import Iterator
from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, list_of, unpacked
from draftmill.prompts.formats.schemas import to_schema
from draftmill.prompts.prompt import Tool
from draftmill.prompts.rows import UnusableRowError

_SCHEMA_KEYS = ("parameters", "input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")
_SCHEMA_KEYS_OF_DATASETS = ("parameter_definitions", "args_schema", "arguments", "args", "params")
_LISTED_PARAMETERS = {"required_parameters": True, "optional_parameters": False}
_NOT_FOR_THE_MODEL = ("type", "cache_control")
_LISTS_OF_TOOLS = ("function_declarations", "functiondeclarations", "tools")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args", "params", "kwargs")


def to_tools(value: Any) -> list[Tool]:
    """Each tool once."""
    tools = map(_tool, _declarations(value))
    return list({json.dumps(tool, default=str): tool for tool in tools}.values())


def merge_tools(*lists: list[Tool]) -> list[Tool]:
    """Joins the tools that a row declares in several places. Of two copies of one tool, the fuller stays."""
    merged: list[Tool] = []
    for tools in lists:
        earlier = {tool["function"]["name"]: place for place, tool in enumerate(merged)}
        for tool in tools:
            if (place := earlier.get(tool["function"]["name"])) is None:
                merged.append(tool)
            elif tool not in merged:
                merged[place] = max(merged[place], tool, key=lambda copy: len(str(copy)))
    return merged


def _declarations(value: Any) -> Iterator[dict[str, Any]]:
    for item in list_of(value, "tools"):
        fields = fields_of(item, "a tool")
        if "name" not in fields and (listed := first_of(fields, *_LISTS_OF_TOOLS)) is not None:
            yield from _declarations(listed)
        elif "cachepoint" not in fields:
            yield fields


def _tool(value: Any) -> Tool:
    """Templates expect OpenAI's wrapper, and some print a bare function wrongly without a word."""
    fields = _without_nulls(_function(value, "a tool", ("description", "parameters")))
    key = next((key for key in (*_SCHEMA_KEYS, *_SCHEMA_KEYS_OF_DATASETS) if key in fields), None)
    parameters = _without_nulls(unpacked(fields[key])) if key else None
    if isinstance(parameters, dict) and list(parameters) == ["json"]:  # Bedrock's wrapper, or a parameter of that name.
        parameters = parameters["json"] if "properties" in str(parameters["json"]) else parameters
    taken = {*_NOT_FOR_THE_MODEL, *(() if key == "parameters" else (key,))}
    if parameters is None and fields.keys() & _LISTED_PARAMETERS:
        parameters = [
            fields_of(parameter, "a tool's parameter") | {"required": is_required}
            for name, is_required in _LISTED_PARAMETERS.items()
            for parameter in list_of(fields.get(name), name)
        ]
        taken |= {*_LISTED_PARAMETERS}
    function = {name: item for name, item in fields.items() if name not in taken}
    if parameters is not None:
        function["parameters"] = to_schema(parameters, function.get("required"))
        if function["parameters"].get("required") == function.get("required"):
            function.pop("required", None)
    return {"type": "function", "function": function}


def name_and_arguments(call: Any) -> tuple[str, dict[str, Any]]:
    fields = _function(call, "a tool call", _ARGUMENT_KEYS)
    try:
        arguments = unpacked(first_of(fields, *_ARGUMENT_KEYS) or {})
    except UnusableRowError as error:
        raise UnusableRowError(f"a tool call's arguments are {error}") from None
    if not isinstance(arguments, dict):
        raise UnusableRowError("a tool call's arguments are not a JSON object")
    return fields["name"], arguments


def _function(value: Any, what: str, misplaced: tuple[str, ...]) -> dict[str, Any]:
    """The fields inside the wrapper, if there is one, and those of `misplaced` that stand beside it."""
    fields = function = fields_of(value, what)
    if (wrapped := first_of(fields, "function", "toolspec")) is not None:
        function = fields_of(wrapped, f"{what}'s function")
        function |= {key: fields[key] for key in misplaced if key in fields and key not in function}
    if "name" not in function and "toolname" in function:
        function = {"name" if key == "toolname" else key: item for key, item in function.items()}
    if not isinstance(function.get("name"), str):
        is_built_in = fields.get("type", "function") != "function"
        raise UnusableRowError(f"{what} has no name" + (f": it is a {str(fields['type'])[:40]}" if is_built_in else ""))
    return function


def _without_nulls(schema: Any) -> Any:
    """A table gives each tool the properties of all others, as nulls. Only as a value can a null be meant."""
    if isinstance(schema, dict):
        return {k: _without_nulls(v) for k, v in schema.items() if v is not None or k in ("default", "const")}
    return [_without_nulls(item) for item in schema] if isinstance(schema, list) else schema
