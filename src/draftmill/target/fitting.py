"""Choosing a target's profile, and holding its tokenizer and template to it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from draftmill.errors import RecipeError
from draftmill.recipe import TargetSettings
from draftmill.target.profiles import GENERIC, KIMI, KIMI_TOKEN_IDS, KIMI_VOCAB_SIZE, LLAMA3, PROFILES, QWEN3, Profile
from draftmill.target.tokenizing import encode_text, render, template_source

_SWITCHES = ("enable_thinking", "thinking")
_OWN_ARGUMENTS = ("messages", "conversation", "tools", "add_generation_prompt", "tokenize", "chat_template")


def fit_profile(
    settings: TargetSettings, model_type: str, vocab_size: int, tokenizer: Any, declared_ids: Mapping[str, int]
) -> Profile:
    """`declared_ids` are those in the tokenizer's config, which the loaded tokenizer must agree with."""
    vocabulary = tokenizer.get_vocab()
    profile = PROFILES[settings.profile] if settings.profile else _recognise(model_type, vocabulary)
    expected = {token: declared_ids[token] for token in profile.tokens if token in declared_ids}
    if profile is KIMI and model_type == "kimi_k25" and vocab_size == KIMI_VOCAB_SIZE:
        expected |= KIMI_TOKEN_IDS
    for token, token_id in expected.items():
        if (found := encode_text(tokenizer, token)) != [token_id]:
            raise RecipeError(
                f"target.model: {token} should be token {token_id}, and {type(tokenizer).__name__} makes it {found}. "
                "Some releases of transformers shift special tokens; use another, and allow target.trust_remote_code"
            )
    if profile.end_of_turn and profile.end_of_turn[0] not in vocabulary:
        raise RecipeError(
            f"target.profile: {profile.name} ends a turn with {profile.end_of_turn[0]}, and this model can't"
        )

    profile = _with_template_args(_within(profile, vocabulary), settings, template_source(tokenizer))
    if not profile.end_of_turn:
        profile = replace(profile, end_of_turn=_end_of_turn(tokenizer, profile))
    if profile.call_syntax == "json" and not _writes_calls_as_json(tokenizer, profile):
        profile = replace(profile, call_syntax=None)
    return replace(profile, token_ids={token: vocabulary[token] for token in profile.tokens})


def _recognise(model_type: str, vocabulary: Mapping[str, int]) -> Profile:
    if model_type == "kimi_k25" or "<|im_middle|>" in vocabulary:
        return KIMI
    if model_type.startswith("qwen3") and "<|im_end|>" in vocabulary:
        return QWEN3
    return LLAMA3 if "<|eot_id|>" in vocabulary else GENERIC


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

    def is_read(name: str) -> bool:
        return bool(re.search(rf"(?<![\w.<\"'/]){re.escape(name)}(?![\w>\"'])", source))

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


def _after_an_answer(tokenizer: Any, profile: Profile, answer: dict[str, Any]) -> str:
    messages = [{"role": "user", "content": "PROBEQUESTION"}, {"role": "assistant", **answer}]
    try:
        return render(tokenizer, messages, [], profile, add_generation_prompt=False).partition("PROBEQUESTION")[2]
    except Exception:  # A template is a program, and can raise anything.
        return ""


def _end_of_turn(tokenizer: Any, profile: Profile) -> tuple[str, ...]:
    """Many fine-tuned models end a turn with a token that none of their configs names."""
    ending = _after_an_answer(tokenizer, profile, {"content": "PROBEANSWER"}).partition("PROBEANSWER")[2].lstrip()
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return tuple(sorted((token for token in special if ending.startswith(token)), key=len)[-1:])


def _writes_calls_as_json(tokenizer: Any, profile: Profile) -> bool:
    call = {"id": "probecall", "type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
    text = _after_an_answer(tokenizer, profile, {"content": "", "tool_calls": [call]})
    return profile.call is not None and text.partition(profile.call[0])[2].lstrip().startswith("{")
