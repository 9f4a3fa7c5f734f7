"""Where each kind of log keeps a call's request and its response. An envelope is only data: a few paths."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from draftmill.prompts.formats.fields import parse_if_nested
from draftmill.prompts.formats.paths import value_at
from draftmill.prompts.formats.turns import is_conversation
from draftmill.prompts.rows import FilteredError, column_name


@dataclass(frozen=True)
class Envelope:
    name: str
    columns: tuple[str, ...]
    """A row of this kind has all these columns."""
    when: str
    """It also has a value at this path."""
    request: tuple[str, ...]
    """The request is merged from the objects at these paths. The first to have a key wins."""
    response: str | None = None
    """By default, the response is in a column with one of the usual names."""
    outcome: str = "@"
    """This object has the call's id, status and error."""
    no_call: Mapping[str, str] = field(default_factory=dict)
    """A row with a value at one of these paths holds no call that can be read, for the reason given."""
    answers_in_text: bool = False
    """The logger records failures apart, so a response that is bare text is an answer."""


def _request_in(column: str, keys: str = "messages input prompt contents input_ids") -> Envelope:
    when = " || ".join(f"{column}.{key}" for key in keys.split())
    return Envelope(f"a request under `{column}`", (column,), when, (column,))


_NOT_A_GENERATION = "the row is not a call of a model"
_OTEL_ID = "id: context.span_id || spanId"
_OTEL_ERROR = "error: attributes.error.type, status: status.status_code || status.code == `2` && 'error' || status.code"

LOGGERS = (
    Envelope(
        "SGLang's log",
        ("event", "obj"),
        "starts_with(event, 'request.')",
        ("{input_ids: obj.input_ids}", "obj.sampling_params"),
        "out",
        "{id: rid}",
        {
            "event != 'request.finished'": "the line only notes that a request arrived",
            "obj.image_data || obj.audio_data || obj.video_data": "the request has media, and only text is read",
        },
    ),
    Envelope(
        "vLLM's log",
        ("vllm_request",),
        "vllm_request",
        ("{input_ids: prompt_token_ids, temperature: temperature, top_p: top_p}",),
        "{output_ids: output_token_ids}",
        "{id: vllm_request}",
        {
            "streamed": "vLLM does not log all the token ids of a stream",
            "!prompt_token_ids || !output_token_ids": "the log lacks this request's token ids or its response; "
            "start vLLM with --enable-log-requests, --enable-log-outputs and VLLM_LOGGING_LEVEL=DEBUG",
        },
    ),
    Envelope(
        "LiteLLM's spend log",
        ("proxy_server_request",),
        "proxy_server_request.messages || proxy_server_request.input || proxy_server_request.body || messages[0]",
        ("proxy_server_request.body || proxy_server_request", "{messages: messages[0] && messages}"),
        "response",
    ),
    Envelope(
        "LiteLLM's payload",
        ("messages", "model_parameters"),
        "messages",
        ("{messages: messages}", "model_parameters"),
        outcome="{id: id, status: status, error: error_str, finish_reason: finish_reason}",
    ),
    Envelope(
        "Langfuse's observations",
        ("type", "input", "output"),
        "contains(['GENERATION', 'SPAN', 'EVENT', 'AGENT', 'TOOL', 'CHAIN', 'RETRIEVER', 'EMBEDDING'], type)",
        ("input.messages && input || {input: input}", "modelParameters || model_parameters"),
        "output",
        "{id: id, status: level, error: level == 'ERROR' && (statusMessage || status_message)}",
        {"type != 'GENERATION'": _NOT_A_GENERATION},
        answers_in_text=True,
    ),
    Envelope(
        "OpenInference's spans",
        ("attributes",),
        "attributes.openinference.span.kind",
        ("attributes.input.value", "attributes.llm.invocation_parameters"),
        "attributes.output.value",
        f"{{{_OTEL_ID}, {_OTEL_ERROR}}}",
        {"attributes.openinference.span.kind != 'LLM'": _NOT_A_GENERATION},
        answers_in_text=True,
    ),
    Envelope(
        "OpenTelemetry's spans",
        ("attributes",),
        "attributes.gen_ai.input.messages || context.span_id || spanId",
        (
            "attributes.{messages: gen_ai.input.messages, system: gen_ai.system_instructions, "
            "tools: gen_ai.tool.definitions, temperature: gen_ai.request.temperature, top_p: gen_ai.request.top_p}",
        ),
        "attributes.gen_ai.output.messages[*].{message: @, finish_reason: finish_reason} | {choices: @}",
        f"{{{_OTEL_ID}, {_OTEL_ERROR}}}",
        {"!(attributes.gen_ai.input.messages)": "the span has no gen_ai.input.messages"},
    ),
    Envelope(
        "Bedrock's invocation log",
        ("schematype", "input"),
        "schemaType == 'ModelInvocationLog'",
        ("input.inputBodyJson",),
        "output.outputBodyJson",
        "{id: requestId, error: errorCode}",
        {"!(input.inputBodyJson)": "Bedrock kept the request's body in another file"},
    ),
    Envelope(
        "Vertex's request log",
        ("full_request",),
        "full_request.contents",
        ("full_request",),
        "full_response",
    ),
)
"""Those of other programs, whose columns are found nowhere else."""

