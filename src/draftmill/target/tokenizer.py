"""Calling the target's tokenizer, choosing its profile, and checking the tokenizer and the template against that."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from draftmill.errors import RecipeError
from draftmill.recipe import TargetSettings
from draftmill.target.families import UNKNOWN, Family
from draftmill.target.profiles import GENERIC, KIMI, KIMI_TOKEN_IDS, KIMI_VOCAB_SIZE, MARKUPS, PROFILES, QWEN3, Profile

# Some templates print today's date. The real one would change every prompt each day, and cost all generations.
TEMPLATE_DATE = datetime(2026, 1, 1)

_SWITCHES = ("enable_thinking", "thinking")
_OWN_ARGUMENTS = ("messages", "conversation", "tools", "add_generation_prompt", "tokenize", "chat_template")
_QUESTION = {"role": "user", "content": "PROBEQUESTION"}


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


@lru_cache(1024)
def takes_argument(source: str, name: str) -> bool:
    """Tells whether a request may set this variable of the template. None may set an option of transformers."""
    options = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
    return name not in (*_OWN_ARGUMENTS, *options, "strftime_now") and _reads(source, name)


def _reads(source: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w.<\"'/]){re.escape(name)}(?![\w>\"'])", source))


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Encodes with no BOS added: the template has written it, if the model has one."""
    # Given any option, Kimi's tokenizer leaves the path that SGLang takes for a slow one, and logs each call.
    if not tokenizer.is_fast and not tokenizer.encode(""):
        return list(tokenizer.encode(text))
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


def decode_ids(tokenizer: Any, token_ids: Sequence[int]) -> str:
    if not tokenizer.is_fast:  # For the same reason.
        return str(tokenizer.decode(list(token_ids)))
    return str(tokenizer.backend_tokenizer.decode(list(token_ids), skip_special_tokens=False))


def fit_profile(
    settings: TargetSettings,
    model_type: str,
    vocab_size: int,
    tokenizer: Any,
    declared_ids: Mapping[str, int],
    family: Family = UNKNOWN,
) -> Profile:
    """`declared_ids` are those in the tokenizer's config, which the loaded tokenizer must agree with."""
    vocabulary = tokenizer.get_vocab()
    profile = PROFILES[settings.profile] if settings.profile else _recognise(model_type, family, tokenizer, vocabulary)
    expected = {token: declared_ids[token] for token in profile.tokens if token in declared_ids}
    if profile is KIMI and model_type == "kimi_k25" and vocab_size == KIMI_VOCAB_SIZE:
        expected |= KIMI_TOKEN_IDS
    for token, token_id in expected.items():
        found = encode_text(tokenizer, token)
        if found != [token_id]:
            raise RecipeError(
                f"target.model: {token} should be token {token_id}, and {type(tokenizer).__name__} makes it {found}. "
                "Some releases of transformers shift special tokens; use another, and allow target.trust_remote_code"
            )
    if profile.end_of_turn and profile.end_of_turn[0] not in vocabulary:
        raise RecipeError(
            f"target.profile: {profile.name} ends a turn with {profile.end_of_turn[0]}, and this model can't"
        )

    profile = _with_template_args(_within(profile, vocabulary), settings, template_source(tokenizer))
    profile = _with_written_markup(profile, tokenizer, vocabulary)
    if not profile.end_of_turn:
        profile = replace(profile, end_of_turn=_end_of_turn(tokenizer, profile))
    if profile.call_syntax == "json" and not _writes_calls_as_json(tokenizer, profile):
        profile = replace(profile, call_syntax=None)
    return replace(profile, token_ids={token: vocabulary[token] for token in profile.tokens})


