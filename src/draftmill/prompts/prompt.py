"""A conversation, and the prompts that it holds."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from draftmill.hashing import DIGEST_LENGTH, digest

Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    """A conversation in OpenAI's form, up to a turn that the assistant answers."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    group: str | None = None
    """What the source calls its conversation or problem."""

    @cached_property
    def id(self) -> str:
        return digest(self.messages, self.tools)

    @property
    def split_key(self) -> float:
        """A number in [0, 1] that decides between training and held-out.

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

    def prompt_lengths(self) -> list[int]:
        """For each turn that the assistant answers, how many messages come before its answer."""
        lengths, awaited = [], False
        for index, message in enumerate(self.messages):
            if message["role"] == "assistant" and awaited and not self.last_only:
                lengths.append(index)
            if message["role"] != "system":
                awaited = message["role"] != "assistant"
        # The faulty turn may have been part of the question.
        return [*lengths, len(self.messages)] if awaited and not self.fault else lengths
