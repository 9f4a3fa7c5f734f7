"""Users' text on a terminal."""


def printable(text: str) -> str:
    """Control characters are shown as escapes, so that a file can't move the cursor or retitle the window."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def shortened(text: str, most: int) -> str:
    """Keeps both ends, since the end of a prompt or an answer is where faults show."""
    if len(text) <= most:
        return text
    return f"{text[: most * 2 // 3]} [... {len(text) - most:,} characters ...] {text[-(most - most * 2 // 3) :]}"
