"""The answers in a logged response, whichever API it is of."""

from dataclasses import dataclass, replace
from typing import Any

from draftmill.prompts.formats.fields import fields_of, first_of, list_of, parse_if_nested
from draftmill.prompts.formats.logs.outcomes import Ending, check_not_an_error_page, check_succeeded, ending_in
from draftmill.prompts.formats.logs.streams import joined_stream
from draftmill.prompts.formats.turns import is_conversation
from draftmill.prompts.rows import FilteredError, UnusableRowError

_OF_A_RESPONSE = {"choices", "candidates", "object", "status_code", "stop_reason", "done_reason", "role", "meta_info"}
_OF_AN_ERROR = {"error", "type", "detail", "message", "code", "status", "request_id"}


@dataclass(frozen=True)
class Reply:
    turns: list[Any]
    ending: Ending = Ending()  # noqa: RUF009
    token_fields: dict[str, Any] | None = None
    """These are the answer's own token ids, and maybe its prompt's, under the keys of a token row."""


def replies_in(response: Any, *, text_is_answer: bool) -> list[Reply]:
    """Unless `text_is_answer`, bare text is none: in a log, it is as likely to be a gateway's complaint."""
    value: Any = parse_if_nested(response)
    value = joined_stream(value) or value
    if is_conversation(value):
        ending = Ending()
        for turn in value:
            ending |= ending_in(fields_of(turn, "a message"))
        return [Reply(value, ending)]
    if isinstance(response, str) and not _is_response(value, text_is_answer):
        return _of_texts([response], text_is_answer)
    if isinstance(value, list):
        if all(isinstance(text, str) for text in value):
            return _of_texts(value, text_is_answer)
        return [Reply([_assistant(value)])]
    return _of_object(fields_of(value, "the response"))


def _is_response(value: Any, text_is_answer: bool) -> bool:
    """Tells an API's response or error, kept as text, from an answer that is itself JSON."""
    if not isinstance(value, dict):
        return False
    error = value.get("error")
    is_error = isinstance(error, dict) and "message" in error and value.keys() <= _OF_AN_ERROR
    return not text_is_answer or is_error or bool(value.keys() & _OF_A_RESPONSE)


def _of_texts(texts: list[str], are_answers: bool) -> list[Reply]:
    for text in texts:
        check_not_an_error_page(text)
    if not are_answers:
        raise FilteredError("the response is bare text, as an error may be; if it is the answer, set columns.answer")
    return [Reply([_assistant(text)]) for text in texts]


def _of_object(fields: dict[str, Any]) -> list[Reply]:
    check_succeeded(fields)
    if "body" in fields:
        return replies_in(fields["body"], text_is_answer=False)
    choices = first_of(fields, "choices", "candidates")
    if choices is not None:
        return [_of_choice(fields_of(choice, "a choice"), fields) for choice in list_of(choices, "choices")]
    if "output_ids" in fields or "meta_info" in fields:  # SGLang's own API.
        about = fields_of(fields.get("meta_info", {}), "meta_info")
        ids = {"output_ids": fields.get("output_ids"), "completion_tokens": about.get("completion_tokens")}
        return [Reply([], ending_in(about), ids)]
    if "role" in fields or "content" in fields:
        return [Reply([{"role": "assistant"} | fields], ending_in(fields))]
    inner = first_of(fields, "output", "message")
    is_complaint = fields.keys() <= _OF_AN_ERROR and not isinstance(inner, dict)
    if is_complaint or "promptfeedback" in fields:
        raise FilteredError(f"the request failed: {str(fields)[:100]!r}" if fields else "the request has no response")
    if inner is None:
        raise UnusableRowError("the response has no choices, output or message")
    replies = replies_in(inner, text_is_answer=True)
    return [replace(reply, ending=reply.ending | ending_in(fields)) for reply in replies]


def _of_choice(choice: dict[str, Any], response: dict[str, Any]) -> Reply:
    check_succeeded(choice)
    ids = None
    if choice.get("token_ids"):
        prompt_ids = choice.get("prompt_token_ids") or response.get("prompt_token_ids")
        ids = {"output_ids": choice["token_ids"]} | ({"prompt_ids": prompt_ids} if prompt_ids else {})
    message = first_of(choice, "message", "content")
    if message is None and not ids:
        if "text" not in choice and ending_in(choice).was_cut_off:
            raise FilteredError("the response was stopped before its first token")
        raise UnusableRowError("a choice has no message; a completion of raw text can be imported only as token ids")
    turns = [] if message is None else [{"role": "assistant"} | fields_of(message, "a choice's message")]
    return Reply(turns, ending_in(choice), ids)


def _assistant(content: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content}
