"""The keys of one entry of `datasets`, and the catalog, B1-B8, whose sets need only a name."""

import codecs
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from draftmill.recipe.base import MAX_SEED, Settings, as_list

CATALOG: dict[str, dict[str, Any]] = {
    "B1_glaive": {
        "source": "hf://glaiveai/glaive-function-calling-v2",
        "limit": 10_000,
        "later_turns": 2,  # Only a third of first replies are calls.
    },
    "B2_opencodeinstruct": {"source": "hf://nvidia/OpenCodeInstruct", "config": "train", "limit": 15_000},
    "B3_magicoder": {"source": "hf://ise-uiuc/Magicoder-Evol-Instruct-110K", "limit": 10_000},
    "B4_mixturethoughts": {"source": "hf://open-r1/Mixture-of-Thoughts", "config": "math", "limit": 10_000},
    "B5_openthoughts": {
        "source": "hf://open-thoughts/OpenThoughts-114k",
        "config": "metadata",  # The default one has a system prompt that orders its own reasoning markers.
        "where": {"domain": "math"},
        "limit": 10_000,
    },
    "B6_ultrachat": {
        "source": "hf://HuggingFaceH4/ultrachat_200k",
        "split": "train_sft",
        "limit": 15_000,
        "later_turns": 2,
    },
    "B7_sharegpt": {
        "source": "hf://Aeala/ShareGPT_Vicuna_unfiltered",
        "files": "ShareGPT_V4.3_unfiltered_cleaned_split.json",
        "group_by": "id",
        "numbered_pieces": True,
        "limit": 10_000,
        "later_turns": 2,
        # A piece that was cut from a long conversation can hold no user turn at all.
        "max_rejected": 0.2,
    },
    "B8_sweagent": {
        "source": "hf://nebius/SWE-agent-trajectories",
        "group_by": "instance_id",
        "limit": 8_000,
        "later_turns": 2,
    },
}

HUB_SCHEME = "hf://"

Container = Literal["jsonl", "json", "parquet", "csv", "tsv", "text", "server_log"]
Format = Literal["openai", "sharegpt", "trajectory", "alpaca", "glaive", "column"]


