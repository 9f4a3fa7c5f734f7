"""Rows that hold a prompt and its answer as token ids."""

from array import array
from itertools import compress, groupby
from typing import Any

from draftmill.prompts.formats.fields import first_of, unpacked
from draftmill.prompts.prompt import TokenRow
from draftmill.prompts.rows import FilteredError, UnusableRowError

_PROMPT_COLUMNS = ("prompt_ids", "prompt_token_ids", "input_ids")
_OUTPUT_COLUMNS = ("output_ids", "output_token_ids", "completion_ids", "completion_token_ids", "response_ids")
_MASK_COLUMNS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
TOKEN_COLUMNS = frozenset(
    {*_PROMPT_COLUMNS, *_OUTPUT_COLUMNS, *_MASK_COLUMNS, "attention_mask", "completion_tokens", "split_key"}
)
_NO_LABEL = -100


def is_token_row(keys: list[str]) -> bool:
    """`input_ids` alone are what a tokenized copy of any dataset has, beside its text."""
    is_masked = "input_ids" in keys and any(name in keys for name in _MASK_COLUMNS)
    return is_masked or any(name in keys for name in ("prompt_ids", *_OUTPUT_COLUMNS))


def token_rows_in(columns: dict[str, Any]) -> list[TokenRow]:
    """Gives the row's answers, of which a masked conversation can have several."""
    mask = next((name for name in _MASK_COLUMNS if name in columns), None)
    if mask and "input_ids" in columns and not any(name in columns for name in _OUTPUT_COLUMNS):
        return _cut_at_the_mask(columns, mask)
    prompt_ids, output_ids = _ids(columns, _PROMPT_COLUMNS), output_ids_in(columns)
    if "input_ids" in columns and len(output_ids) > len(prompt_ids) and output_ids[: len(prompt_ids)] == prompt_ids:
        del output_ids[: len(prompt_ids)]  # transformers' `generate` returns the prompt too.
    # Servers differ on whether the stop token counts.
    count = columns.get("completion_tokens")
    if type(count) is int and abs(count - len(output_ids)) > 1:
        raise UnusableRowError(f"completion_tokens is {count:,}, and the row has {len(output_ids):,} output ids")
    key = columns.get("split_key")
    return [TokenRow(prompt_ids, output_ids, key if isinstance(key, float) and 0 <= key <= 1 else None)]


def output_ids_in(columns: dict[str, Any]) -> "array[int]":
    return _ids(columns, _OUTPUT_COLUMNS)


def _cut_at_the_mask(columns: dict[str, Any], name: str) -> list[TokenRow]:
    ids = _ids(columns, ("input_ids",))
    marks = _marks(columns, name, len(ids))
    if name == "labels":
        if any(label not in (_NO_LABEL, token) for label, token in zip(marks, ids, strict=True)):
            raise UnusableRowError(f"labels are neither {_NO_LABEL} nor the input_ids at their places")
        marks = [label != _NO_LABEL for label in marks]
    if "attention_mask" in columns:
        is_real = _marks(columns, "attention_mask", len(ids))
        ids = array("i", compress(ids, is_real))
        marks = list(compress(marks, is_real))
    rows = []
    start = 0
    for is_answer, stretch in groupby(marks, bool):
        end = start + len(list(stretch))
        if is_answer and start:
            rows.append(TokenRow(ids[:start], ids[start:end], is_from_mask=True))
        start = end
    if not rows:
        raise UnusableRowError(f"{name} marks no answer after a prompt")
    return rows


def _list_in(columns: dict[str, Any], name: str) -> Any:
    value = unpacked(first_of(columns, name))
    is_batch_of_one = isinstance(value, list) and len(value) == 1 and isinstance(value[0], list)
    return value[0] if is_batch_of_one else value


def _marks(columns: dict[str, Any], name: str, length: int) -> list[Any]:
    marks = _list_in(columns, name)
    if not isinstance(marks, list) or len(marks) != length or not {*map(type, marks)} <= {int, bool, float}:
        raise UnusableRowError(f"{name} is not a list of one number for each of input_ids")
    return marks


def _ids(columns: dict[str, Any], names: tuple[str, ...]) -> "array[int]":
    name = next((name for name in names if name in columns), names[0])
    value = _list_in(columns, name)
    if not value:
        raise UnusableRowError(f"{name} is missing or empty")
    types = {*map(type, value)} if isinstance(value, list) else set()
    if str in types and "..." in value:
        raise FilteredError("the logger cut the ids short; start SGLang with --log-requests-level 3")
    try:
        if types != {int}:
            raise TypeError
        return array("i", value)
    except (TypeError, OverflowError):
        raise UnusableRowError(f"{name} is not a list of token ids") from None
