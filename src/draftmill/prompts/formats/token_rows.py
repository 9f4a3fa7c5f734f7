"""Rows that hold a prompt and its answer as token ids."""

from array import array
from typing import Any

from draftmill.prompts.formats.fields import first_of, unpacked
from draftmill.prompts.prompt import TokenRow
from draftmill.prompts.rows import UnusableRowError

_PROMPT_COLUMNS = ("prompt_ids", "prompt_token_ids", "input_ids")
_OUTPUT_COLUMNS = ("output_ids", "output_token_ids", "completion_ids", "completion_token_ids", "response_ids")
TOKEN_COLUMNS = frozenset({*_PROMPT_COLUMNS, *_OUTPUT_COLUMNS, "completion_tokens", "split_key"})


def is_token_row(keys: list[str]) -> bool:
    """`input_ids` alone are what a tokenized copy of any dataset has, beside its text."""
    return any(name in keys for name in ("prompt_ids", *_OUTPUT_COLUMNS))


def to_token_row(columns: dict[str, Any]) -> TokenRow:
    prompt_ids, output_ids = _ids(columns, _PROMPT_COLUMNS), _ids(columns, _OUTPUT_COLUMNS)
    if "input_ids" in columns and len(output_ids) > len(prompt_ids) and output_ids[: len(prompt_ids)] == prompt_ids:
        del output_ids[: len(prompt_ids)]  # transformers' `generate` returns the prompt too.
    # Servers differ on whether the stop token counts.
    count = columns.get("completion_tokens")
    if type(count) is int and abs(count - len(output_ids)) > 1:
        raise UnusableRowError(f"completion_tokens is {count:,}, and the row has {len(output_ids):,} output ids")
    key = columns.get("split_key")
    return TokenRow(prompt_ids, output_ids, key if isinstance(key, float) and 0 <= key <= 1 else None)


def _ids(columns: dict[str, Any], names: tuple[str, ...]) -> "array[int]":
    name = next((name for name in names if name in columns), names[0])
    value = unpacked(first_of(columns, name))
    if not value:
        raise UnusableRowError(f"{name} is missing or empty")
    try:
        if not isinstance(value, list) or isinstance(value[0], bool):
            raise TypeError
        return array("i", value)
    except (TypeError, OverflowError):
        raise UnusableRowError(f"{name} is not a list of token ids") from None
