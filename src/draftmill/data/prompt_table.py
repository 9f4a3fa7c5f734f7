"""The tables of a tokenize artifact, for the stages that read them."""

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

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
REJECTS = "rejects/rows"
REJECTS_SCHEMA = pa.schema({**_PLACE, "kind": pa.string(), "reason": pa.string(), "row_kept": pa.bool_()})


def stored_prompt(row: Mapping[str, Any]) -> Prompt:
    return Prompt(json.loads(row["messages"]), json.loads(row["tools"]))