def _recognise(model_type: str, family: Family, tokenizer: Any, vocabulary: Mapping[str, int]) -> Profile:
    """Goes by what the template writes. A fine-tuned model keeps its base's tokens, and often uses others."""
    if model_type == "kimi_k25":  # Its tokens are checked whatever the template does.
        return KIMI
    answer = {"role": "assistant", "content": "PROBEANSWER"}
    written = _rendered(tokenizer, GENERIC, [_QUESTION, answer])

    def writes(token: str | None) -> bool:
        return token is not None and token in vocabulary and token in written

    usual = PROFILES[family.profile] if family.profile else QWEN3 if model_type.startswith("qwen3") else None
    if usual and writes(usual.signature or usual.end_of_turn[0]):
        return usual
    return next((p for p in PROFILES.values() if writes(p.signature) and p.end_of_turn[0] in vocabulary), GENERIC)


def _with_written_markup(profile: Profile, tokenizer: Any, vocabulary: Mapping[str, int]) -> Profile:
    """Adds the markers that the template uses and the profile lacks, as when a Llama was taught to reason."""
    source = template_source(tokenizer)
    with_a_call = _after_a_call(tokenizer, profile)
    for markup in (_within(each, vocabulary) for each in MARKUPS):
        if not profile.think and markup.think and any(token in source for token in markup.think):
            profile = replace(profile, think=markup.think)
        if not profile.call and markup.call and markup.call[0] in with_a_call:
            profile = replace(
                profile, call=markup.call, call_section=markup.call_section, call_syntax=markup.call_syntax
            )
    return profile


def _within(profile: Profile, vocabulary: Mapping[str, int]) -> Profile:
    pairs = {name: getattr(profile, name) for name in ("think", "call", "call_section")}
    lacking: dict[str, Any] = {
        name: None for name, pair in pairs.items() if pair and not all(t in vocabulary for t in pair)
    }
    if "call" in lacking or (profile.call_arguments and profile.call_arguments not in vocabulary):
        lacking |= {"call_arguments": None, "call_syntax": None}
    return replace(profile, end_of_turn=tuple(t for t in profile.end_of_turn if t in vocabulary), **lacking)


def _with_template_args(profile: Profile, settings: TargetSettings, source: str) -> Profile:
    """A template ignores a variable that it doesn't know, so a misspelt one would change nothing without a word."""

    is_read = partial(_reads, source)
    switch = next((name for name in (profile.thinking_switch, *_SWITCHES) if name and is_read(name)), None)
    for name in settings.template_args:
        if name in _OWN_ARGUMENTS:
            raise RecipeError(f"target.template_args.{name}: draftmill sets this itself")
        if not is_read(name):
            hint = "; use target.thinking" if switch and "think" in name else ""
            raise RecipeError(f"target.template_args.{name}: the chat template never reads this{hint}")
    arguments = {name: value for name, value in profile.template_args.items() if is_read(name)} | settings.template_args
    if settings.thinking is not None:
        if switch is None:
            raise RecipeError("target.thinking: the chat template has no switch for this")
        arguments[switch] = settings.thinking
    return replace(profile, thinking_switch=switch, template_args=arguments)


def _rendered(tokenizer: Any, profile: Profile, messages: list[dict[str, Any]]) -> str:
    try:
        return render(tokenizer, messages, [], profile, add_generation_prompt=False)
    except Exception:  # A template is a program, and can raise anything.
        return ""


def _after_an_answer(tokenizer: Any, profile: Profile, answer: dict[str, Any]) -> str:
    return _rendered(tokenizer, profile, [_QUESTION, {"role": "assistant", **answer}]).partition("PROBEQUESTION")[2]


def _after_a_call(tokenizer: Any, profile: Profile) -> str:
    call = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
    return _after_an_answer(tokenizer, profile, {"content": "", "tool_calls": [call]})


def _end_of_turn(tokenizer: Any, profile: Profile) -> tuple[str, ...]:
    """Many fine-tuned models end a turn with a token that none of their configs names."""
    ending = _after_an_answer(tokenizer, profile, {"content": "PROBEANSWER"}).partition("PROBEANSWER")[2].lstrip()
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return tuple(sorted((token for token in special if ending.startswith(token)), key=len)[-1:])


def _writes_calls_as_json(tokenizer: Any, profile: Profile) -> bool:
    text = _after_a_call(tokenizer, profile)
    return profile.call is not None and bool(re.match(r"[\s\[]*\{", text.partition(profile.call[0])[2]))
