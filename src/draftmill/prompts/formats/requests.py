"""Requests as batch files and logs wrap them."""

from typing import Any, Literal

from draftmill.prompts.formats.fields import unpacked_if_it_is
from draftmill.prompts.rows import column_name

REQUEST_COLUMNS = ("body", "request", "params", "responses_create_params")


def batch_part(row: Any) -> Literal["request", "result"] | None:
    """Which half of a batch the row is, if it is only one."""
    if not isinstance(row, dict) or row.get("custom_id") is None:
        return None
    has_result = any(row.get(key) for key in ("response", "result", "error"))
    if any(row.get(key) for key in ("body", "params", "request")):
        return None if has_result else "request"
    return "result" if has_result and row.keys() <= {"id", "custom_id", "response", "result", "error"} else None


def request_in(columns: dict[str, Any]) -> dict[str, Any] | None:
    for name in (*REQUEST_COLUMNS, "input"):
        if isinstance(value := unpacked_if_it_is(columns.get(name)), dict):
            names = {*map(column_name, value)}
            if "messages" in names or (name != "input" and names & {"input", "prompt", "contents"}):
                return value
    return None
