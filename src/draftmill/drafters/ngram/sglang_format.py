"""The file that SGLang's `--speculative-ngram-external-corpus-path` names: one JSON string a line."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ExternalCorpus:
    jsonl: bytes
    documents: list[list[int]]  # What SGLang's loader gets from each line.
    tokens: int  # What it counts against its limit: those, and a separator between each two documents.


def external_corpus(texts: Iterable[str], encode: Callable[[str], list[int]], max_tokens: int) -> ExternalCorpus:
    """Takes whole texts in order, until the next would pass `max_tokens`. `encode` must add no special tokens.

    A text with no tokens, or with too many to fit even alone, is left out. SGLang refuses a corpus with no documents.
    """
    if max_tokens < 1:
        raise ValueError(f"max_tokens must be positive, not {max_tokens}")
    lines: list[bytes] = []
    documents: list[list[int]] = []
    tokens = 0
    for text in map(_well_formed, texts):
        ids = list(encode(text))
        if not 0 < len(ids) <= max_tokens:
            continue
        cost = len(ids) + bool(documents)
        if tokens + cost > max_tokens:
            break
        # Escaped to ASCII, so that no reader can take a character of the text for the end of a line.
        lines.append(json.dumps(text).encode() + b"\n")
        documents.append(ids)
        tokens += cost
    return ExternalCorpus(b"".join(lines), documents, tokens)


def _well_formed(text: str) -> str:
    """Joins surrogate pairs, as reading JSON would, and replaces lone surrogates, which tokenizers refuse."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
