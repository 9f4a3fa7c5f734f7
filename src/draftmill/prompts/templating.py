"""The target's own chat template, applied once, with nothing lost on the way."""

import copy
import json
import logging
import re
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from draftmill.errors import RecipeError, first_line
from draftmill.prompts.adapting import adapted, lost_call_text, lost_parts
from draftmill.prompts.formats.tools import parameters_of
from draftmill.prompts.prompt import Message, Prompt, TemplateArgs
from draftmill.prompts.rows import UnusableRowError
from draftmill.runtime.hashing import digest
from draftmill.target.profiles import Profile
from draftmill.target.tokenizer import decode_ids, encode_text, render, takes_argument, template_source

logger = logging.getLogger(__name__)

_PART_NAMES = {
    "system": "the system text",
    "tools": "a tool or its parameters",
    "user": "a user turn",
    "assistant": "an assistant turn",
    "calls": "a tool call or its arguments",
    "call_text": "the words beside a tool call",
    "tool": "a tool's result",
}
# For what a template drops only from some prompts, such as the system text after a tool's result.
_REMEDIES = {
    "system": ("system_in_user",),
    "tools": ("tools_in_system",),
    "calls": ("calls_as_text",),
    "call_text": ("text_before_calls", "calls_as_text"),
    "tool": ("calls_as_text",),
}

_MOST_VARIANTS = 256

_SYSTEM = {"role": "system", "content": "PROBESYSTEM"}
_USER = {"role": "user", "content": "PROBEQUESTION"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A text"}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "PROBETOOL", "parameters": _PARAMETERS}}
_CALL = {"id": "functions.probe:0", "type": "function", "function": {"name": "probe", "arguments": {"a": "PROBECALL"}}}
_EXCHANGE: list[Message] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "PROBERESULT", "tool_call_id": _CALL["id"]},
]


