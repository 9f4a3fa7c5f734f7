"""Writes the list of commands in reference/commands.md from the parser. `make docs` runs it, and a test checks it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from draftmill.cli.parser import build_parser

PAGE = Path(__file__).parent / "reference" / "commands.md"

_START = "<!-- `make docs` writes this section from src/draftmill/cli/parser.py. -->\n"
_END = "\n## Run\n"
_EXPLAINED_ABOVE = {"help", "overrides", "as_json", "recipe"}


def _spelled(argument: argparse.Action) -> str:
    value = "" if argument.nargs == 0 else str(argument.metavar) + ("..." if argument.nargs == "+" else "")
    value = f"[{value}]" if argument.nargs == "?" else value
    return " ".join([*argument.option_strings, value]).strip()


def _lines_of(command: argparse.ArgumentParser) -> Iterator[str]:
    positional = [_spelled(each) for each in command._actions if not each.option_strings]
    yield f"\n### `{' '.join([command.prog, *positional])}`\n"
    yield str(command.description)
    own = [each for each in command._actions if each.dest not in _EXPLAINED_ABOVE]
    if own:
        yield ""
    for argument in own:
        yield f"- `{_spelled(argument)}`: {argument.help}"


def commands() -> dict[str, argparse.ArgumentParser]:
    return next(each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction)).choices


def render() -> str:
    before, _, rest = PAGE.read_text().partition(_START)
    listed = "\n".join(line for command in commands().values() for line in _lines_of(command))
    return f"{before}{_START}{listed}\n{rest[rest.index(_END) :]}"


if __name__ == "__main__":
    PAGE.write_text(render())
