"""Long text and large numbers, shortened for a person to read."""

import re

_QUOTED = re.compile(r"""(?<=\s)(['"])(?:\\.|(?!\1).)*(?:\1|$)""")


def without_quotes(message: str) -> str:
    """Takes out the users' text that a message quotes with `repr`. Logs and errors also go to Prefect's database."""
    return _QUOTED.sub("[text left out]", message)


def shortened(text: str, most: int) -> str:
    """Keeps both ends, since the end of a prompt or an answer is where faults show."""
    if len(text) <= most:
        return text
    return f"{text[: most * 2 // 3]} [... {len(text) - most:,} characters ...] {text[-(most - most * 2 // 3) :]}"


def in_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.{unit != 'B':d}f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
