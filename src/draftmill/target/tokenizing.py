"""Calling a tokenizer in the one way that suits both transformers' own and those that ship with a model."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from draftmill.target.profiles import Profile

# Some templates print today's date. The real one would change every prompt each day, and cost all generations.
TEMPLATE_DATE = datetime(2026, 1, 1)


def render(
    tokenizer: Any,
    messages: Sequence[dict[str, Any]],
    tools: Sequence[dict[str, Any]],
    profile: Profile,
    *,
    add_generation_prompt: bool = True,
) -> str:
    # Every argument, because Kimi's tokenizer has other defaults.
    return str(
        tokenizer.apply_chat_template(
            list(messages),
            tools=list(tools) or None,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            strftime_now=TEMPLATE_DATE.strftime,
            **profile.template_args,
        )
    )


def template_source(tokenizer: Any) -> str:
    template = tokenizer.chat_template
    return "\n".join(template.values()) if isinstance(template, dict) else str(template)


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """With no BOS added: the template has written it, if the model has one."""
    # Given any option, Kimi's tokenizer leaves the path that SGLang takes for a slow one, and logs each call.
    if not tokenizer.is_fast and not tokenizer.encode(""):
        return list(tokenizer.encode(text))
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def decode_ids(tokenizer: Any, token_ids: Sequence[int]) -> str:
    if not tokenizer.is_fast:  # For the same reason.
        return str(tokenizer.decode(list(token_ids)))
    return str(tokenizer.backend_tokenizer.decode(list(token_ids), skip_special_tokens=False))
