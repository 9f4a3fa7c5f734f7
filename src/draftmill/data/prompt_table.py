"""The tables of a tokenize artifact, for the stages that read them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from draftmill.engines import TokenIds
from draftmill.prompts.prompt import Prompt

_PLACE = {"file": pa.string(), "row": pa.int64(), "line": pa.int64(), "turn": pa.int32()}

PROMPTS = "prompts-"
PROMPTS_SCHEMA = pa.schema(
    {
        "sample_id": pa.string(),
        **_PLACE,
        "split_key": pa.float64(),
        "prompt_ids": pa.list_(pa.int32()),
        "messages": pa.large_string(),
        "tools": pa.large_string(),
    }
)
IMPORTED_SCHEMA = pa.schema([*PROMPTS_SCHEMA, ("output_ids", pa.list_(pa.int32())), ("source_id", pa.string())])
REJECTS = "rejects/rows"
REJECTS_SCHEMA = pa.schema({**_PLACE, "kind": pa.string(), "reason": pa.string(), "row_kept": pa.bool_()})


@dataclass(frozen=True)
class Encoded:
    """What a row of the table has beside its place."""

    sample_id: str
    split_key: float
    prompt: Prompt
    token_ids: TokenIds
    adaptations: list[str]
    output_ids: TokenIds | None = None
    source_id: str | None = None


def stored_prompt(row: Mapping[str, Any]) -> Prompt:
    return Prompt(json.loads(row["messages"]), json.loads(row["tools"]))
