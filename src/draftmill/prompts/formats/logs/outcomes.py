"""How a logged call ended: whether it failed, whether the logger kept its text, and why the answer stopped."""

import re
from dataclasses import dataclass
from typing import Any

from draftmill.prompts.formats.fields import first_of, is_filled
from draftmill.prompts.rows import FilteredError, column_name

STATUS_KEYS = ("status", "status_code", "statuscode", "http_status", "response_status", "response_code")
FINISH_KEYS = ("finish_reason", "stop_reason", "finishreason", "stopreason", "done_reason", "matched_stop", "status")
TRUNCATED_KEYS = ("truncated", "is_truncated")

_FAILED = {"error", "errored", "failed", "failure", "expired", "timeout", "timed_out", "cancelled", "canceled"}
_CUT_OFF = re.compile(r"length|max_\w*tokens|.*context_window.*|incomplete|content_filter\w*|safety|recitation|abort")
_BY_A_STOP_STRING = "stop_sequence"
_NO_STOP_STRING = re.compile(r"stop|end_turn|tool_use|eos\w*|</s>|<[|\uff5c].*>|<end_of_turn>|\d+(\.0)?")
"""A gateway passes on another API's word for an ordinary end, and a client may name the stop token by its text."""
_ERROR_PAGE = re.compile(r"\s*<(?i:!doctype html|html)\b.{0,400}?>\s*(Error )?[45]\d\d [A-Z][\w -]+<", re.S)
_LOGGERS_MARKS = {
    "redacted-by-litellm": "the logger redacted the text",
    "litellm_truncated": "the logger cut the text short",
    "<truncated due to size exceeding limit>": "the logger cut the text short",
    '"content": "[REDACTED]"': "the logger redacted the text",
    '"content": "<redacted>"': "the logger redacted the text",
}


@dataclass(frozen=True)
class Ending:
    was_cut_off: bool = False
    """The model wrote no stop token: a limit, a filter or a stop string ended the answer."""
    stop_token: int | None = None
    """This is the token that ended it, if the server says."""

    def __or__(self, other: "Ending") -> "Ending":
        stop_token = other.stop_token if self.stop_token is None else self.stop_token
        return Ending(self.was_cut_off or other.was_cut_off, stop_token)


def ending_in(fields: dict[str, Any]) -> Ending:
    reason: Any = first_of(fields, *FINISH_KEYS)
    # Beside a finish reason, vLLM and SGLang name the token or the string that matched.
    matched = first_of(fields, "matched_stop", "stop_reason") if "finish_reason" in fields else None
    if isinstance(reason, dict):
        matched = reason.get("matched")
        reason = reason.get("type")
    reason = column_name(reason) if reason else ""
    is_flagged = any(str(fields[key]).casefold() in ("true", "1") for key in TRUNCATED_KEYS if key in fields)
    has_matched_text = reason == "stop" and isinstance(matched, str) and not _NO_STOP_STRING.fullmatch(matched)
    by_a_string = reason == _BY_A_STOP_STRING or has_matched_text
    was_cut_off = is_flagged or by_a_string or bool(_CUT_OFF.fullmatch(reason))
    return Ending(was_cut_off, matched if type(matched) is int else None)


def check_succeeded(fields: dict[str, Any]) -> None:
    """A failed request is no fault of the file, so it doesn't count towards `max_rejected`."""
    for key in STATUS_KEYS:
        if key in fields and re.fullmatch(r"[3-5]\d\d(\.0| .*)?", str(fields[key])):
            raise FilteredError(f"the request failed with status {str(fields[key])[:3]}")
    said = [fields[key] for key in ("status", "type", "object", "finish_reason") if isinstance(fields.get(key), str)]
    failed = next((word for word in said if column_name(word).removeprefix("status_code_") in _FAILED), None)
    error = fields.get("error")
    if is_filled(error) and str(error).casefold() != "false":
        raise FilteredError(f"the request failed: {str(error)[:100]!r}")
    if failed or fields.get("success") is False:
        message = fields.get("message")
        raise FilteredError(f"the request failed: {str(message if isinstance(message, str) else failed)[:100]!r}")


def check_not_an_error_page(text: str) -> None:
    if _ERROR_PAGE.match(text):
        raise FilteredError("the response is a server's error page")


def check_kept_whole(written: str) -> None:
    """Looks through a row's JSON for the marks that loggers leave in place of text."""
    for mark, reason in _LOGGERS_MARKS.items():
        if mark in written:
            raise FilteredError(reason)
