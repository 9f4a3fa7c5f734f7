"""The question of a row that keeps it in plain columns, and the earlier turns that go before it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from draftmill.prompts.formats.fields import folded, is_text_part, list_of, parse_if_nested, text_of
from draftmill.prompts.formats.side_columns import (
    CHOICE_COLUMNS,
    PASSAGE_COLUMNS,
    choice_lines,
    labelled_choices,
    unheld_choices,
    unheld_passages,
)
from draftmill.prompts.formats.turns import ROLE_KEYS, Transcript, is_conversation, to_messages
from draftmill.prompts.rows import UnusableRowError

PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "text", "input", "turns")
ALPACA_COLUMNS = ("instruction", "input", "context")
NAME_THEM = "name it with columns.prompt or columns.messages"


@dataclass(frozen=True)
class Asked:
    turns: list[Any]
    later: int = 0
    """How many more questions follow with no answers between them, as in MT-Bench. Only the first has its context."""


def user_turn(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def in_columns(columns: dict[str, Any], names: Sequence[str]) -> Asked:
    nested = parse_if_nested(columns.get(names[0])) if len(names) == 1 else None
    if is_conversation(nested) or is_conversation([nested]):
        return Asked(nested if isinstance(nested, list) else [nested])
    if isinstance(nested, list) and nested and is_conversation(nested[0]):  # BFCL has a list of messages for each turn.
        return Asked(nested[0], len(nested) - 1)
    if list(names) == ["turns"] and isinstance(nested, list):
        return Asked([user_turn(nested[0] if nested else "")], len(nested[1:]))
    return Asked([user_turn(joined(columns, names))])


def as_alpaca(columns: dict[str, Any], *, is_named: bool) -> Asked:
    """With `is_named`, the recipe says that the row has this shape, so no other column is a rival."""
    # A table that joins files of several shapes has all their columns.
    rivals = [name for name in PROMPT_COLUMNS if name in columns and name not in ("input", "text")]
    if "instruction" not in columns and rivals and "output" not in columns:
        return with_side_columns(columns, rivals[:1])
    if "instruction" not in columns:
        return Asked([user_turn("")])
    # Many sets also have the row rendered for some model, and that holds the instruction.
    instruction = joined(columns, ["instruction"]).strip()
    others = [n for n in PROMPT_COLUMNS if n != "input" and n in columns and instruction not in str(columns[n])]
    if others and not is_named:
        raise ambiguous(["instruction", others[0]])
    return with_side_columns(columns, ALPACA_COLUMNS, has_rivals=not is_named)


def with_side_columns(columns: dict[str, Any], names: Sequence[str], *, has_rivals: bool = True) -> Asked:
    """Gives the question in these columns, with the row's options. A passage could go on either side, so is a rival."""
    asked = in_columns(columns, names)
    is_plain = len(asked.turns) == 1 and isinstance(asked.turns[0].get("content"), str)
    texts = [asked.turns[0]["content"]] if is_plain else [m["content"] for m in to_messages(asked.turns)[0]]
    text = "\n".join(texts)
    if not text.strip():
        return asked
    if has_rivals and (passages := unheld_passages({k: v for k, v in columns.items() if k not in names}, text)):
        raise ambiguous([names[0], *passages])
    options = unheld_choices(columns, text)
    if not options:
        return asked
    if not is_plain:
        raise ambiguous([names[0], "its options"])
    return Asked([asked.turns[0] | {"content": f"{text}\n\n{options}"}], asked.later)


def joined(columns: dict[str, Any], names: Iterable[str]) -> str:
    return "\n\n".join(text for name in names if (text := _column_text(columns.get(name), name)).strip())


def _column_text(value: Any, name: str) -> str:
    if name in CHOICE_COLUMNS:
        return choice_lines(labelled_choices(value, name))
    many = isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
    if name in PASSAGE_COLUMNS:
        return "\n\n".join(value) if many else text_of(value)
    if many or (isinstance(value, dict) and value and all(str(key).isdecimal() for key in value)):
        raise UnusableRowError(f'{name} holds many prompts; save one in each row, as pandas does with orient="records"')
    return cell_text(value)


def cell_text(value: Any) -> str:
    """Gives a cell's text, also where a table has kept its parts as a string."""
    parts = parse_if_nested(value)
    if isinstance(parts, list) and parts and all(is_text_part(part) and "type" in part for part in parts):
        return text_of(parts)
    return text_of(value)


def ambiguous(names: Sequence[str]) -> UnusableRowError:
    return UnusableRowError(f"the prompt could be in {' or '.join(names)}; {NAME_THEM}, which takes a list")


def turns_in(value: Any, name: str) -> list[Any]:
    turns = list_of(value, name)
    # `datasets` keeps a Sequence of messages as one list for each key.
    if len(turns) == 1 and isinstance(lists := turns[0], dict) and any(type(lists.get(k)) is list for k in ROLE_KEYS):
        if len({len(each) if isinstance(each, list) else None for each in lists.values()}) > 1:
            raise UnusableRowError(f"the lists in {name} differ in length")
        return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return turns


def history_in(columns: dict[str, Any]) -> list[Any]:
    exchanges = turns_in(columns.get("history"), "history")
    if is_conversation(exchanges):
        return exchanges
    turns = []
    for exchange in exchanges:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UnusableRowError("history is neither messages nor a list of [question, answer] pairs")
        turns += [user_turn(exchange[0]), {"role": "assistant", "content": exchange[1]}]
    return turns[:-1] if turns and not turns[-1]["content"] else turns


def history_before(turns: list[Any], columns: dict[str, Any]) -> list[Any]:
    """Gives a conversation's `history` column, unless it is just a copy."""
    if not isinstance(parse_if_nested(columns.get("history")), list) or not (history := history_in(columns)):
        return []
    return [] if _starts_with(turns, history) or _starts_with(history, turns) else history


def _starts_with(turns: list[Any], start: list[Any]) -> bool:
    own, wanted = ([m["content"] for m in to_messages(each)[0] if m["role"] == "user"] for each in (turns, start))
    return own[: len(wanted)] == wanted


def continued(history: list[Any], asked: list[Any]) -> Transcript:
    """Gives the history and then the question, though either may hold the other already."""
    if history and asked[1:] and _starts_with(asked, history):
        return Transcript(asked)
    transcript = Transcript(history)
    if transcript.messages and not transcript.fault:
        last = transcript.messages[-1]
        question = to_messages(asked)[0]
        if [(m["role"], folded(m["content"])) for m in question] == [(last["role"], folded(last["content"]))]:
            return transcript
    transcript.extend(asked)
    return transcript


def last_role(transcript: Transcript) -> str | None:
    return next((m["role"] for m in reversed(transcript.messages) if m["role"] != "system"), None)
