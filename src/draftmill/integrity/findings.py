"""What a check reports."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning"]

BAD_ANSWERS = frozenset(
    {
        "empty_output",
        "loop",
        "think_not_closed",
        "think_not_opened",
        "think_repeated",
        "no_response",
        "unbalanced_tool_call",
        "bad_tool_arguments",
        "undeclared_tool",
    }
)
"""Errors that a sound pipeline has too, because the target itself sometimes answers so."""


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    severity: Severity = "error"
    """An error quarantines the sample. A warning is only counted."""
