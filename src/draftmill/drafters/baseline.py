"""What the n-gram baseline is given, and what it gives back."""

from dataclasses import dataclass
from typing import Any, Protocol

from draftmill.drafters.acceptance import Acceptance
from draftmill.engines import TokenIds


@dataclass(frozen=True)
class Text:
    dataset: str
    split_key: float
    tokens: TokenIds
    prompt_length: int
    sample_id: str = ""

    @property
    def output(self) -> TokenIds:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True)
class Sides:
    learnt: list[Text]
    tuning: list[Text]
    """These are of the training side too. Settings are chosen on them, so that the held-out τ flatters none."""
    held_out: list[Text]


class Tokenizer(Protocol):
    def encode(self, text: str, /) -> list[int]: ...

    def decode(self, token_ids: list[int], /) -> str: ...


@dataclass(frozen=True)
class Baseline:
    corpus: bytes
    """The external corpus, as SGLang loads it."""
    documents: int
    tokens: int
    by_budget: dict[int, dict[str, Any]]
    """This has the best `settings` and their held-out acceptance, for each number of draft tokens."""
    counts: dict[int, list[tuple[Text, Acceptance]]]
    """This has the acceptance on each held-out text, for each number of draft tokens."""
    sweep: list[dict[str, Any]]
    """All the `settings` that were tried, each with its `tau` on the tuning samples."""
