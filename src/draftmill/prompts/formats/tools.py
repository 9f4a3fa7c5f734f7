"""Tool definitions and calls in OpenAI's form, with each tool's parameters as the JSON schema that templates read.

A parameter's type that JSON lacks is kept in its description, and `cache_control` is dropped.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, list_of, unpacked
from draftmill.prompts.prompt import Tool
from draftmill.prompts.rows import UnusableRowError

_SPELLINGS = {
    "string": "str text char",
    "integer": "int long short",
    "number": "float double decimal",
    "boolean": "bool",
    "array": "list tuple set sequence arraylist",
    "object": "dict dictionary map mapping hashmap",
    "null": "none nonetype",
}
_TYPES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in (name, *spellings.split())}
_PYTHON_TYPE = re.compile(r"(?:typing\.)?(\w+)(?:\[(.*)\])?")
_OPTIONAL = re.compile(r", *optional\b| *\(optional\)| *\| *None\b", re.I)
_OF_A_SCHEMA = ("$ref", "$schema", "anyOf", "oneOf", "allOf")
_NAMED_SCHEMAS = ("properties", "$defs")
_INNER_SCHEMAS = ("items", "additionalProperties", "anyOf", "oneOf", "allOf")
_LONGEST_TYPE = 200

_SCHEMA_KEYS = ("parameters", "input_schema", "inputschema", "parametersjsonschema", "parameters_json_schema")
_SCHEMA_KEYS_OF_DATASETS = ("parameter_definitions", "args_schema", "arguments", "args", "params")
_LISTED_PARAMETERS = {"required_parameters": True, "optional_parameters": False}
_NOT_FOR_THE_MODEL = ("type", "cache_control")
_LISTS_OF_TOOLS = ("function_declarations", "functiondeclarations", "tools")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args", "params", "kwargs")


def parameters_of(function: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the schema of each of a function's parameters, by name."""
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return properties if isinstance(properties, dict) else {}


def to_schema(parameters: Any, required: Any = None) -> Any:
    """Takes a schema, a mapping from names to types, or a list of parameters. A sound schema comes back as it is."""
    if isinstance(parameters, list):
        parameters = dict(map(_named, parameters))
    elif not isinstance(parameters, dict):
        raise UnusableRowError("a tool's parameters are neither a JSON schema nor a list")
    elif _is_schema(parameters):
        return _with_json_types(parameters)
    if not parameters:
        return {}
    specs = {name: _spec(value) for name, value in parameters.items() if not _lists_required(name, value)}
    if _lists_required("required", parameters.get("required")):
        required = parameters["required"]
    if not isinstance(required, list):
        required = [name for name, spec in specs.items() if _is_required(spec)]
    properties = {
        name: _with_json_types({k: v for k, v in spec.items() if k not in ("required", "optional") or _is_list(v)})
        for name, spec in specs.items()
    }
    return {"type": "object", "properties": properties, "required": required}


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _lists_required(name: str, value: Any) -> bool:
    return name == "required" and _is_list(value)


def _is_schema(parameters: dict[str, Any]) -> bool:
    """A parameter can itself be called `type` or `properties`."""
    kind, properties = parameters.get("type"), parameters.get("properties")
    return (
        (isinstance(kind, str) and _TYPES.get(kind.casefold()) == "object")
        or (isinstance(properties, dict) and all(isinstance(item, dict | bool) for item in properties.values()))
        or any(key in parameters for key in _OF_A_SCHEMA)
    )


def _named(parameter: Any) -> tuple[str, Any]:
    if isinstance(parameter, str):
        return parameter, {}
    if not isinstance(parameter, dict) or not isinstance(parameter.get("name"), str):
        raise UnusableRowError("a tool's parameter has no name")
    return parameter["name"], {key: item for key, item in parameter.items() if key != "name"}


def _spec(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        is_a_type = _PYTHON_TYPE.fullmatch(_OPTIONAL.sub("", value[:_LONGEST_TYPE]))
        value = {"type": value} if is_a_type else {"description": value}
    if not isinstance(value, dict):
        raise UnusableRowError("a tool's parameter is neither a type nor a JSON object")
    # Kimi's tokenizer can't render a parameter with no type.
    return value if any(key in value for key in ("type", *_OF_A_SCHEMA)) else {"type": "string"} | value


def _is_required(spec: dict[str, Any]) -> bool:
    if isinstance(spec.get("required"), bool):
        return bool(spec["required"])
    says_optional = re.search(r"optional|default|\| *None", str(spec.get("type")), re.I)
    return not (says_optional or spec.get("optional") or "default" in spec)


def _with_json_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_json_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: _with_json_types(schema[key]) for key in _INNER_SCHEMAS if key in schema}
    for key in _NAMED_SCHEMAS:
        if isinstance(schema.get(key), dict):
            named = schema[key].items()
            schema[key] = {
                name: _with_json_types(_spec(item) if isinstance(item, str) else item) for name, item in named
            }
    written = schema.get("type")
    if not isinstance(written, str) or written in _SPELLINGS:
        return schema
    typed, is_exact = _json_type(_OPTIONAL.sub("", written[:_LONGEST_TYPE]).strip())
    if not is_exact:  # What JSON's types can't say is kept in words.
        schema["description"] = f"{schema.get('description', '')} (type: {written})".strip()
    return schema | {key: item for key, item in typed.items() if key == "type" or key not in schema}


def _json_type(written: str) -> tuple[dict[str, Any], bool]:
    """Gives the nearest JSON type to a Python one, and whether it says all that this does."""
    found = _PYTHON_TYPE.match(written)
    if not found:
        return {"type": "string"}, False
    outer = found[1].casefold()
    inner = found[2]
    is_whole = found.end() == len(written)
    if inner and (outer == "optional" or _TYPES.get(outer) == "array"):
        items, is_exact = _json_type(inner)
        typed = items if outer == "optional" else {"type": "array"} | ({"items": items} if is_exact else {})
        return typed, is_exact and is_whole
    return {"type": _TYPES.get(outer, "string")}, outer in _TYPES and is_whole and not inner


def to_tools(value: Any) -> list[Tool]:
    """Gives each tool once."""
    tools = map(_tool, _declarations(value))
    return list({json.dumps(tool, default=str): tool for tool in tools}.values())


def merge_tools(*lists: list[Tool]) -> list[Tool]:
    """Joins the tools that a row declares in several places. Of two copies of one tool, the fuller stays."""
    merged: list[Tool] = []
    for tools in lists:
        earlier = {tool["function"]["name"]: place for place, tool in enumerate(merged)}
        for tool in tools:
            place = earlier.get(tool["function"]["name"])
            if place is None:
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
    """Gives the fields inside the wrapper, if there is one, and those of `misplaced` that stand beside it."""
    fields = function = fields_of(value, what)
    wrapped = first_of(fields, "function", "toolspec")
    if wrapped is not None:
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
