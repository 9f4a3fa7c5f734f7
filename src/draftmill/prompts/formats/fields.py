"""Values as tables and loggers really store them."""

import ast
import re
import warnings
from typing import Any

from draftmill.prompts.rows import UnusableRowError, column_name, parse_json, within_nesting

_TEXT_PARTS = ("text", "input_text", "output_text")
# Python's parser takes a hundred times its input in memory.
_MAX_PYTHON_LITERAL = 1_000_000
# NumPy prints a list of objects with no commas between them. Strings are matched to be passed over.
_NO_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{""")


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """Keys by `column_name`, and without the nulls, NaNs and empty strings that tables fill absent fields with."""
    if not isinstance(value := unpacked(value), dict):
        raise UnusableRowError(f"{what} is not a JSON object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and item != "" and item == item and fields.setdefault(column_name(key), item) != item:
            raise UnusableRowError(f"{what} has two different values for {column_name(key)!r}")
    return fields


def first_of(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def unpacked(value: Any) -> Any:
    """A list or object that was kept as a string: as JSON, or as pandas writes it to CSV."""
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        return parse_json(text)
    except UnusableRowError as not_json:
        if len(text) > _MAX_PYTHON_LITERAL:
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                return within_nesting(ast.literal_eval(_NO_COMMA.sub(lambda found: found[1] or "}, {", text)))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise not_json from None


def unpacked_if_it_is(value: Any) -> Any:
    try:
        return unpacked(value)
    except UnusableRowError:  # Text may well start with a bracket.
        return value


def list_of(value: Any, what: str) -> list[Any]:
    if value is None or (isinstance(value, str) and value.strip().casefold() in ("", "null", "none", "nan")):
        return []
    if isinstance(value := unpacked(value), dict):
        return [value]
    if not isinstance(value, list):
        raise UnusableRowError(f"{what} is not a list")
    return [item for item in value if item is not None]


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if type(content) in (int, float):
        return str(content)
    if not isinstance(content, list | dict):
        raise UnusableRowError("the content is neither text nor a list of parts")
    return "".join(part if isinstance(part, str) else _part_text(part) for part in list_of(content, "the content"))


def _part_text(part: Any) -> str:
    fields = fields_of(part, "a content part")
    if column_name(fields.get("type", "text" if "text" in fields else "")) not in _TEXT_PARTS:
        raise UnusableRowError("the content has a part that is not text")
    return text_of(fields.get("text"))
