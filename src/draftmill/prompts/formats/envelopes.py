"""Requests and responses as batch files and logs wrap them, whichever API they are of."""

from typing import Any, Literal

from draftmill.prompts.formats.fields import fields_of, first_of, list_of, parse_if_nested
from draftmill.prompts.formats.turns import is_conversation
from draftmill.prompts.rows import FilteredError, UnusableRowError, column_name

REQUEST_COLUMNS = ("body", "request", "params", "responses_create_params")

Reply = tuple[list[Any], bool]
"""An answer's turns, and whether it was cut off."""

_FINISH_KEYS = ("finish_reason", "stop_reason", "finishreason", "stopreason", "done_reason", "status")
_CUT_OFF = ("length", "max_tokens", "incomplete", "content_filter", "safety", "abort")
_OF_A_RESPONSE = {"choices", "candidates", "object", "status_code", "stop_reason", "done_reason", "role"}


def batch_part(row: Any) -> Literal["request", "result"] | None:
    """Tells which half of a batch the row is, if it is only one."""
    if not isinstance(row, dict) or row.get("custom_id") is None:
        return None
    has_result = any(row.get(key) for key in ("response", "result", "error"))
    if any(row.get(key) for key in ("body", "params", "request")):
        return None if has_result else "request"
    return "result" if has_result and row.keys() <= {"id", "custom_id", "response", "result", "error"} else None


def request_in(columns: dict[str, Any]) -> dict[str, Any] | None:
    for name in (*REQUEST_COLUMNS, "input"):
        value = parse_if_nested(columns.get(name))
        if isinstance(value, dict):
            names = {*map(column_name, value)}
            if "messages" in names or (name != "input" and names & {"input", "prompt", "contents"}):
                return value
    return None


def was_cut_off(fields: dict[str, Any]) -> bool:
    reason = first_of(fields, *_FINISH_KEYS)
    return column_name(reason.get("type") if isinstance(reason, dict) else reason) in _CUT_OFF


def check_succeeded(fields: dict[str, Any]) -> None:
    """A failed request is no fault of the file, so it doesn't count towards `max_rejected`."""
    status = fields.get("status_code", 200)
    if str(status) not in ("200", "200.0"):
        raise FilteredError(f"the request failed with status {str(status)[:20]}")
    if fields.get("error") or column_name(first_of(fields, "type", "status")) in ("errored", "expired", "failed"):
        raise FilteredError(f"the request failed: {str(first_of(fields, 'error', 'type', 'status'))[:100]!r}")


def replies_in(response: Any) -> list[Reply]:
    value = parse_if_nested(response)
    if is_conversation(value):
        return [(value, any(was_cut_off(fields_of(turn, "a message")) for turn in value))]
    # An answer may itself be JSON.
    if isinstance(response, str) and not (isinstance(value, dict) and value.keys() & _OF_A_RESPONSE):
        return [([_assistant(response)], False)]
    if isinstance(value, list):
        if all(isinstance(text, str) for text in value):
            return [([_assistant(text)], False) for text in value]
        if any(isinstance(chunk, dict) and "choices" in chunk for chunk in value):
            raise UnusableRowError("the response is a stream of chunks; log the whole response")
        return [([_assistant(value)], False)]
    return _of_object(fields_of(value, "the response"))


def _of_object(fields: dict[str, Any]) -> list[Reply]:
    check_succeeded(fields)
    if "body" in fields:
        return replies_in(fields["body"])
    choices = first_of(fields, "choices", "candidates")
    if choices is not None:
        return [reply for choice in list_of(choices, "choices") for reply in _of_choice(fields_of(choice, "a choice"))]
    if "role" in fields or "content" in fields:
        return [([{"role": "assistant"} | fields], was_cut_off(fields))]
    inner = first_of(fields, "output", "message")
    if inner is None:
        raise UnusableRowError("the response has no choices, output or message")
    return [(turns, is_cut or was_cut_off(fields)) for turns, is_cut in replies_in(inner)]


def _of_choice(choice: dict[str, Any]) -> list[Reply]:
    message = first_of(choice, "message", "content")
    if message is not None:
        return [([{"role": "assistant"} | fields_of(message, "a choice's message")], was_cut_off(choice))]
    if "delta" in choice:
        raise UnusableRowError("the response is a chunk of a stream; log the whole response")
    raise UnusableRowError("a choice has no message; a completion of raw text can be imported only as token ids")


def _assistant(content: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": content}
