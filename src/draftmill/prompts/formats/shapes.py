"""Recognising a row's shape from its columns."""

from collections.abc import Iterable
from typing import Any

from draftmill.prompts.formats import glaive
from draftmill.prompts.formats.fields import fields_of, first_of, list_of, text_of, unpacked_if_it_is
from draftmill.prompts.formats.tools import to_tools
from draftmill.prompts.formats.turns import ROLE_KEYS, to_messages
from draftmill.prompts.prompt import Conversation
from draftmill.prompts.rows import UnusableRowError, column_name
from draftmill.recipe import DatasetSettings

CONVERSATION_COLUMNS = {
    "openai": ("messages",),
    "sharegpt": ("conversations", "conversation"),
    "trajectory": ("trajectory",),
    "glaive": ("chat",),
}
PROMPT_COLUMNS = ("prompt", "question", "problem", "query", "text", "input", "turns")
_ALPACA_COLUMNS = ("instruction", "input", "context")
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "instructions")
_TOOLS_COLUMNS = ("tools", "functions")
_REQUEST_COLUMNS = ("body", "request", "params")  # Batch files and API logs wrap each request.
_NAME_THEM = "name it with columns.prompt or columns.messages"


class RowFormat:
    """How one dataset's rows become conversations."""

    def __init__(self, dataset: DatasetSettings) -> None:
        named = dataset.columns
        self._format = dataset.format
        self._prompt = [column_name(name) for name in named.prompt]
        self._system = (column_name(named.system),) if named.system else _SYSTEM_COLUMNS
        self._tools = (column_name(named.tools),) if named.tools else _TOOLS_COLUMNS
        self._is_named = bool(named.prompt or named.messages)
        if self._is_named:
            self._conversation = [column_name(named.messages)] if named.messages else []
        else:
            known = CONVERSATION_COLUMNS.items()
            self._conversation = [name for kind, names in known if self._format in (None, kind) for name in names]

        own = self._prompt if self._is_named else [*PROMPT_COLUMNS, "instruction", *_REQUEST_COLUMNS]
        self.main_columns = {*self._conversation, *own}
        """A table's header has one of these."""
        others = [*self._system, *self._tools, *_ALPACA_COLUMNS, "history", *dataset.where, dataset.group_by or ""]
        self.all_columns = self.main_columns | {column_name(name) for name in others if name}
        """No other column need be read."""
        self.unseen_columns = {column_name(n) for n in (*named.prompt, named.messages, named.system, named.tools) if n}
        """Those that the recipe names, and no row has had so far."""

    def conversation(self, row: Any) -> Conversation:
        if isinstance(row, str):
            return self._assemble([_user(row)], None, None)
        if isinstance(row, list) and _is_conversation(row):
            return self._assemble(row, None, None)
        columns = fields_of(row, "the row")
        # Go by the keys and not by which are filled, or a row with an empty prompt would give its answer instead.
        keys = [column_name(key) for key in row]
        if not self._is_named and (request := _request(columns)):
            return self.conversation(request)
        self.unseen_columns.difference_update(keys)
        if column_name(columns.get("role")) in ("assistant", "system", "tool"):
            raise UnusableRowError("the row is one message; put a conversation's messages in one row, as a list")

        system, tools = first_of(columns, *self._system), first_of(columns, *self._tools)
        recorded = first_of(columns, *self._conversation)
        if glaive.is_glaive(recorded):
            system, listed = glaive.system_and_tools(text_of(system))
            return self._assemble(glaive.turns(recorded), system, listed or tools)
        if turns := list_of(recorded, next((name for name in self._conversation if name in columns), "")):
            asked = [_user(_joined(columns, self._prompt))] if self._prompt else []
            return self._assemble([*turns, *asked], system, tools, last_only=bool(asked))
        history = _history(columns)
        return self._assemble(
            [*history, *self._turns_of_columns(columns, keys)], system, tools, last_only=bool(history)
        )

    def _turns_of_columns(self, columns: dict[str, Any], keys: list[str]) -> list[Any]:
        if self._prompt:
            if not set(self._prompt) & set(keys):
                raise _lacking(self._prompt, keys)
            return _prompt_turns(columns, self._prompt)
        if self._is_named or self._format in CONVERSATION_COLUMNS:
            if not set(self._conversation) & set(keys):
                raise _lacking(self._conversation, keys)
            return []
        if self._format == "alpaca" or ("instruction" in keys and self._format is None):
            if "instruction" not in keys:
                raise _lacking(["instruction"], keys)
            # A table that joins files of several shapes has all their columns.
            rivals = [name for name in PROMPT_COLUMNS if name in columns and name not in ("input", "text")]
            if "instruction" not in columns and rivals and "output" not in columns:
                return _prompt_turns(columns, rivals[:1])
            if "instruction" not in columns:
                return [_user("")]
            # Many sets also have the row rendered for some model, and that holds the instruction.
            instruction = _joined(columns, ["instruction"]).strip()
            others = [name for name in PROMPT_COLUMNS if name != "input" and name in columns]
            if self._format is None and (
                other := next((n for n in others if instruction not in str(columns[n])), None)
            ):
                raise UnusableRowError(
                    f"the prompt could be in instruction or {other}; {_NAME_THEM}, which takes a list"
                )
            return [_user(_joined(columns, _ALPACA_COLUMNS))]
        return _prompt_turns(columns, self._prompt_column(columns, keys))

    def _prompt_column(self, columns: dict[str, Any], keys: list[str]) -> list[str]:
        candidates = [name for name in (*PROMPT_COLUMNS, "instruction") if name in keys]
        if not candidates and not set(self._conversation) & set(keys):
            candidates = [name for name in keys if name not in (*self._system, *self._tools)]
            if len(candidates) != 1:
                raise UnusableRowError(f"no prompt among the keys {_listed(keys)}; {_NAME_THEM}")
        filled = [name for name in candidates if name in columns]
        if filled == ["text"] and candidates[1:]:  # The real prompt is empty, and this may be its answer.
            return []
        if filled and len(rivals := filled + [name for name in ("context",) if name in columns.keys() - filled]) > 1:
            raise UnusableRowError(f"the prompt could be in {' or '.join(rivals)}; {_NAME_THEM}, which takes a list")
        return filled

    def _assemble(self, turns: Iterable[Any], system: Any, tools: Any, *, last_only: bool = False) -> Conversation:
        messages, fault = to_messages(turns)
        if (text := text_of(system)).strip() not in ("", "None", "null", "nan", "#N/A") and not (
            messages and messages[0]["role"] == "system"
        ):
            messages.insert(0, {"role": "system", "content": text})
        conversation = Conversation(messages, to_tools(tools), fault, last_only)
        if not conversation.prompt_lengths():
            raise UnusableRowError(fault or "the conversation has no user turn")
        return conversation


