"""The requests in the text that SGLang or vLLM logs. The server's other lines are no rows."""

import re
from collections.abc import Iterator
from typing import Any

from draftmill.errors import DataError
from draftmill.prompts.containers.json_rows import Cell
from draftmill.prompts.containers.streams import Lookahead, lines
from draftmill.prompts.rows import TOO_LONG, UnusableRowError, parse_json

_SGLANG = re.compile(r'(?:\[[^\]]{10,60}\] )?(\{"timestamp": "[^"]*", "event": "request\..*)')
_VLLM = re.compile(
    r".{0,200}?\] (Received request|Request|Generated response) (\S+?)( \(streaming \w+\))?( details)?: "
)
_SGLANG_AS_TEXT = re.compile(r"\] (Receive|Finish): obj=")
_IDS = {name: re.compile(rf".*\b{name}: (\[[\d, ]*\])") for name in ("prompt_token_ids", "output_token_ids")}
_SETTINGS = re.compile(r".*\bparams: SamplingParams\(.*?\btemperature=([\d.]+)(?:, top_p=([\d.]+))?")
_ADAPTER = re.compile(r".*\blora_request: LoRARequest\(lora_name='([^']*)'")
_MOST_OPEN_REQUESTS = 20_000


def is_server_log(head: str) -> bool:
    return any(_SGLANG.match(line) or _VLLM.match(line) or _SGLANG_AS_TEXT.search(line) for line in head.split("\n"))


def read_server_log(text: Lookahead) -> Iterator[Cell]:
    """vLLM logs a call in several lines, so its row comes when its response does."""
    requests: dict[str, tuple[int, dict[str, Any]]] = {}
    answered: set[str] = set()
    has_rows = False
    for number, line in lines(text):
        if line is None:
            yield number, None, TOO_LONG
        elif found := _SGLANG.match(line):
            has_rows = True
            try:
                yield number, parse_json(found[1]), None
            except UnusableRowError as error:
                yield number, None, str(error)
        elif found := _VLLM.match(line):
            has_rows = True
            kind, request_id, streaming, details = found.groups()
            first_line, row = requests.setdefault(request_id, (number, {"vllm_request": request_id}))
            row |= _fields_in(line[found.end() :], kind) | ({"streamed": True} if streaming else {})
            if kind == "Generated response" and not details and "delta" not in (streaming or ""):
                answered.add(request_id)
                yield first_line, dict(row), None
                row.pop("output_token_ids", None)
        if len(requests) > _MOST_OPEN_REQUESTS:
            oldest = next(iter(requests))
            first_line, row = requests.pop(oldest)
            if oldest not in answered:
                yield first_line, row, None
            answered.discard(oldest)
    yield from ((first_line, row, None) for name, (first_line, row) in requests.items() if name not in answered)
    if not has_rows:
        raise DataError(
            "it has no request that can be read. Start SGLang with --log-requests, --log-requests-level 3 and "
            "--log-requests-format json, or vLLM with --enable-log-requests, --enable-log-outputs and "
            "VLLM_LOGGING_LEVEL=DEBUG"
        )


def _fields_in(text: str, kind: str) -> dict[str, Any]:
    """Takes the last match of each pattern, since a user's own text comes first in the line."""
    name = "output_token_ids" if kind == "Generated response" else "prompt_token_ids"
    is_only_text = kind == "Generated response" and re.search(r"""['"], finish_reason: \S+\s*$""", text)
    fields: dict[str, Any] = {}
    if not is_only_text and (ids := _IDS[name].match(text)):
        fields[name] = ids[1]
    if kind == "Received request":
        if settings := _SETTINGS.match(text):
            fields |= {"temperature": settings[1], "top_p": settings[2]}
        adapter = _ADAPTER.match(text)
        fields["lora_name"] = adapter[1] if adapter else ""
    return fields
