"""Values as tables and loggers really store them."""

import ast
import re
import warnings
from collections.abc import Iterable
from typing import Any

from draftmill.prompts.rows import UnusableRowError, column_name, parse_json, within_nesting

_MEDIA_KINDS = ("image", "img", "picture", "photo", "screenshot", "video", "audio")
_MEDIA_ENDINGS = ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files", "_bytes", "_base64", "1", "_0", "_1")
MEDIA_KEYS = frozenset({*(kind + end for kind in _MEDIA_KINDS for end in _MEDIA_ENDINGS), "attachments"})
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_TEXT_KEYS = ("text", "value", "content", "refusal", "parts")
_ABOUT_A_PART = {"type", "content_type", "role", "id", "index", "annotations", "citations", "cache_control", "logprobs"}
# Python's parser takes a hundred times its input in memory.
_MAX_PYTHON_LITERAL = 1_000_000
# NumPy prints a list of objects with no commas between them. Strings are matched to be passed over.
_NO_COMMA = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{""")


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """Keys by `column_name`, and without the nulls, NaNs and empty strings that tables fill absent fields with."""
    value = value if type(value) is dict else unpacked(value)
    if not isinstance(value, dict):
        raise UnusableRowError(f"{what} is not a JSON object")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is not None and item != "" and item == item and fields.setdefault(column_name(key), item) != item:
            raise UnusableRowError(f"{what} has two different values for {column_name(key)!r}")
    return fields


def first_of(fields: dict[str, Any], *names: str) -> Any:
    for name in names:  # A generator would take three times as long, and every row comes here dozens of times.
        if name in fields:
            return fields[name]
    return None


def unpacked(value: Any) -> Any:
    """Parses a list or object that was kept as a string: as JSON, or as pandas writes it to CSV."""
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


def parse_if_nested(value: Any) -> Any:
    if type(value) is not str:
        return value
    try:
        return unpacked(value)
    except UnusableRowError:  # Text may well start with a bracket.
        return value


def list_of(value: Any, what: str) -> list[Any]:
    if value is None or (isinstance(value, str) and value.strip().casefold() in ("", "null", "none", "nan")):
        return []
    value = unpacked(value)
    if isinstance(value, dict):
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
    text = ""
    for part in list_of(content, "the content"):
        piece = part if isinstance(part, str) else _part_text(part)
        # Parts are blocks, unless white space at the seam shows that one text was cut in two.
        text += f"\n\n{piece}" if text[-1:].strip() and piece[:1].strip() else piece
    return text


def _part_text(part: Any) -> str:
    fields = fields_of(part, "a content part")
    kind = first_of(fields, "type", "content_type")
    others = [key for key in fields if key not in (*_TEXT_KEYS, *_ABOUT_A_PART) and is_filled(fields[key])]
    words = first_of(fields, *_TEXT_KEYS)
    if kind is not None and column_name(kind) not in _TEXT_PARTS:
        raise UnusableRowError(f"the content has a part that is not text: {str(kind)[:40]}")
    if found := media_in(fields) or (words is None and others and others[0]):
        raise UnusableRowError(f"the content has a part that is not text: {found[:40]}")
    return text_of(words)


def is_text_part(part: Any) -> bool:
    """Tells a part of a message from data that happens to have a key `text`."""
    keys = {key for key, item in part.items() if item is not None} if isinstance(part, dict) else set()
    if "type" in keys:
        return column_name(part["type"]) in _TEXT_PARTS and keys <= {*_TEXT_KEYS, *_ABOUT_A_PART}
    return keys == {"text"}


def is_filled(value: Any) -> bool:
    """Tables write an absent value in many ways."""
    if isinstance(value, list | dict):
        return any(map(is_filled, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return value.strip().casefold() not in ("", "[]", "{}", "none", "null", "nan", "#n/a")
    return bool(value)


def media_in(fields: dict[str, Any]) -> str | None:
    """Gives the first key that holds a picture, a video or a sound."""
    if MEDIA_KEYS.isdisjoint(fields):
        return None
    return next((key for key in fields if key in MEDIA_KEYS and is_filled(fields[key])), None)


def folded(text: str) -> str:
    return " ".join(text.casefold().split())


def holds(text: str, piece: str) -> bool:
    """Tells whether the text has the piece, whatever their case and spacing, and not just as a part of a longer
    word."""
    whole, piece = folded(text), folded(piece)
    start = whole.find(piece)
    while piece and start >= 0:
        end = start + len(piece)
        seams = whole[max(start - 1, 0) : start] + piece[0], piece[-1] + whole[end : end + 1]
        if not any(len(seam) == 2 and seam.isascii() and seam.isalnum() for seam in seams):
            return True
        start = whole.find(piece, end)
    return not piece


def joined_once(texts: Iterable[str]) -> str:
    """Joins texts by a blank line, less each that another already holds."""
    kept: list[str] = []
    for text in texts:
        if text.strip() and not any(holds(other, text) for other in kept):
            kept = [*(other for other in kept if not holds(text, other)), text]
    return "\n\n".join(kept)
