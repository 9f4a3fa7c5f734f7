"""Rows read with their answers, for `answers: import` and `regenerate`."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, is_filled, parse_if_nested
from draftmill.prompts.formats.logs.envelopes import Call
from draftmill.prompts.formats.logs.outcomes import (
    FINISH_KEYS,
    STATUS_KEYS,
    TRUNCATED_KEYS,
    Ending,
    check_succeeded,
    ending_in,
)
from draftmill.prompts.formats.logs.requests import SAMPLING_COLUMNS, sampling_in, with_nested_settings
from draftmill.prompts.formats.logs.responses import Reply, replies_in
from draftmill.prompts.formats.paths import value_at
from draftmill.prompts.formats.questions import user_turn
from draftmill.prompts.formats.shapes import RowFormat
from draftmill.prompts.formats.side_columns import labelled_choices
from draftmill.prompts.formats.token_rows import TOKEN_COLUMNS, is_token_row, output_ids_in, token_rows_in
from draftmill.prompts.formats.turns import Transcript
from draftmill.prompts.prompt import Answer, Conversation, Message
from draftmill.prompts.rows import FilteredError, UnusableRowError, column_name
from draftmill.recipe import DatasetSettings

# The first that is filled counts: where a row has a model's response, its `answer` is the reference.
_ANSWER_COLUMNS = (
    "response",
    "completion",
    "output",
    "generated_text",
    "generation",
    "deepseek_solution",
    "solution",
    "answer",
)
_REASONING_COLUMNS = ("reasoning_content", "reasoning", "thinking", "deepseek_reasoning")
_ID_COLUMNS = ("sample_id", "custom_id", "id", "request_id", "uuid", "uid", "idx", "index", "prompt_id", "question_id")
_RESPONSE_COLUMNS = ("response", "response_body", "result", "output", "completion")
_ABOUT_THE_ANSWER = (*FINISH_KEYS, *STATUS_KEYS, *TRUNCATED_KEYS, *SAMPLING_COLUMNS, "error", "choices")
_NO_ANSWER = "the row has no answer; name its column with columns.answer"


def row_format_of(dataset: DatasetSettings) -> RowFormat:
    if dataset.imports_answers:
        return AnswerFormat(dataset)
    return FormatWithTexts(dataset) if dataset.teaches_on_text else RowFormat(dataset)


class FormatWithTexts(RowFormat):
    """Gives the very prompts that a dataset without `regenerate` has, each with the source's answer if it has one."""

    def __init__(self, dataset: DatasetSettings) -> None:
        super().__init__(dataset)
        self._with_answers = AnswerFormat(dataset)
        self.all_columns |= self._with_answers.all_columns - TOKEN_COLUMNS

    def conversation(self, row: Any) -> Conversation:
        conversation = super().conversation(row)
        if isinstance(row, dict):  # Another model's token ids mean nothing to the target.
            row = {key: cell for key, cell in row.items() if column_name(key) not in TOKEN_COLUMNS}
        texts: dict[int, Answer] = {}
        with suppress(UnusableRowError):
            texts |= {length: each[0] for length, each in _with_own_answers(conversation, Answer()).answers.items()}
        with suppress(UnusableRowError):
            answered = self._with_answers.conversation(row)
            if answered.messages == conversation.messages:
                texts |= {length: each[0] for length, each in answered.answers.items()}
        return replace(conversation, texts=texts)