WRAPPERS = (
    _request_in("request", "messages"),  # The commonest comes first.
    Envelope(
        "Vertex's batch",
        ("request", "status", "response"),
        "request.contents && type(status) == 'string' && !to_number(status)",
        ("request",),
        "response",
        "{error: !(response.candidates) && status}",
    ),
    *map(_request_in, ("body", "request", "params", "responses_create_params", "request_body")),
    _request_in("input", "messages"),
)
"""Batch files and gateways put the request under one of these names."""

NAMED = Envelope("the recipe's columns", (), "@", ())
REQUEST_COLUMNS = (*(each.columns[0] for each in WRAPPERS), "proxy_server_request", "full_request", "attributes")
"""A table with one of these columns may hold requests."""

ROWS_WITHIN = {"resourceSpans": "resourceSpans[].scopeSpans[].spans[]"}
"""A row with one of these columns holds many rows, at its path."""


@dataclass(frozen=True)
class Call:
    envelope: Envelope
    request: dict[str, Any]
    row: dict[str, Any]

    @property
    def has_only_ids(self) -> bool:
        names = {*map(column_name, self.request)}
        return names.isdisjoint(("messages", "input", "prompt", "contents")) and self.envelope is not NAMED

    @property
    def outcome(self) -> dict[str, Any]:
        return dict(value_at(self.row, self.envelope.outcome))


@lru_cache(256)
def _candidates(keys: tuple[str, ...]) -> list[Envelope]:
    names = {*map(column_name, keys)}
    return [envelope for envelope in (*LOGGERS, *WRAPPERS) if names.issuperset(envelope.columns)]


def may_be_a_log(columns: Collection[str]) -> bool:
    return any(envelope in LOGGERS for envelope in _candidates(tuple(columns)))


def call_in(row: dict[str, Any]) -> Call | None:
    """Unwraps the row by the first envelope that fits it."""
    candidates = _candidates(tuple(row))
    if not candidates:
        return None
    for envelope in candidates:  # Once, since the paths go through these columns again and again.
        row = {
            key: parse_if_nested(cell) if column_name(key) in envelope.columns else cell for key, cell in row.items()
        }
        if value_at(row, envelope.when):
            return Call(envelope, merged_request(row, envelope.request), row)
    return None


def merged_request(row: dict[str, Any], paths: Collection[str]) -> dict[str, Any]:
    request: dict[str, Any] = {}
    for part in (parse_if_nested(value_at(row, path)) for path in paths):
        for key, value in part.items() if isinstance(part, dict) else ():
            if value is not None:
                request.setdefault(key, value)
    return request


def check_is_a_call(call: Call) -> None:
    for path, reason in call.envelope.no_call.items():
        if value_at(call.row, path):
            raise FilteredError(reason)


def batch_part(row: Any) -> Literal["request", "result"] | None:
    """Tells which half of a batch the row is, if it is only one."""
    if not isinstance(row, dict) or row.get("custom_id") is None:
        return None
    has_result = any(row.get(key) for key in ("response", "result", "error"))
    if any(row.get(key) for key in ("body", "params", "request")):
        return None if has_result else "request"
    return "result" if has_result and row.keys() <= {"id", "custom_id", "response", "result", "error"} else None


def suggest_paths(row: Any) -> str | None:
    """Names the places in a row of an unknown log that look like a request's messages and like its response."""
    places = list(_places(row, "", 0))
    conversations = [path for path, value in places if is_conversation(value)]
    if not conversations or "." not in conversations[0]:
        return None
    responses = [
        path
        for path, value in places
        if isinstance(value, dict) and ({"choices", "candidates"} & value.keys() or value.get("role") == "assistant")
    ]
    named = {"messages": conversations[0], "answer": next(iter([*responses, *conversations[1:]]), None)}
    return "try " + " and ".join(f"columns.{key}: {path}" for key, path in named.items() if path)


def _places(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    value = parse_if_nested(value)
    if path:
        yield path, value
    if isinstance(value, dict) and depth < 6:
        for key, item in value.items():
            # Anything else may be a user's text, which must stay out of the logs.
            if isinstance(key, str) and len(key) <= 40 and all(part.isidentifier() for part in key.split(".")):
                yield from _places(item, f"{path}.{key}".lstrip("."), depth + 1)
