"""A prompt, and a row that gave none."""

from dataclasses import dataclass, field
from typing import Any

from draftmill.hashing import DIGEST_LENGTH, digest

Message = dict[str, Any]


class UnusableRowError(ValueError):
    """This row gives no prompt. The message is the reason."""


@dataclass(frozen=True)
class Prompt:
    """A conversation in OpenAI's form, up to a turn that the assistant answers."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def id(self) -> str:
        return digest(self.messages, self.tools)

    @property
    def split_key(self) -> float:
        """A number in [0, 1] that decides between training and held-out.

        It comes from the first user turn alone, so all turns of a conversation, and one problem under several system
        prompts, spacings or datasets, fall on one side.
        """
        problem = next(message["content"] for message in self.messages if message["role"] == "user")
        return int(digest(" ".join(problem.casefold().split())), 16) / float(16**DIGEST_LENGTH)


@dataclass(frozen=True)
class Reject:
    line: int
    reason: str