@dataclass(frozen=True)
class Rendering:
    text: str
    adaptations: list[str]


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, profile: Profile, find_tokenizer_file: Callable[[], Path | None] = lambda: None
    ) -> None:
        self._tokenizer = tokenizer
        self._find_tokenizer_file = find_tokenizer_file
        self.profile = profile
        self.bos_token_id: int | None = tokenizer.bos_token_id
        # A fast tokenizer changes its own settings as it encodes, so threads take turns.
        self._lock = threading.Lock()
        vocabulary: dict[str, int] = tokenizer.get_vocab()
        self.control_tokens = {vocabulary[t]: t for t in _control_texts(tokenizer, profile) if t in vocabulary}
        """These are kept by their ids."""
        self._control_text = re.compile("|".join(map(re.escape, sorted(self.control_tokens.values()))) or "(?!)")
        self._token_ids = set(vocabulary.values())
        self.longest_token = max(map(len, vocabulary))
        """The length is in characters, or in the bytes that stand for them."""

        self._variants: dict[TemplateArgs, ChatTemplate] = {}
        self._adaptations = self._needed_adaptations()
        self._tools_marker = self._working_tools_marker()
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self.fingerprint = digest(
            type(tokenizer).__name__,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            backend.to_str() if backend else vocabulary,
            dict(profile.template_args),
            sorted(self.control_tokens),
            # A model's own code can render tools otherwise from one revision to the next.
            self._try(Prompt([_USER], [_TOOL]), self._adaptations),
        )

    def check_plain(self, values: Any) -> None:
        if found := self._control_text.search(json.dumps(values, ensure_ascii=False)):
            raise UnusableRowError(f"the text holds {found.group()}, which the model would read as a control token")

    def with_args(self, arguments: TemplateArgs) -> "ChatTemplate":
        """Gives the template as a request with these variables has it. It takes only those that it reads."""
        taken = tuple((name, value) for name, value in arguments if takes_argument(self.source, name))
        if not taken:
            return self
        variant = self._variants.get(taken)
        if variant is None:
            if len(self._variants) >= _MOST_VARIANTS:  # A variable can differ in every request, as a date does.
                self._variants.clear()
            variant = copy.copy(self)
            variant.profile = replace(self.profile, template_args={**self.profile.template_args, **dict(taken)})
            variant._variants = {}
            vars(variant).pop("generation_prompts", None)
            self._variants[taken] = variant
        return variant

    def render(self, prompt: Prompt) -> Rendering:
        self.check_plain([prompt.messages, prompt.tools, prompt.template_args])
        if prompt.template_args:
            return self.with_args(prompt.template_args).render(replace(prompt, template_args=()))
        adaptations = self._adaptations_for(prompt)
        while True:
            try:
                rendering = self._render(prompt, adaptations)
            except UnusableRowError:
                if "calls_as_text" in adaptations:  # A prompt with no calls just fails again.
                    raise
                adaptations.add("calls_as_text")
                continue
            lost = set(lost_parts(prompt, rendering.text))
            lost |= {"call_text"} if lost_call_text(prompt, rendering.text) else set()
            untried = (way for part in sorted(lost) for way in _REMEDIES.get(part, ()) if way not in adaptations)
            remedy = next(untried, None)
            if remedy is None:
                break
            adaptations.add(remedy)
        if lost:
            raise UnusableRowError(f"the chat template dropped {_PART_NAMES[min(lost)]}")
        marker = self._tools_marker if prompt.tools and "tools_in_system" not in adaptations else None
        if marker and marker not in rendering.text:
            raise UnusableRowError("the tokenizer could not render the tools, and fell back on JSON")
        return rendering

    def render_finished(self, conversation: Prompt) -> str:
        """Renders a conversation that ends in an answer, with no request for another."""
        return self._render(conversation, self._adaptations_for(conversation), asks=False).text

    @property
    def source(self) -> str:
        return template_source(self._tokenizer)

    def encode(self, text: str) -> list[int]:
        with self._lock:
            return encode_text(self._tokenizer, text)

    @cached_property
    def own_splitting(self) -> dict[str, Any] | None:
        """Tells how the model's `tokenizer.json` splits text, if transformers splits it otherwise.

        transformers rebuilds that part from the tokenizer's class, and so drops SmolLM2's splitting of digits. Engines
        read prompts through transformers, but the model still writes the tokens that it was trained on.
        """
        if not (self._tokenizer.is_fast and (file := self._find_tokenizer_file())):
            return None
        with self._lock:
            used = json.loads(self._tokenizer.backend_tokenizer.to_str())
        saved = json.loads(Tokenizer.from_file(str(file)).to_str())
        parts = {part: saved[part] for part in ("normalizer", "pre_tokenizer")}
        return None if all(used[part] == value for part, value in parts.items()) else parts

    @cached_property
    def _writer(self) -> Tokenizer | None:
        parts = self.own_splitting
        if parts is None:
            return None
        with self._lock:
            used = json.loads(self._tokenizer.backend_tokenizer.to_str())
        return Tokenizer.from_str(json.dumps(used | parts | {"truncation": None, "padding": None}))

    def encode_as_written(self, text: str) -> list[int]:
        """Gives the tokens with which the model itself would write the text."""
        return list(self._writer.encode(text, add_special_tokens=False).ids) if self._writer else self.encode(text)

    def decode(self, token_ids: Sequence[int]) -> str:
        """A model's vocabulary can have rows that its tokenizer lacks, and those give no text."""
        with self._lock:
            return decode_ids(self._tokenizer, list(filter(self._token_ids.__contains__, token_ids)))

    @cached_property
    def generation_prompts(self) -> dict[str, str]:
        """Gives what the template adds to ask for an answer, after a `user` turn and after a `tool` result."""
        endings = {}
        for role, messages in (("user", [_USER]), ("tool", [_USER, *_EXCHANGE])):
            prompt, _ = adapted(Prompt(messages), self._adaptations)
            try:
                bare = render(self._tokenizer, prompt.messages, [], self.profile, add_generation_prompt=False)
                whole = render(self._tokenizer, prompt.messages, [], self.profile)
            except Exception:  # A template is a program, and can raise anything.
                bare = whole = ""
            endings[role] = whole.removeprefix(bare) if whole.startswith(bare) else ""
        return endings

    def _adaptations_for(self, prompt: Prompt) -> set[str]:
        adaptations = set(self._adaptations)
        if any(message.get("tool_calls", [])[1:] for message in prompt.messages) and not self._takes_parallel_calls:
            adaptations.add("calls_as_text")
        if any(parameters_of(tool["function"]) for tool in prompt.tools) and not self._shows_parameters:
            adaptations.add("tools_in_system")
        return adaptations

    def _render(self, prompt: Prompt, adaptations: Collection[str], *, asks: bool = True) -> Rendering:
        if "calls_as_text" in adaptations:  # Arguments would be quoted twice.
            adaptations = {*adaptations} - {"arguments_as_text"}
        given, applied = adapted(prompt, adaptations)
        try:
            text = render(self._tokenizer, given.messages, given.tools, self.profile, add_generation_prompt=asks)
            return Rendering(text, applied)
        except Exception as error:  # A template is a program, and can raise anything.
            raise UnusableRowError(f"the chat template refused the row: {first_line(error)}") from None

    def _try(self, prompt: Prompt, adaptations: Collection[str]) -> str:
        try:
            return self._render(prompt, adaptations).text
        except UnusableRowError:
            return ""

    def _needed_adaptations(self) -> set[str]:
        """Found by rendering words that can't be there by chance."""
        try:
            if "PROBEQUESTION" not in self._render(Prompt([_USER]), ()).text:
                raise UnusableRowError("the chat template drops the user's turn")
        except UnusableRowError as error:
            raise RecipeError(f"target.model: on a plain question, {error}") from None
        needed: set[str] = set()
        if "PROBESYSTEM" not in self._try(Prompt([_SYSTEM, _USER]), needed):
            needed.add("system_in_user")
        if "PROBETOOL" not in self._try(Prompt([_USER], [_TOOL]), needed):
            needed.add("tools_in_system")
        for way in ((), ("short_call_ids",), ("arguments_as_text",)):
            text = self._try(Prompt([_USER, *_EXCHANGE], [_TOOL]), {*needed, *way})
            if "PROBECALL" in text and "PROBERESULT" in text:
                return {*needed, *way}
        return {*needed, "calls_as_text"}

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        """Llama's template refuses a second call in a turn, and others drop it."""
        second = _CALL | {"id": "functions.probe:1", "function": {"name": "probe", "arguments": {"a": "PROBESECOND"}}}
        call, result = _EXCHANGE
        exchange = [call | {"tool_calls": [_CALL, second]}, result, result | {"tool_call_id": second["id"]}]
        text = self._try(Prompt([_USER, *exchange], [_TOOL]), self._adaptations)
        return "PROBECALL" in text and "PROBESECOND" in text and text.count("PROBERESULT") > 1

    @cached_property
    def _shows_parameters(self) -> bool:
        schema = {"type": "object", "properties": {"PROBENAME": {"type": "string", "description": "A text"}}}
        function = {"name": "probe", "description": "A tool", "parameters": schema | {"required": []}}
        return "PROBENAME" in self._try(Prompt([_USER], [_TOOL | {"function": function}]), self._adaptations)

    def _working_tools_marker(self) -> str | None:
        marker = self.profile.tools_marker
        if marker is None or marker in self._try(Prompt([_USER], [_TOOL]), self._adaptations):
            return marker
        if "tools_ts_str" in template_source(self._tokenizer):
            logger.warning("This tokenizer doesn't render tools as TypeScript, which Kimi-K2.5 was trained on")
        return None


def _control_texts(tokenizer: Any, profile: Profile) -> set[str]:
    """Lists more than the special tokens, since `<think>` and its like are often plain added ones."""
    source = template_source(tokenizer)
    added = tokenizer.added_tokens_decoder.values()
    marks = {t.content for t in added if t.special or (t.content.startswith(("<", "[")) and t.content in source)}
    return marks | {*profile.tokens, *(text for text in tokenizer.get_vocab() if re.fullmatch(r"<\|\w+\|>", text))}
