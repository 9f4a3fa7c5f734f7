"""Columns without which a question is not whole: its options, its passage and its picture."""

import re
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from draftmill.prompts.formats.fields import MEDIA_KEYS, folded, holds, is_filled, parse_if_nested
from draftmill.prompts.rows import UnusableRowError, column_name

PASSAGE_COLUMNS = (
    *("context", "contexts", "ctxs", "passage", "passages", "paragraph", "paragraphs", "document", "documents"),
    *("article", "story", "evidence", "sql_context"),
)
CHOICE_COLUMNS = ("choices", "options", "answer_choices", "answer_options", "endings")
# Or one column an option: A, B, C; option_a; choice1.
_CHOICE_SERIES = [
    list(ascii_lowercase[:10]),
    *(
        [prefix + label for label in labels]
        for prefix in ("option", "option_", "choice", "choice_", "op")
        for labels in (ascii_lowercase[:10], digits)
    ),
]
SIDE_COLUMNS = frozenset(
    {*PASSAGE_COLUMNS, *CHOICE_COLUMNS, *MEDIA_KEYS, *(n for names in _CHOICE_SERIES for n in names)}
)

_LABEL = re.compile(r"\(?[A-Za-z0-9] ?[).:]")
_OF_A_COMPLETION = {"message", "delta", "finish_reason"}


def unheld_passages(columns: dict[str, Any], text: str) -> list[str]:
    """Gives the columns with a passage that the text lacks."""
    present = (name for name in PASSAGE_COLUMNS if name in columns and is_filled(columns[name]))
    return [name for name in present if not all(holds(text, piece) for piece in _texts_in(columns[name]))]


def _texts_in(value: Any) -> list[str]:
    """Of a document with a title and an id, the longest text stands for all."""
    value = parse_if_nested(value)
    if isinstance(value, list):
        return [text for item in value for text in _texts_in(item)]
    if isinstance(value, dict):
        return sorted(_texts_in(list(value.values())), key=len)[-1:]
    return [value] if isinstance(value, str) else []


def unheld_choices(columns: dict[str, Any], question: str) -> str:
    """Gives the row's options as lines, or nothing if it has none, or if the question lists them already."""
    options = next(filter(None, (labelled_choices(columns[n], n) for n in CHOICE_COLUMNS if n in columns)), [])
    for names in () if options or SIDE_COLUMNS.isdisjoint(columns) else _CHOICE_SERIES:
        if not options and (filled := [name for name in names if name in columns])[1:]:
            labels = ascii_uppercase if filled[0][-1].isdigit() else [name[-1].upper() for name in filled]
            options = [(label, str(columns[name])) for label, name in zip(labels, filled, strict=False)]
    return "" if all(_lists(question, text) for _, text in options) else choice_lines(options)


def choice_lines(options: list[tuple[str, str]]) -> str:
    has_labels = all(_LABEL.match(text) and text.lstrip("(")[0].upper() == label for label, text in options)
    return "\n".join(text if has_labels or not label else f"{label}. {text}" for label, text in options)


def _lists(question: str, option: str) -> bool:
    """Looks for it as an entry of a list: "Is 2 more than 3?" doesn't list the options 2 and 3."""
    entry = r"\s+".join(map(re.escape, option.casefold().split()))
    is_long = len(option.split()) > 3 and folded(option) in folded(question)
    mark = "" if _LABEL.match(option) else r"(^|\b\w ?[).:\]]|[-*•])[ \t]*"
    return is_long or bool(re.search(rf"{mark}{entry}(?!\w)", question.casefold(), re.MULTILINE))


def labelled_choices(value: Any, column: str) -> list[tuple[str, str]]:
    """Gives each option's label and text. A completion's `choices` and a request's `options` have none."""
    value = parse_if_nested(value)
    if not isinstance(value, list | dict):
        return [("", value)] if isinstance(value, str) and is_filled(value) else []
    if isinstance(value, dict):
        fields = {column_name(key): item for key, item in value.items()}
        texts = fields.get("text")
        if isinstance(texts, list):
            labels = fields.get("label")
            is_labelled = isinstance(labels, list) and len(labels) == len(texts)
            value = (
                [{"label": label, "text": t} for label, t in zip(labels or (), texts, strict=True)]
                if is_labelled
                else texts
            )
        elif all(len(key) == 1 or key in SIDE_COLUMNS for key in fields):
            value = [{"label": str(key)[-1].upper(), "text": item} for key, item in value.items() if item is not None]
        else:
            return []
    if any(isinstance(item, dict) and item.keys() & _OF_A_COMPLETION for item in value):
        return []
    return [_option(item, number, column) for number, item in enumerate(value) if item not in (None, "")]


def _option(item: Any, number: int, column: str) -> tuple[str, str]:
    label = ascii_uppercase[number] if number < len(ascii_uppercase) else str(number + 1)
    if isinstance(item, dict):
        label = str(item.get("label", item.get("key", label)))
        item = next((item[key] for key in ("text", "value", "content") if key in item), None)
    if not isinstance(item, str | int | float):
        raise UnusableRowError(f"{column} is not a list of options; if it is no part of the prompt, set columns.ignore")
    return label, str(item)
