"""From a recorded answer's text to the tokens with which the target would have written it.

Prompts are tokenized as the engines do it. Answers go by the model's own `tokenizer.json`, where that splits text
otherwise.
"""

import re
from dataclasses import dataclass

from draftmill.prompts.adapting import lost_parts
from draftmill.prompts.prompt import Answer, Message, Prompt
from draftmill.prompts.rows import UnusableRowError
from draftmill.prompts.templating import ChatTemplate
from draftmill.target import Target

_QUESTION = {"role": "user", "content": "PROBEQUESTION"}
_PLAIN_MARKERS = ("<think>", "</think>")
"""For a model that has no tokens for them, and so writes them as text."""


@dataclass(frozen=True)
class _Frame:
    """What the template writes around an answer's reasoning."""

    header: str
    """The prompt, up to where reasoning would open."""
    opening: str
    closing: str
    is_closed: bool
    """The prompt has closed the reasoning already, since thinking is off."""


class AnswerEncoder:
    """Renders each answer after one fixed question, since templates rewrite a turn once others follow it."""

    def __init__(self, target: Target, template: ChatTemplate) -> None:
        self._template = template
        self._stop_ids = target.stop_token_ids
        self._asked = template.render(Prompt([_QUESTION])).text
        self._asked_ids = template.encode_as_written(self._asked)
        self._markers = target.profile.think or _PLAIN_MARKERS
        ends = [template.control_tokens[token] for token in self._stop_ids if token in template.control_tokens]
        self._end = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        self._frame = self._find_frame()

    def encode(self, answer: Answer) -> list[int]:
        """They end in the template's stop token, unless the answer was cut off."""
        message, reasoning = self._parted(answer.message)
        content = message["content"].strip()
        if not (content or "tool_calls" in message or (reasoning.strip() and answer.was_cut_off)):
            raise UnusableRowError("the answer is empty")
        self._template.check_plain([message, reasoning])
        text = self._text(message, reasoning)
        end = self._end.search(text)
        if end:
            text = text[: end.start() if answer.was_cut_off else end.end()]
        if answer.was_cut_off and "tool_calls" not in message:  # Nothing that the template closes was written.
            said = (message["content"], content) if content else (reasoning, reasoning.strip())
            text = next((text[: text.rindex(words) + len(words)] for words in said if words in text), text)
        # After the prompt, so that a tokenizer doesn't take the answer for the start of a text, and add a space.
        ids = self._template.encode_as_written(self._asked + text)
        start = len(self._asked_ids)
        ids = ids[start:] if ids[:start] == self._asked_ids else self._template.encode_as_written(text)
        if answer.was_cut_off:
            return ids
        stop = (
            answer.stop_token if answer.stop_token in self._stop_ids else ids[-1] if end else self._next_stop(message)
        )
        return [*(ids[:-1] if end else ids), stop]

    def _next_stop(self, answer: Message) -> int:
        """Where no token ends a turn, a model stops by writing the tag of whoever speaks next."""
        results = [
            {"role": "tool", "content": "PROBENEXT", "tool_call_id": call["id"]}
            for call in answer.get("tool_calls", ())
        ]
        following = results or [{"role": "user", "content": "PROBENEXT"}]
        whole = self._template.render_finished(Prompt([_QUESTION, answer, *following]))
        between = whole.partition(_QUESTION["content"])[2].rpartition("PROBENEXT")[0]
        stops = [token for token in self._template.encode(between) if token in self._stop_ids]
        return stops[0] if stops else self._stop_ids[0]

    def _parted(self, message: Message) -> tuple[Message, str]:
        """A server with no parser leaves the reasoning in the content, and some leave the stop token."""
        message = dict(message)
        reasoning = message.pop("reasoning_content", "")
        content = message["content"]
        opening, closing = self._markers
        if not reasoning and self._template.profile.think and (closing in content or content.startswith(opening)):
            reasoning, _, content = content.lstrip().removeprefix(opening).partition(closing)
        end = self._end.search(content)
        if end and not content[end.end() :].strip():
            content = content[: end.start()]
        return message | {"content": content}, reasoning

    def _text(self, message: Message, reasoning: str) -> str:
        # Templates differ in what they call it.
        keys = dict.fromkeys(("reasoning_content", "reasoning", "thinking") if reasoning else (), reasoning)
        whole = self._turn(message | keys)
        if whole.startswith(self._asked) and reasoning.strip() in (text := whole[len(self._asked) :]):
            return text
        # Many templates drop a finished turn's reasoning, or even its markers.
        frame = self._frame
        whole = self._turn(message) if reasoning else whole
        if not whole.startswith(frame.header):
            raise UnusableRowError("the chat template starts a recorded answer otherwise than it asks for one")
        if frame.is_closed and reasoning.strip():
            raise UnusableRowError("the answer has reasoning, and the target's thinking is off; set target.thinking")
        opening, closing = map(re.escape, self._markers)
        body = re.sub(rf"^\s*({opening}\s*)?{closing}\s*", "", whole[len(frame.header) :])
        if frame.is_closed or not (reasoning or self._markers[0] in self._asked[len(frame.header) :]):
            return body.lstrip()
        thought = reasoning.strip() if frame.closing[0].isspace() else reasoning
        return frame.opening + thought + frame.closing + body.lstrip()

    def _turn(self, message: Message) -> str:
        prompt = Prompt([_QUESTION, message])
        whole = self._template.render_finished(prompt)
        # Only the answer counts: the words of a short one can be in the template's own system text.
        own = whole.partition(_QUESTION["content"])[2]
        if message["content"].strip() not in own or any(lost_parts(Prompt([message]), own)):
            raise UnusableRowError("the chat template drops a part of the answer")
        return whole

    def _find_frame(self) -> _Frame:
        opening, closing = self._markers
        before, found, ending = self._asked.rpartition(_QUESTION["content"])
        starts = [ending.index(marker) for marker in self._markers if marker in ending]
        header = before + found + ending[: min(starts, default=None)]
        # Qwen and DeepSeek put the markers on lines of their own, and Kimi doesn't.
        on_lines = f"{opening}\n" in ending or f"{opening}\\n" in self._template.source
        gap = "\n" if on_lines or not self._template.profile.think else ""
        own_opening = "" if opening in ending else opening + gap
        return _Frame(header.rstrip() if starts else header, own_opening, gap + closing + 2 * gap, closing in ending)
