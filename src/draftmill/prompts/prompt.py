"""A conversation, and the prompts that it holds."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from draftmill.runtime.hashing import DIGEST_LENGTH, checksum, digest

Message = dict[str, Any]
Tool = dict[str, Any]
TemplateArgs = tuple[tuple[str, str | float], ...]
"""These are a request's own variables for the chat template, in the order of their names."""


@dataclass(frozen=True)
class TokenRow:
    prompt_ids: "array[int]"
    output_ids: "array[int]"
    split_key: float | None = None
    is_from_mask: bool = False
    """A loss mask may also cover the line break that a template puts after the stop token."""


@dataclass(frozen=True)
class Answer:
    """An answer that the source has recorded: a message, or else token ids with their prompt's."""

    message: Message = field(default_factory=dict)
    tokens: TokenRow | None = None
    output_ids: "array[int] | None" = None
    """The message's exact tokens are here, if the source has those but not its prompt's."""
    was_cut_off: bool = False
    stop_token: int | None = None
    source_id: str | None = None
    """What the source calls its row."""
    sampling: tuple[float, float] | None = None
    """The temperature and top-p, if the row states them."""

    @property
    def id(self) -> str:
        if self.tokens:
            return checksum(self.tokens.prompt_ids.tobytes()) + checksum(self.tokens.output_ids.tobytes())
        return digest(self.message)


@dataclass(frozen=True)
class Prompt:
    """A conversation in OpenAI's form, up to a turn that the assistant answers."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    group: str | None = None
    """What the source calls its conversation or problem."""
    answer: Answer | None = None
    """There is one with `answers: import`, and there may be one with `regenerate`."""
    template_args: TemplateArgs = ()

    @cached_property
    def id(self) -> str:
        return digest(self.messages, self.tools, *self.template_args)

    @property
    def split_key(self) -> float:
        """Gives a number in [0, 1] that decides between training and held-out.

        It comes from the group, or else the first user turn alone. So all turns of a conversation, and one problem
        under several system prompts, spacings or datasets, fall on one side.
        """
        problem = self.group or self.texts("user")[0]
        return int(digest(" ".join(problem.casefold().split())), 16) / float(16**DIGEST_LENGTH)

    def texts(self, role: str) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == role]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    fault: str | None = None
    """What was wrong with the turn after the last of `messages`. The turns before it are sound."""
    last_only: bool = False
    """The row names its question, and the turns before that are only its history."""
    left_out: tuple[tuple[int, str], ...] = ()
    """What the row says that no prompt can hold: the turn, or 0 for what comes before the first, and the reason."""
    answers: Mapping[int, list[Answer]] = field(default_factory=dict)
    """With `answers: import`, these are kept by the length of their prompt. The other turns are then no prompts."""
    template_args: TemplateArgs = ()
    texts: Mapping[int, Answer] = field(default_factory=dict)
    """With `regenerate`, these are the answers that some of its prompts have, by the prompt's length."""

    def prompt_lengths(self) -> list[int]:
        """Gives the number of messages before each turn that the assistant answers."""
        if self.answers:
            return list(self.answers)
        lengths = []
        awaited = False
        for index, message in enumerate(self.messages):
            if message["role"] == "assistant" and awaited and not self.last_only:
                lengths.append(index)
            if message["role"] != "system":
                awaited = message["role"] != "assistant"
        # The faulty turn may have been part of the question.
        return [*lengths, len(self.messages)] if awaited and not self.fault else lengths
