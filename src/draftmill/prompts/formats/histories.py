"""Putting a row's earlier turns before its question, with none twice."""

from typing import Any

from draftmill.prompts.formats.fields import folded, list_of, unpacked_if_it_is
from draftmill.prompts.formats.questions import user_turn
from draftmill.prompts.formats.turns import ROLE_KEYS, Transcript, is_conversation, to_messages
from draftmill.prompts.rows import UnusableRowError


def turns_in(value: Any, name: str) -> list[Any]:
    turns = list_of(value, name)
    # `datasets` keeps a Sequence of messages as one list for each key.
    if len(turns) == 1 and isinstance(lists := turns[0], dict) and any(type(lists.get(k)) is list for k in ROLE_KEYS):
        if len({len(each) if isinstance(each, list) else None for each in lists.values()}) > 1:
            raise UnusableRowError(f"the lists in {name} differ in length")
        return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
    return turns


def history_in(columns: dict[str, Any]) -> list[Any]:
    if is_conversation(exchanges := turns_in(columns.get("history"), "history")):
        return exchanges
    turns = []
    for exchange in exchanges:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UnusableRowError("history is neither messages nor a list of [question, answer] pairs")
        turns += [user_turn(exchange[0]), {"role": "assistant", "content": exchange[1]}]
    return turns[:-1] if turns and not turns[-1]["content"] else turns


def history_before(turns: list[Any], columns: dict[str, Any]) -> list[Any]:
    """A conversation's `history` column, unless it is just a copy."""
    if not isinstance(unpacked_if_it_is(columns.get("history")), list) or not (history := history_in(columns)):
        return []
    return [] if _starts_with(turns, history) or _starts_with(history, turns) else history


def _starts_with(turns: list[Any], start: list[Any]) -> bool:
    own, wanted = ([m["content"] for m in to_messages(each)[0] if m["role"] == "user"] for each in (turns, start))
    return own[: len(wanted)] == wanted


def continued(history: list[Any], asked: list[Any]) -> Transcript:
    """The history and then the question, though either may hold the other already."""
    if history and asked[1:] and _starts_with(asked, history):
        return Transcript(asked)
    transcript = Transcript(history)
    if transcript.messages and not transcript.fault:
        last, question = transcript.messages[-1], to_messages(asked)[0]
        if [(m["role"], folded(m["content"])) for m in question] == [(last["role"], folded(last["content"]))]:
            return transcript
    transcript.extend(asked)
    return transcript


def last_role(transcript: Transcript) -> str | None:
    return next((m["role"] for m in reversed(transcript.messages) if m["role"] != "system"), None)
