"""Recognising a row's shape from its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from draftmill.prompts.formats import glaive, questions, tagged
from draftmill.prompts.formats.fields import (
    MEDIA_KEYS,
    fields_of,
    first_of,
    holds,
    is_filled,
    joined_once,
    media_in,
    parse_if_nested,
)
from draftmill.prompts.formats.logs import envelopes
from draftmill.prompts.formats.logs.envelopes import Call
from draftmill.prompts.formats.logs.requests import SETTINGS_COLUMNS, template_args_in
from draftmill.prompts.formats.paths import first_column, is_path, member, value_at
from draftmill.prompts.formats.questions import (
    ALPACA_COLUMNS,
    NAME_THEM,
    PROMPT_COLUMNS,
    Asked,
    ambiguous,
    continued,
    history_before,
    history_in,
    last_role,
    turns_in,
    user_turn,
)
from draftmill.prompts.formats.side_columns import SIDE_COLUMNS, unheld_choices, unheld_passages
from draftmill.prompts.formats.token_rows import is_token_row
from draftmill.prompts.formats.tools import merge_tools, to_tools
from draftmill.prompts.formats.turns import Transcript, is_conversation, to_messages
from draftmill.prompts.prompt import Conversation, Message, Tool
from draftmill.prompts.rows import FilteredError, UnusableRowError, column_name
from draftmill.recipe import DatasetSettings

CONVERSATION_COLUMNS = {
    "openai": ("messages",),
    "sharegpt": ("conversations", "conversation"),
    "trajectory": ("trajectory",),
    "glaive": ("chat",),
}
_SYSTEM_COLUMNS = (
    "system",
    "system_prompt",
    "system_message",
    "instructions",
    "system_instruction",
    "systeminstruction",
)
_TOOLS_COLUMNS = ("tools", "functions")
# These names have other meanings too, so they count only where they hold tools.
_MAYBE_TOOLS_COLUMNS = ("function", "available_tools", "toolconfig")
_NEXT_QUESTION_COLUMNS = ("prompt", "question", "problem", "query")
_ONLY_IDS = "the row holds token ids, which only `answers: import` reads"
_TEMPLATE_MARK = re.compile(r"<\||<｜|<start_of_turn>|\[INST\]|### |\b(Human|User|USER): ")  # noqa: RUF001


class RowFormat:
    """How one dataset's rows become conversations."""

    def __init__(self, dataset: DatasetSettings) -> None:
        named = dataset.columns
        self._format = dataset.format
        self._prompt = [column_name(name) for name in named.prompt]
        self._system = (column_name(named.system),) if named.system else _SYSTEM_COLUMNS
        self._tools = (column_name(named.tools),) if named.tools else _TOOLS_COLUMNS
        self._maybe_tools = () if named.tools else _MAYBE_TOOLS_COLUMNS
        self._ignored = {column_name(name) for name in named.ignore}
        self._named_beside = {column_name(name) for name in (*named.prompt, named.system, named.tools) if name}
        self._chooses_turns = dataset.turn != "first" or dataset.later_turns > 0
        self._is_named = bool(named.prompt or named.messages)
        if self._is_named:
            self._conversation = [column_name(named.messages)] if named.messages else []
        else:
            known = CONVERSATION_COLUMNS.items()
            self._conversation = [name for kind, names in known if self._format in (None, kind) for name in names]

        own = self._prompt if self._is_named else [*PROMPT_COLUMNS, "instruction", *envelopes.REQUEST_COLUMNS]
        asked_in = [name for name in (*named.prompt, named.messages) if name]
        in_recipe = [*asked_in, named.system, named.tools, named.answer, dataset.group_by, *dataset.where]
        self._paths = [name for name in in_recipe if name and is_path(name)]
        # The messages' neighbours are the rest of their request.
        self._request_path = re.fullmatch(r"([\w.]+)\.\w+", named.messages or "")
        self.envelopes: Counter[str] = Counter()
        """This counts the rows that each known envelope has fitted."""
        self.main_columns = {*self._conversation, *own, *map(first_column, asked_in)}
        """A table's header has one of these."""
        self.question_columns = {*own, *ALPACA_COLUMNS, *SIDE_COLUMNS - MEDIA_KEYS}
        """These can hold a part of the question."""
        others = {
            *self._system,
            *self._tools,
            *self._maybe_tools,
            *ALPACA_COLUMNS,
            *SIDE_COLUMNS,
            "history",
            "contents",
            *SETTINGS_COLUMNS,
        }
        choosing = {column_name(name) for name in (*dataset.where, dataset.group_by) if name}
        self.all_columns = self.main_columns | choosing | {*map(first_column, self._paths)} | (others - self._ignored)
        """No other column need be read."""
        self.unseen_columns = {column_name(n) for n in (*named.prompt, named.messages, named.system, named.tools) if n}
        """These are the columns that the recipe names, and that no row has had so far."""

    def columns_to_read(self, names: Sequence[str]) -> list[str]:
        """Chooses among a table's columns. Where it knows none, or the table may be a log, it takes them all."""
        takes_all = envelopes.may_be_a_log(names) or not any(column_name(name) in self.main_columns for name in names)
        return [
            name
            for name in names
            if column_name(name) in self.all_columns or (takes_all and not name.startswith("__index_level"))
        ]

    def with_paths(self, row: Any) -> Any:
        """Adds a column for each path in the recipe that leads somewhere, unless the row has one of that very name."""
        if not self._paths or not isinstance(row, dict):
            return row
        found = {path: value_at(row, path) for path in self._paths if member(row, path) is None}
        return row | {path: value for path, value in found.items() if value is not None}

    def conversation(self, row: Any) -> Conversation:
        """Reads a row that has been through `with_paths`."""
        call = self._call_in(row)
        try:
            return self._of_call(call) if call else self._of_flat_row(row)
        except UnusableRowError as error:
            hint = None if call or self._is_named or error.kind != "unusable" else envelopes.suggest_paths(row)
            if hint:
                raise UnusableRowError(f"the row is of no log that draftmill knows; {hint}") from None
            raise

    def _call_in(self, row: Any) -> Call | None:
        if not isinstance(row, dict):
            return None
        if self._is_named:
            return self._call_as_named(row)
        call = envelopes.call_in(
            {k: v for k, v in row.items() if column_name(k) not in self._ignored} if self._ignored else row
        )
        if call:
            self.envelopes[call.envelope.name] += 1
            envelopes.check_is_a_call(call)
            named = {key: value for key, value in row.items() if column_name(key) in self._named_beside}
            call.request.update(named)
        return call

    def _call_as_named(self, row: dict[str, Any]) -> Call | None:
        path = self._request_path
        request = envelopes.merged_request(row, [path[1]]) if path else {}
        if not request:
            return None
        named = {
            key: value for key, value in row.items() if key in self._paths or column_name(key) in self._named_beside
        }
        return Call(envelopes.NAMED, request | named, row)

    def _of_call(self, call: Call) -> Conversation:
        if call.has_only_ids:
            raise UnusableRowError(_ONLY_IDS)
        return self._of_row(call.request)

    def _of_flat_row(self, row: Any) -> Conversation:
        if envelopes.batch_part(row) == "result":
            raise FilteredError("it is a batch's result, which only `answers: import` reads")
        try:
            return self._of_row(row)
        except UnusableRowError:
            if isinstance(row, dict) and is_token_row([column_name(key) for key in row]):
                raise UnusableRowError(_ONLY_IDS) from None
            raise

    def _of_row(self, row: Any) -> Conversation:
        if isinstance(row, str):
            return self._assemble(Transcript([user_turn(row)]), {})
        if isinstance(row, list) and is_conversation(row):
            return self._assemble(Transcript(row), {})
        if isinstance(row, dict) and self._ignored:
            row = {key: value for key, value in row.items() if column_name(key) not in self._ignored}
        columns = fields_of(row, "the row")
        # Go by the keys and not by which are filled, or a row with an empty prompt would give its answer instead.
        keys = [column_name(key) for key in row]
        self.unseen_columns.difference_update(keys)
        if column_name(columns.get("role")) in ("assistant", "system", "tool"):
            raise UnusableRowError("the row is one message; put a conversation's messages in one row, as a list")
        if media := media_in({name: value for name, value in columns.items() if name not in self._prompt}):
            raise UnusableRowError(
                f"the row has {media}, and only text is read; if the prompt is whole without it, set columns.ignore"
            )

        chat = first_of(columns, *self._conversation)
        if glaive.is_glaive(chat):
            system, listed = glaive.system_and_tools(self._system_text(columns))
            others = {name: value for name, value in columns.items() if name not in self._system}
            transcript = Transcript(glaive.turns(chat))
            transcript.tools += listed
            return self._assemble(transcript, others | {self._system[0]: system})
        if name := self._conversation_column(columns):
            return self._of_conversation(name, turns_in(columns[name], name), columns)
        history = history_in(columns)
        if history and not self._prompt and self._is_history_only(columns, keys):
            return self._of_conversation("history", history, columns)
        asked = self._asked(columns, keys)
        transcript = continued(history, asked.turns)
        last_only = bool(history) or self._is_one_prompt(transcript, "user", "tool")
        return self._assemble(transcript, columns, last_only=last_only, later=asked.later)

    def _is_one_prompt(self, transcript: Transcript, *last_roles: str) -> bool:
        """A history, or a prompt column's conversation, that awaits an answer is the prompt as a whole."""
        return not self._chooses_turns and not transcript.fault and last_role(transcript) in last_roles

    def _conversation_column(self, columns: dict[str, Any]) -> str | None:
        for name in (name for name in self._conversation if name in columns):
            turns = turns_in(columns[name], name)
            if name == "trajectory" and turns and isinstance(turns[0], dict) and not is_conversation(turns):
                if "history" in columns:  # SWE-agent's own files list its steps, and keep the messages there.
                    continue
                raise UnusableRowError("trajectory holds steps and not messages, and the row has no history")
            if turns:
                return name
        is_gemini = "contents" in columns and is_conversation(parse_if_nested(columns["contents"]))
        return "contents" if is_gemini and not self._is_named else None

    def _of_conversation(self, name: str, turns: list[Any], columns: dict[str, Any]) -> Conversation:
        if self._prompt:
            asked = questions.in_columns(columns, self._prompt)
            return self._assemble(continued(turns, asked.turns), columns, last_only=True, later=asked.later)
        history = [] if self._is_named or name == "history" else history_before(turns, columns)
        transcript = Transcript([*history, *turns])
        unheld = [] if self._is_named or self._format else self._unheld(name, columns, transcript.messages)
        if not unheld:
            is_whole = name == "history" and self._is_one_prompt(transcript, "user")
            return self._assemble(transcript, columns, last_only=is_whole or bool(history))
        if transcript.fault:  # The faulty turn may be the one that holds it.
            raise UnusableRowError(transcript.fault)
        question = columns.get(unheld[0])
        # One word is more likely an id.
        follows = unheld[0] in _NEXT_QUESTION_COLUMNS and not re.fullmatch(r"[\w./-]+", str(question), re.ASCII)
        is_first = unheld[0] in (*PROMPT_COLUMNS, "instruction") and last_role(transcript) is None
        if not (is_first or (follows and last_role(transcript) == "assistant")):
            raise UnusableRowError(
                f"{name} lacks what {unheld[0]} says; to read {name} alone, name it with columns.messages"
            )
        rest = {k: v for k, v in columns.items() if k in unheld or k not in (*PROMPT_COLUMNS, "instruction")}
        asked = self._asked(rest, list(rest))
        transcript.extend(asked.turns)
        return self._assemble(transcript, columns, last_only=True, later=asked.later)

    def _unheld(self, own: str, columns: dict[str, Any], messages: list[Message]) -> list[str]:
        """Gives the columns that say something which the conversation doesn't."""
        rivals = [n for n in (*PROMPT_COLUMNS, "instruction", *self._conversation) if n in columns and n != own]
        if not rivals and SIDE_COLUMNS.isdisjoint(columns):
            return []
        text = "\n".join([self._system_text(columns), *(message["content"] for message in messages)])
        first = next((message["content"] for message in messages if message["role"] == "user"), None)

        def is_held(name: str) -> bool:
            value = parse_if_nested(columns[name])
            if is_conversation(value):
                return all(holds(text, m["content"]) for m in to_messages(value)[0][:2] if m["role"] == "user")
            value = columns[name]
            if not isinstance(value, str) or not is_filled(value) or holds(text, value):
                return True
            # Many sets also have the conversation rendered for some model.
            return bool(first and holds(value, first) and (name == "text" or _TEMPLATE_MARK.search(value)))

        options = ["its list of options"] if unheld_choices(columns, text) else []
        return [*(name for name in rivals if not is_held(name)), *unheld_passages(columns, text), *options]

    def _is_history_only(self, columns: dict[str, Any], keys: list[str]) -> bool:
        if "trajectory" in columns:
            return True
        if self._is_named or any(name in keys for name in (*PROMPT_COLUMNS, "instruction")):
            return False
        # A sentence under a name that we don't know may well be the question.
        known = ("history", *self._system, *self._tools, *self._maybe_tools)
        return not any(isinstance(v, str) and " " in v.strip() for name, v in columns.items() if name not in known)

    def _asked(self, columns: dict[str, Any], keys: list[str]) -> Asked:
        if self._prompt:
            if not set(self._prompt) & set(keys):
                raise _lacking(self._prompt, keys)
            return questions.in_columns(columns, self._prompt)
        if self._is_named or self._format in CONVERSATION_COLUMNS:
            if not set(self._conversation) & set(keys):
                raise _lacking(self._conversation, keys)
            return Asked([])
        if self._format == "alpaca" or ("instruction" in keys and self._format is None):
            if "instruction" not in keys:
                raise _lacking(["instruction"], keys)
            return questions.as_alpaca(columns, is_named=self._format is not None)
        return questions.with_side_columns(columns, self._prompt_column(columns, keys))

    def _prompt_column(self, columns: dict[str, Any], keys: list[str]) -> list[str]:
        candidates = [name for name in (*PROMPT_COLUMNS, "instruction") if name in keys]
        if not candidates and not set(self._conversation) & set(keys):
            candidates = [name for name in keys if name not in (*self._system, *self._tools)]
            if len(candidates) != 1:
                raise UnusableRowError(f"no prompt among the keys {_listed(keys)}; {NAME_THEM}")
        filled = [name for name in candidates if name in columns]
        if filled == ["text"] and candidates[1:]:  # The real prompt is empty, and this may be its answer.
            return []
        if "input" in filled and isinstance(columns.get("text"), dict):  # A Responses request's output format.
            filled.remove("text")
        if filled[1:]:
            raise ambiguous(filled)
        return filled

    def _system_text(self, columns: dict[str, Any]) -> str:
        cells = (columns[name] for name in self._system if name in columns)
        return joined_once(text for cell in cells if is_filled(text := questions.cell_text(cell)))

    def _declared_tools(self, columns: dict[str, Any]) -> list[Tool]:
        names = [name for name in self._tools if name in columns]
        for name in self._maybe_tools:
            value = parse_if_nested(columns.get(name))
            if isinstance(value, list | dict) and "'name':" in str(value):
                names.append(name)
        return merge_tools(*(to_tools(columns[name]) for name in names))

    def _assemble(
        self, transcript: Transcript, columns: dict[str, Any], *, last_only: bool = False, later: int = 0
    ) -> Conversation:
        messages = transcript.messages
        if system := self._system_text(columns):
            own = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else ""
            whole = own if holds(own, system) else joined_once([system, own])
            messages.insert(0, {"role": "system", "content": whole})
        tools = merge_tools(self._declared_tools(columns), to_tools(transcript.tools))
        messages, tools, about_tools = tagged.declared_once(messages, tools)

        left_out = [(turn + 2, "the row has no answer to the question before this one") for turn in range(later)]
        if transcript.unasked:
            left_out.append((0, "what the assistant or a tool says before the first user turn"))
        left_out += [(0, reason) for reason in about_tools]
        conversation = Conversation(
            messages, tools, transcript.fault, last_only, tuple(left_out), {}, template_args_in(columns)
        )
        if not conversation.prompt_lengths():
            raise UnusableRowError(transcript.fault or "the conversation has no user turn")
        return conversation


_LONGEST_NAME = 32


def _listed(keys: list[str]) -> str:
    """A longer key is likelier to be text than a name, and is quoted so that logs leave it out."""
    return ", ".join(key if len(key) <= _LONGEST_NAME else repr(key) for key in keys)[:200] or "(none)"


def _lacking(names: list[str], keys: list[str]) -> UnusableRowError:
    return UnusableRowError(f"no column {' or '.join(names)} among the keys {_listed(keys)}")
