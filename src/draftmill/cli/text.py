"""Users' text on a terminal."""


def printable(text: str) -> str:
    """Control characters are shown as escapes, so that a file can't move the cursor or retitle the window."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