def _user(content: Any) -> dict[str, Any]:
    return {"role": "user", "content": content}


def _request(columns: dict[str, Any]) -> dict[str, Any] | None:
    for name in (*_REQUEST_COLUMNS, "input"):
        if isinstance(value := unpacked_if_it_is(columns.get(name)), dict):
            names = {*map(column_name, value)}
            if "messages" in names or (name != "input" and names & {"input", "prompt"}):
                return value
    return None


def _joined(columns: dict[str, Any], names: Iterable[str]) -> str:
    return "\n\n".join(text for name in names if (text := _cell_text(columns.get(name), name)).strip())


def _cell_text(value: Any, name: str) -> str:
    many = isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value)
    if many or (isinstance(value, dict) and value and all(str(key).isdecimal() for key in value)):
        raise UnusableRowError(f'{name} holds many prompts; save one in each row, as pandas does with orient="records"')
    parts = unpacked_if_it_is(value)
    if isinstance(parts, list) and parts and all(isinstance(p, dict) and {"type", "text"} <= p.keys() for p in parts):
        return text_of(parts)
    return text_of(value)


def _prompt_turns(columns: dict[str, Any], names: list[str]) -> list[Any]:
    nested = unpacked_if_it_is(columns.get(names[0])) if len(names) == 1 else None
    if nested and _is_conversation(nested):
        return list(nested)
    if names == ["turns"] and isinstance(nested, list):
        # Questions without their answers, as in MT-Bench: only the first has all its context.
        return [_user(nested[0] if nested else "")]
    return [_user(_joined(columns, names))]


def _is_conversation(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(t, dict) and {*map(column_name, t)} & {*ROLE_KEYS} for t in turns)


def _history(columns: dict[str, Any]) -> list[Any]:
    if _is_conversation(exchanges := list_of(columns.get("history"), "history")):
        return exchanges
    turns = []
    for exchange in exchanges:
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise UnusableRowError("history is neither messages nor a list of [question, answer] pairs")
        turns += [_user(exchange[0]), {"role": "assistant", "content": exchange[1]}]
    return turns


def _listed(keys: list[str]) -> str:
    return ", ".join(keys)[:200] or "(none)"


def _lacking(names: list[str], keys: list[str]) -> UnusableRowError:
    return UnusableRowError(f"no column {' or '.join(names)} among the keys {_listed(keys)}")
