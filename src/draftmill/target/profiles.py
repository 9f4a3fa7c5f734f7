"""What a family of models expects of a prompt, and how it marks up an answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Pair = tuple[str, str]


@dataclass(frozen=True)
class Profile:
    """Tokens go by their text. Their ids come from the tokenizer."""

    name: str
    end_of_turn: tuple[str, ...] = ()
    think: Pair | None = None
    call: Pair | None = None
    """Around each tool call."""
    call_section: Pair | None = None
    """Around all of a turn's calls."""
    call_arguments: str | None = None
    """This stands between a call's id and its arguments."""
    call_syntax: Literal["id-then-json", "json", "bare-json"] | None = None
    """`json` is an object with the name and the arguments. `bare-json` is that as the whole answer, with no tokens."""
    thinking_switch: str | None = None
    """The template's variable for `target.thinking`."""
    template_args: Mapping[str, Any] = field(default_factory=dict)
    tools_marker: str | None = None
    """Shows that the tokenizer's code rendered the tools, and did not fall back on JSON."""
    # Whole names, because a vision tower has look-alikes.
    embedding_names: tuple[str, ...] = (
        "model.embed_tokens.weight",
        "language_model.model.embed_tokens.weight",
        "model.language_model.embed_tokens.weight",
    )
    head_names: tuple[str, ...] = ("lm_head.weight", "language_model.lm_head.weight")
    norm_names: tuple[str, ...] = (
        "model.norm.weight",
        "language_model.model.norm.weight",
        "model.language_model.norm.weight",
    )
    token_ids: Mapping[str, int] = field(default_factory=dict)
    """These are the ids of the tokens above, once the profile is fitted to a tokenizer."""
    signature: str | None = None
    """A token that this family's template writes in every conversation, and no other family's does."""

    @property
    def tokens(self) -> list[str]:
        named = [*self.end_of_turn, *(self.think or ()), *(self.call or ()), *(self.call_section or ())]
        return [*named, self.call_arguments] if self.call_arguments else named


KIMI_VOCAB_SIZE = 163_840
KIMI_TOKEN_IDS = {
    "[BOS]": 163584,
    "[EOS]": 163585,
    "<|im_end|>": 163586,
    "<|im_user|>": 163587,
    "<|im_assistant|>": 163588,
    "<|im_system|>": 163594,
    "<|tool_calls_section_begin|>": 163595,
    "<|tool_calls_section_end|>": 163596,
    "<|tool_call_begin|>": 163597,
    "<|tool_call_argument_begin|>": 163598,
    "<|tool_call_end|>": 163599,
    "<|im_middle|>": 163601,
    "<think>": 163606,
    "</think>": 163607,
}

KIMI = Profile(
    "kimi-k2.5",
    end_of_turn=("<|im_end|>", "[EOS]"),  # Copies of its config disagree on which of them ends an answer.
    think=("<think>", "</think>"),
    call=("<|tool_call_begin|>", "<|tool_call_end|>"),
    call_section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call_arguments="<|tool_call_argument_begin|>",
    call_syntax="id-then-json",
    thinking_switch="thinking",
    template_args={"thinking": True},
    tools_marker="namespace functions",
    signature="<|im_middle|>",
)
QWEN3 = Profile(
    "qwen3",
    end_of_turn=("<|im_end|>", "<|endoftext|>"),
    think=("<think>", "</think>"),
    call=("<tool_call>", "</tool_call>"),
    call_syntax="json",
    thinking_switch="enable_thinking",
)
LLAMA3 = Profile(
    "llama3",
    end_of_turn=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    call_syntax="bare-json",
    signature="<|eot_id|>",
)
LLAMA4 = Profile("llama4", end_of_turn=("<|eot|>", "<|eom|>", "<|end_of_text|>"), signature="<|header_start|>")
# Its <|end|> closes the reasoning, and the answer goes on.
GPT_OSS = Profile("gpt-oss", end_of_turn=("<|return|>", "<|call|>", "<|endoftext|>"), signature="<|channel|>")
# It has no end token of its own: it stops by opening the next turn.
GLM = Profile(
    "glm",
    end_of_turn=("<|user|>", "<|observation|>", "<|endoftext|>"),
    think=("<think>", "</think>"),
    call=("<tool_call>", "</tool_call>"),
    signature="[gMASK]",
)
MINIMAX_M2 = Profile(
    "minimax-m2",
    end_of_turn=("[e~[",),
    think=("<think>", "</think>"),
    call=("<minimax:tool_call>", "</minimax:tool_call>"),
    signature="]~b]",
)
GEMMA4 = Profile(
    "gemma4",
    end_of_turn=("<turn|>",),
    think=("<|channel>", "<channel|>"),
    call=("<|tool_call>", "<tool_call|>"),
    signature="<|turn>",
)
GENERIC = Profile("generic", think=("<think>", "</think>"), call=("<tool_call>", "</tool_call>"), call_syntax="json")
"""The commonest markup. What a tokenizer lacks of it is left out."""

PROFILES = {each.name: each for each in (KIMI, QWEN3, LLAMA3, LLAMA4, GPT_OSS, GLM, MINIMAX_M2, GEMMA4, GENERIC)}

MARKUPS = (
    GENERIC,
    Profile("mistral", think=("[THINK]", "[/THINK]")),
    Profile(
        "deepseek",
        call=("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"),  # noqa: RUF001
        call_section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),  # noqa: RUF001
    ),
)
"""Markers of reasoning and of calls that any template may bring along, whatever ends its turns."""