class AnswerFormat(RowFormat):
    """Gives conversations whose prompts are just those that have a recorded answer."""

    def __init__(self, dataset: DatasetSettings) -> None:
        super().__init__(dataset)
        self._named = {column_name(dataset.columns.answer)} if dataset.columns.answer else set()
        self._answer_columns = [*self._named] or [name for name in _ANSWER_COLUMNS if name not in self._ignored]
        others = {
            *_RESPONSE_COLUMNS,
            *_REASONING_COLUMNS,
            *_ID_COLUMNS,
            *_ABOUT_THE_ANSWER,
            *TOKEN_COLUMNS,
            "previous_response_id",
        }
        self.all_columns |= {*self._answer_columns, *(others - self._ignored)}
        self.unseen_columns |= self._named

    def _of_call(self, call: Call) -> Conversation:
        columns = fields_of(call.row, "the row")
        outcome = columns if call.envelope.outcome == "@" else fields_of(call.outcome, "the row")
        request = fields_of(call.request, "the request")
        check_succeeded(_status_in(outcome))
        if self._named or not call.envelope.response:
            names = [*self._named] or [name for name in _RESPONSE_COLUMNS if name not in self._ignored]
            self.unseen_columns -= self._named & columns.keys()
            flat = {"choices": columns["choices"]} if "choices" in columns and not self._named else None
            response = next((columns[name] for name in names if name in columns), flat)
        else:
            response = value_at(call.row, call.envelope.response)
        if response in (None, "", [], {}, {"choices": None}):
            if call.envelope.response or any(name in map(column_name, call.row) for name in _RESPONSE_COLUMNS):
                raise FilteredError("the request has no response")
            raise UnusableRowError(_NO_ANSWER)
        replies = replies_in(response, text_is_answer=bool(self._named) or call.envelope.answers_in_text)
        about = _about(outcome, request)
        if call.has_only_ids or (replies and all("prompt_ids" in (each.token_fields or {}) for each in replies)):
            if "messages" in request and (fault := self._of_row(call.request).fault):  # Such as a picture.
                raise UnusableRowError(fault)
            return _of_token_replies(replies, request, about)
        _check_is_whole(request)
        conversation = self._of_row(
            {key: value for key, value in call.request.items() if column_name(key) not in self._named}
        )
        if not _awaits_an_answer(conversation):
            raise UnusableRowError(conversation.fault or "the request ends in the start of its own answer")
        return _with_replies(conversation, replies, about)

    def _of_flat_row(self, row: Any) -> Conversation:
        if not isinstance(row, dict):
            return _with_own_answers(self._of_row(row), Answer())
        row = {key: value for key, value in row.items() if column_name(key) not in self._ignored}
        columns = fields_of(row, "the row")
        keys = [column_name(key) for key in row]
        self.unseen_columns -= self._named.intersection(keys)
        check_succeeded(_status_in(columns))
        about = _about(columns, columns)
        if is_token_row(keys):
            rows = token_rows_in(columns)
            return Conversation([], answers={len(each.prompt_ids): [replace(about, tokens=each)] for each in rows})

        conversation = self._of_row({key: value for key, value in row.items() if column_name(key) not in self._named})
        names_an_answer = bool(self._named) or any(name in keys for name in self._answer_columns)
        _check_is_whole(columns)
        replies = self._replies(columns) if _awaits_an_answer(conversation) else []
        if replies and all("prompt_ids" in (reply.token_fields or {}) for reply in replies):
            return _of_token_replies(replies, columns, about)
        if replies or (names_an_answer and _awaits_an_answer(conversation)):
            return _with_replies(conversation, replies, about)
        if conversation.fault and names_an_answer:
            raise UnusableRowError(conversation.fault)
        return _with_own_answers(conversation, about)

    def _replies(self, columns: dict[str, Any]) -> list[Reply]:
        name = next((name for name in self._answer_columns if columns.get(name) not in (None, [], {})), None)
        if name is None:  # A flat log has the response's keys beside the request's.
            choices = parse_if_nested(columns.get("choices"))
            if not choices or labelled_choices(choices, "choices"):
                return []
            response = {"choices": choices, "prompt_token_ids": columns.get("prompt_token_ids")}
            return replies_in(response, text_is_answer=False)
        if not isinstance(columns[name], str | list | dict):
            raise UnusableRowError(f"{name} is a label, and not an answer's text; name that with columns.answer")
        replies = replies_in(columns[name], text_is_answer=True)
        reasoning = first_of(columns, *_REASONING_COLUMNS)
        if is_filled(reasoning) and isinstance(reasoning, str):
            for reply in replies:
                reply.turns[:1] = [{"reasoning": reasoning} | turn for turn in reply.turns[:1]]
        return replies


def _status_in(columns: dict[str, Any]) -> dict[str, Any]:
    """A row's `type` or `success` can be about its task, and so says nothing of its request."""
    return {key: columns[key] for key in (*STATUS_KEYS, "error") if key in columns}


def _check_is_whole(request: dict[str, Any]) -> None:
    if "previous_response_id" in request:
        raise UnusableRowError("the request continues a stored response, whose turns the row doesn't hold")


def _awaits_an_answer(conversation: Conversation) -> bool:
    return conversation.prompt_lengths()[-1] == len(conversation.messages)


def _about(columns: dict[str, Any], request: dict[str, Any]) -> Answer:
    names = [*_ID_COLUMNS, *(name for name in columns if name.endswith(("_id", "_idx", "_index")))]
    own_id = first_of(columns, *names)
    # pandas writes 4 as 4.0 once a column has a blank.
    source_id = re.sub(r"^(\d+)\.0$", r"\1", str(own_id)).encode(errors="backslashreplace").decode()
    about = Answer(source_id=None if own_id is None else source_id, sampling=sampling_in(request))
    return _ended(about, ending_in(with_nested_settings(columns)))


def _ended(answer: Answer, ending: Ending) -> Answer:
    ending |= Ending(answer.was_cut_off, answer.stop_token)
    return replace(answer, was_cut_off=ending.was_cut_off, stop_token=ending.stop_token)


def _of_token_replies(replies: list[Reply], request: dict[str, Any], about: Answer) -> Conversation:
    if not replies or not all(reply.token_fields for reply in replies):
        raise UnusableRowError("the request has only token ids, and its response has none")
    asked = {"prompt_ids": request.get("input_ids")}
    rows = [token_rows_in(asked | (reply.token_fields or {}))[0] for reply in replies]
    return Conversation([], answers={0: [replace(about, tokens=row) for row in rows]})


def _with_replies(conversation: Conversation, replies: list[Reply], about: Answer) -> Conversation:
    if not replies:
        raise UnusableRowError(_NO_ANSWER)
    if not all(reply.turns for reply in replies):
        raise UnusableRowError("the response is a completion of raw text, and the row lacks its prompt's token ids")
    calls = sum(len(message.get("tool_calls", ())) for message in conversation.messages)
    answers = [
        replace(
            _ended(about, reply.ending),
            message=_message(reply.turns, calls),
            output_ids=output_ids_in(reply.token_fields) if reply.token_fields else None,
        )
        for reply in replies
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
    earlier = replace(about, was_cut_off=False, stop_token=None)
    answers = {
        length: [replace(earlier if messages[length + 1 :] else about, message=messages[length])]
        for length in conversation.prompt_lengths()
        if length < sound
    }
    if not answers:
        raise UnusableRowError(conversation.fault or _NO_ANSWER)
    return replace(conversation, answers=answers)
