"""Rows read with their answers, for `answers: import`."""

import re
from dataclasses import replace
from typing import Any

from draftmill.prompts.formats.envelopes import Reply, check_succeeded, replies_in, request_in, was_cut_off
from draftmill.prompts.formats.fields import fields_of, first_of, is_filled, parse_if_nested
from draftmill.prompts.formats.questions import user_turn
from draftmill.prompts.formats.shapes import RowFormat
from draftmill.prompts.formats.side_columns import labelled_choices
from draftmill.prompts.formats.token_rows import TOKEN_COLUMNS, is_token_row, to_token_row
from draftmill.prompts.formats.turns import Transcript
from draftmill.prompts.prompt import Answer, Conversation, Message
from draftmill.prompts.rows import UnusableRowError, column_name
from draftmill.recipe import DatasetSettings

# The first that is filled counts: where a row has a model's response, its `answer` is the reference.
_ANSWER_COLUMNS = ("response", "completion", "output", "generated_text", "generation", "solution", "answer")
_REASONING_COLUMNS = ("reasoning_content", "reasoning", "thinking")
_ID_COLUMNS = ("sample_id", "custom_id", "id", "request_id", "uuid", "uid", "idx", "index", "prompt_id", "question_id")
_ABOUT_THE_ANSWER = ("finish_reason", "stop_reason", "status", "status_code", "error", "temperature", "top_p")


def row_format_of(dataset: DatasetSettings) -> RowFormat:
    return AnswerFormat(dataset) if dataset.imports_answers else RowFormat(dataset)


class AnswerFormat(RowFormat):
    """Gives conversations whose prompts are just those that have a recorded answer."""

    def __init__(self, dataset: DatasetSettings) -> None:
        super().__init__(dataset)
        self._named = {column_name(dataset.columns.answer)} if dataset.columns.answer else set()
        self._answer_columns = [*self._named] or [name for name in _ANSWER_COLUMNS if name not in self._ignored]
        others = {*_REASONING_COLUMNS, *_ID_COLUMNS, *_ABOUT_THE_ANSWER, *TOKEN_COLUMNS, "previous_response_id"}
        self.all_columns |= {*self._answer_columns, *(others - self._ignored)}
        self.unseen_columns |= self._named

    def conversation(self, row: Any) -> Conversation:
        if not isinstance(row, dict):
            return _with_own_answers(self._of_row(row), Answer())
        row = {key: value for key, value in row.items() if column_name(key) not in self._ignored}
        columns = fields_of(row, "the row")
        keys = [column_name(key) for key in row]
        self.unseen_columns -= self._named.intersection(keys)
        if is_token_row(keys):
            answer = replace(_about(columns, columns), tokens=to_token_row(columns))
            return Conversation([], answers={0: [answer]})

        wrapped = None if self._is_named else request_in(columns)
        request = fields_of(wrapped, "the request") if wrapped else columns
        asked = wrapped or {key: value for key, value in row.items() if column_name(key) not in self._named}
        conversation = self._of_row(asked)
        about = _about(columns, request)
        is_awaited = conversation.prompt_lengths()[-1] == len(conversation.messages)
        names_an_answer = wrapped or any(name in keys for name in self._answer_columns)
        if "previous_response_id" in request:
            raise UnusableRowError("the request continues a stored response, whose turns the row doesn't hold")
        if is_awaited and ((replies := self._replies(columns)) or names_an_answer):
            return _with_replies(conversation, replies, about)
        if wrapped or (conversation.fault and names_an_answer):
            raise UnusableRowError(conversation.fault or "the request ends in the start of its own answer")
        return _with_own_answers(conversation, about)

    def _replies(self, columns: dict[str, Any]) -> list[Reply]:
        check_succeeded({key: columns[key] for key in ("status_code", "error") if key in columns})
        name = next((name for name in self._answer_columns if columns.get(name) not in (None, [], {})), None)
        if name is None:  # A flat log has the response's keys beside the request's.
            choices = parse_if_nested(columns.get("choices"))
            return replies_in({"choices": choices}) if choices and not labelled_choices(choices, "choices") else []
        if not isinstance(columns[name], str | list | dict):
            raise UnusableRowError(f"{name} is a label, and not an answer's text; name that with columns.answer")
        replies = replies_in(columns[name])
        reasoning = first_of(columns, *_REASONING_COLUMNS)
        if is_filled(reasoning) and isinstance(reasoning, str):
            replies = [([{"reasoning": reasoning} | turns[0], *turns[1:]], is_cut) for turns, is_cut in replies]
        return replies


def _about(columns: dict[str, Any], request: dict[str, Any]) -> Answer:
    names = [*_ID_COLUMNS, *(name for name in columns if name.endswith(("_id", "_idx", "_index")))]
    own_id = first_of(columns, *names)
    # pandas writes 4 as 4.0 once a column has a blank.
    source_id = re.sub(r"^(\d+)\.0$", r"\1", str(own_id)).encode(errors="backslashreplace").decode()
    temperature, top_p = request.get("temperature"), request.get("top_p", 1)
    sampling = None
    if isinstance(temperature, int | float) and isinstance(top_p, int | float):
        sampling = (float(temperature), float(top_p)) if 0 <= temperature <= 2 and 0 < top_p <= 1 else None
    return Answer(was_cut_off=was_cut_off(columns), source_id=None if own_id is None else source_id, sampling=sampling)


def _with_replies(conversation: Conversation, replies: list[Reply], about: Answer) -> Conversation:
    if not replies:
        raise UnusableRowError("the row has no answer; name its column with columns.answer")
    calls = sum(len(message.get("tool_calls", ())) for message in conversation.messages)
    answers = [
        replace(about, message=_message(turns, calls), was_cut_off=is_cut or about.was_cut_off)
        for turns, is_cut in replies
    ]
    return replace(conversation, answers={len(conversation.messages): answers})


def _message(turns: list[Any], earlier_calls: int) -> Message:
    transcript = Transcript([user_turn("A question"), *turns], earlier_calls)
    if transcript.fault:
        raise UnusableRowError(f"in the answer, {transcript.fault}")
    if [message["role"] for message in transcript.messages] != ["user", "assistant"]:
        raise UnusableRowError("the answer is not one assistant turn")
    return transcript.messages[1]


def _with_own_answers(conversation: Conversation, about: Answer) -> Conversation:
    """The conversation's assistant turns are its answers. The row's finish reason is of the last."""
    messages = conversation.messages
    sound = len(messages) - bool(conversation.fault)  # The fault may lie in the last message.
    answers = {
        length: [replace(about, message=messages[length], was_cut_off=about.was_cut_off and not messages[length + 1 :])]
        for length in conversation.prompt_lengths()
        if length < sound
    }
    if not answers:
        raise UnusableRowError(conversation.fault or "the row has no answer; name its column with columns.answer")
    return replace(conversation, answers=answers)
