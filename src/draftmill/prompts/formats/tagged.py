"""Tools, calls and results that a row has written into its text, as Hermes does with tags.

The target has its own way to write each. Left in the text, they would be declared twice, or read as control tokens.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from draftmill.prompts.formats.fields import folded, holds, unpacked
from draftmill.prompts.formats.parts import Result
from draftmill.prompts.formats.tools import merge_tools, name_and_arguments, parameters_of, to_tools
from draftmill.prompts.prompt import Message, Tool
from draftmill.prompts.rows import UnusableRowError

_TAG = re.compile(r"</?(tools|tool_call|tool_response)>")
_SENTENCE = re.compile(r".*?(?:[.!?](?=\s|[A-Z][a-z]+ )|$)\s*", re.MULTILINE)
_LEAD_IN = re.compile(r"(# tools|(here are )?(the )?(available )?(tools|functions):)", re.I)
_VALUE_START = re.compile(r"""(\[\s*)?\{\s*["']""")
_BRACKET = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[][{}]""", re.DOTALL)
# What starts like an object and is none may be read to the end of the text, again and again.
_MOST_CHARACTERS_IN_VAIN = 500_000


@dataclass(frozen=True)
class _SystemText:
    text: str
    tools: list[Tool]
    had_instructions: bool = False
    """It told the model how to write the tags."""


def take_calls(text: str) -> tuple[str, list[Any]]:
    """Gives an assistant's text without its tagged calls, and the calls. A tag around anything else stays."""
    calls: list[Any] = []

    def taken(block: re.Match[str]) -> str:
        with suppress(UnusableRowError):
            found = _only_values(block[1])
            if found and all(name_and_arguments(call) for call in found):
                calls.extend(found)
                return ""
        return block[0]

    rest = _blocks("tool_call").sub(taken, text) if "</tool_call>" in text else text
    return rest.strip() if calls else text, calls


def take_results(text: str) -> tuple[str, list[Result]]:
    """Gives the text of a turn that opens with tagged results, without them, and those."""
    if not text.lstrip().startswith("<tool_response>"):
        return text, []
    pattern = _blocks("tool_response")
    results = []
    for block in pattern.finditer(text):
        named = re.match(r"""\s*\{\s*["']name["']:\s*["']([^"']+)""", block[1])
        results.append(Result(block[1].strip(), name=named and named[1]))
    return pattern.sub("", text).strip() if results else text, results


def declared_once(messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool], list[str]]:
    """Gives the messages and the tools, with no tool in both; and what had to be left out for that."""
    kept = []
    had_instructions = False
    for message in messages:
        if message["role"] != "system":
            kept.append(message)
            continue
        system = _take_tools(message["content"], tools)
        tools = merge_tools(tools, system.tools)
        had_instructions = had_instructions or system.had_instructions
        if system.text:
            kept.append(message | {"content": system.text})
    left_out = ["the system text's sentences about tool tags, since the target has its own way"] * had_instructions
    if tools and kept and kept[0]["role"] == "system" and _spells_out(kept[0]["content"], tools):
        return kept, [], [*left_out, "the list of tools, since the system text declares them all"]
    return kept, tools, left_out


def _take_tools(system: str, declared: list[Tool]) -> _SystemText:
    """Takes out of a system text the tools between tags, copies of the `declared` ones, and the words about tags."""
    tools: list[Tool] = []
    has_block = False

    def taken(block: re.Match[str]) -> str:
        nonlocal has_block
        with suppress(UnusableRowError):
            found = _only_values(block[1])
            if found or block[1].strip() == "[]":
                tools.extend(to_tools(found))
                has_block = True
                return "\n"
        return block[0]

    text = _blocks("tools").sub(taken, system) if "</tools>" in system else system
    if not has_block and any(len(block[1].split()) > 2 for block in _blocks("tools").finditer(text)):
        return _SystemText(system, [])  # They are declared in a language of the row's own, and called in it too.
    text = _without_copies(text, declared)
    if text == system and not (declared and "<tool_call>" in text):
        return _SystemText(system, [])
    has_instructions = bool(_TAG.search(text))
    text = _blocks("tool_(?:call|response)").sub(lambda block: "\n" if "{" in block[1] else block[0], text)
    sentences = (s for s in _SENTENCE.findall(text) if not _TAG.search(s) and not _LEAD_IN.fullmatch(s.strip()))
    return _SystemText(re.sub(r"\n\s*\n", "\n\n", "".join(sentences)).strip(), tools, has_instructions)


def _spells_out(system: str, tools: list[Tool]) -> bool:
    """Tells whether a system text declares all these tools in words of its own: each name, parameter and
    description."""
    names = []
    descriptions = []
    for function in (tool["function"] for tool in tools):
        if function["name"] not in system:
            return False
        parameters = parameters_of(function)
        names += [function["name"], *parameters]
        described = (each for each in (function, *parameters.values()) if isinstance(each, dict))
        descriptions += [folded(str(each["description"])) for each in described if "description" in each]
    rest = folded(system)
    if len(" ".join(descriptions).split()) < 2 or not all(holds(rest, description) for description in descriptions):
        return False
    for description in sorted(descriptions, key=len, reverse=True):  # A name that is only in one declares nothing.
        rest = rest.replace(description, " ")
    return all(holds(rest, str(name)) for name in names)


def _blocks(tag: str) -> re.Pattern[str]:
    """Never across another opening tag, since a text often names the tag before it uses it."""
    return re.compile(rf"<{tag}>((?:(?!</?{tag}>).)*+)</{tag}>", re.DOTALL)


def _without_copies(text: str, declared: list[Tool]) -> str:
    if not any(tool["function"]["name"] in text for tool in declared):
        return text
    pieces = []
    start = 0
    for (first, last), values in _values_in(text):
        with suppress(UnusableRowError):
            if values and all(tool in declared for tool in to_tools(values)):
                pieces.append(text[start:first])
                start = last
    return "\n".join([*pieces, text[start:]])


def _only_values(text: str) -> list[Any]:
    """Gives the objects that the text is made of, in a list or one after another. Empty if it has anything else."""
    values: list[Any] = []
    start = 0
    for (first, last), found in _values_in(text):
        if _has_words(text[start:first]):
            return []
        values = values + found
        start = last
    return [] if _has_words(text[start:]) else values


def _has_words(between: str) -> bool:
    return bool(between.replace("\\n", "").strip(", \t\r\n"))  # Some sets have their line ends escaped twice.


def _values_in(text: str) -> Iterator[tuple[tuple[int, int], list[Any]]]:
    """Finds objects and lists of objects, written as JSON or as Python, and where each starts and ends."""
    position = in_vain = 0
    while in_vain < _MOST_CHARACTERS_IN_VAIN and (opening := _VALUE_START.search(text, position)):
        depth = 0
        end = len(text)
        for mark in _BRACKET.finditer(text, opening.start()):
            depth += (mark[0] in ("[", "{")) - (mark[0] in ("]", "}"))
            if not depth:
                end = mark.end()
                break
        try:
            value = unpacked(text[opening.start() : end])
        except UnusableRowError:
            position = opening.end()
            in_vain = in_vain + end - opening.start()
        else:
            yield (opening.start(), end), value if isinstance(value, list) else [value]
            position = end
