"""Long text and large numbers, shortened for a person to read."""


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