class ColumnSettings(Settings):
    """Which columns hold what, where their names don't say. Each can be a path, such as `payload.body.messages`."""

    prompt: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """The column with the user's turn. Several are joined by a blank line."""
    messages: str | None = None
    """The column with a conversation."""
    system: str | None = None
    """The column with the system text."""
    tools: str | None = None
    """The column with the tools."""
    answer: str | None = None
    """The column with the answer, for `answers: import`."""
    ignore: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Columns that are no part of the prompt despite their names, such as an `image` that names a Docker image."""


class DatasetSettings(Settings):
    """One source of prompts."""

    name: str
    """Up to 64 letters, digits, `_`, `.` and `-`.

    A name from the catalog, such as B1_glaive, brings the other keys with it.
    """
    source: str = Field(min_length=1)
    """A file, folder or glob; an s3:// URL; or a set on the hub, as hf://owner/name."""
    revision: str | None = None
    """A branch, tag or commit of a hub set."""
    config: str | None = None
    """One of the configs that the set's card lists."""
    split: str | None = None
    """One of the set's splits."""
    files: str | None = None
    """A glob within the folder or hub set, in place of `config` and `split`."""
    container: Container | None = None
    """The file format, where it is not recognised."""
    encoding: str | None = None
    """The encoding of text that is not UTF-8, -16 or -32, such as cp1252."""
    format: Format | None = None
    """The shape of the rows, where it is not recognised."""
    columns: ColumnSettings = ColumnSettings()
    where: dict[str, Annotated[tuple[str | bool, ...], BeforeValidator(as_list)]] = Field(default_factory=dict)
    """Keeps only rows with these values, in any letter case: `{domain: math, level: [4, 5]}`. A key can be a path."""
    limit: int | None = Field(None, ge=1)
    """Takes this many rows from the top; or, with `shuffle`, a sample of this many prompts."""
    shuffle: bool | None = None
    """With `limit`, takes a seeded sample in place of the first rows.

    It is on by default for hub sets, and for catalog sets that keep their own limit.
    """
    seed: int = Field(0, ge=0, le=MAX_SEED)
    """Decides the sample, and which later turns are taken."""
    turn: Literal["first", "last"] = "first"
    """Which turn of a conversation is the prompt. `last` suits few-shot rows and logs of requests."""
    later_turns: int = Field(0, ge=0)
    """How many of a conversation's later turns become prompts too. The catalog's conversations have 2."""
    group_by: str | None = None
    """A column whose equal values mark one conversation or problem, which stays on one side of the split."""
    numbered_pieces: bool = False
    """The values of `group_by` are like abc_0 and abc_7, and only the part before the number counts."""
    answers: Literal["generate", "import"] | None = None
    """Whether the target writes the answers, as it does by default, or the source's own are taken."""
    regenerate: float = Field(1, ge=0, le=1)
    """The share of the prompts that the target answers. The others keep the source's answer, on which it teaches.

    Held-out and validation prompts are always among them, and a row with no answer is regenerated too.
    """
    answer_temperature: float | None = Field(None, ge=0, le=2)
    """The temperature of imported answers whose rows don't state one, by default `generation.temperature`.

    It changes no answer, and is used to check that the target wrote them.
    """
    max_prompt_tokens: int | None = Field(None, ge=1)
    """Longer prompts are set aside."""
    max_rejected: float = Field(0.05, ge=0, le=1)
    """The dataset fails if a larger share of its rows can't be used. Duplicates and filtered rows don't count."""
    weight: float = Field(1, ge=0, le=100)
    """How many times an epoch trains on each sample. 0.5 takes another half each epoch, and 0 only evaluates."""

    @property
    def imports_answers(self) -> bool:
        return self.answers == "import"

    @property
    def teaches_on_text(self) -> bool:
        return self.regenerate < 1

    @property
    def is_sampled(self) -> bool:
        return self.limit is not None and (self.source.startswith(HUB_SCHEME) if self.shuffle is None else self.shuffle)

    @model_validator(mode="before")
    @classmethod
    def _from_the_catalog(cls, fields: Any) -> Any:
        fields = {"name": fields} if isinstance(fields, str) else fields
        if not isinstance(fields, dict) or (entry := CATALOG.get(str(fields.get("name")))) is None:
            return fields
        entry = entry | {"answers": "generate"}  # These sets' answers are other models', so they draw no notice.
        # A quota is for a sample, also from a local copy of the set.
        return entry | ({} if "limit" in fields else {"shuffle": True}) | fields

    @model_validator(mode="after")
    def _imports_or_regenerates(self) -> Self:
        if self.imports_answers and self.teaches_on_text:
            raise ValueError("`regenerate` is for another model's answers, and `answers: import` for the target's own")
        return self

    @field_validator("where", mode="before")
    @classmethod
    def _nested_keys_as_paths(cls, where: Any) -> Any:
        """`--set where.request.model=x` gives a nested mapping."""
        return dict(_flattened(where)) if isinstance(where, dict) else where

    @field_validator("name")
    @classmethod
    def _usable_as_a_folder(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise ValueError("use 1 to 64 letters, digits, '_', '.' or '-', and don't start with '.' or '-'")
        return name

    @field_validator("source")
    @classmethod
    def _known_scheme(cls, source: str) -> str:
        return checked_source(source)

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except LookupError:
            raise ValueError("no such text encoding; try cp1252, shift_jis or gb18030") from None
        return encoding and codecs.lookup(encoding).name


def _flattened(mapping: dict[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from ((f"{key}.{path}", each) for path, each in _flattened(value))
        else:
            yield key, value


def checked_source(source: str) -> str:
    if source.startswith(HUB_SCHEME):
        found = re.fullmatch(r"hf://(?:datasets/)?([\w.-]+/[\w.-]+)/?", source)
        if not found:
            raise ValueError("a hub set is hf://owner/name; `revision`, `config`, `split` and `files` choose within it")
        return HUB_SCHEME + found[1]
    if "://" in source and not re.fullmatch(r"s3://[\w.-]+(/.*)?", source):
        raise ValueError("use a path, s3://bucket/key or hf://owner/name; credentials come from the environment")
    return source
