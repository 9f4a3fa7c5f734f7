"""The model card of a drafter, in an export or as it is published."""

import textwrap
from collections.abc import Sequence

from huggingface_hub import ModelCardData


def model_card(title: str, body: str, base_model: str | None, tags: Sequence[str], datasets: Sequence[str] = ()) -> str:
    """`base_model` and `datasets` are names on the hub."""
    front = ModelCardData(
        base_model=base_model, datasets=list(datasets) or None, tags=[*tags, "speculative-decoding", "draftmill"]
    )
    heading = f"{title} drafter for {base_model}" if base_model else f"{title} drafter"
    return f"---\n{front.to_yaml()}\n---\n\n# {heading}\n\n{body}"


def as_code(command: str) -> str:
    """Indents it, since in such a block no character of a folder's name can act as Markdown."""
    return textwrap.indent(command, "    ", lambda _: True)
