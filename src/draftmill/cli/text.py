"""Users' text on a terminal."""

import os
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest

COLUMNS = 120


def printable(text: str) -> str:
    """Control characters are shown as escapes, so that a file can't move the cursor or retitle the window."""
    return "".join(char if _is_harmless(char) or char == "\n" else repr(char)[1:-1] for char in text)


def printable_command(command: str) -> str:
    """Escapes them so that a shell reads the same words. `shlex` has put each word that has any in single quotes."""

    def escaped(char: str) -> str:
        return "'$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(char)) + "''"

    return "".join(char if _is_harmless(char) else escaped(char) for char in command)


def command_lines(command: str, width: int) -> list[str]:
    """Breaks a command before its flags, with backslashes, so that a shell reads the lines as the same words."""
    pieces: list[str] = []
    for word in re.findall(r"""(?:'[^']*'|"[^"]*"|[^ ])+""", printable_command(command)):
        if pieces and not word.startswith("--"):
            pieces[-1] += f" {word}"
        else:
            pieces.append(word)
    lines = pieces[:1]
    for piece in pieces[1:]:
        if len(f"{lines[-1]} {piece} \\") <= width:
            lines[-1] += f" {piece}"
        else:
            lines[-1] += " \\"
            lines.append(f"  {piece}")
    return lines


def _is_harmless(char: str) -> bool:
    return char.isprintable() or unicodedata.category(char) == "Zs"


def print_table(lines: list[list[str]], details: Sequence[str] = ()) -> None:
    """Prints whole cells, where rich would cut an id short. A line's `details` are wrapped below it."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    indent = " " * (widths[0] + 2)
    for line, detail in zip_longest(lines, details, fillvalue=""):
        print(printable("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()))
        for part in textwrap.wrap(printable(str(detail)), COLUMNS - len(indent), break_on_hyphens=False):
            print(indent + part)
