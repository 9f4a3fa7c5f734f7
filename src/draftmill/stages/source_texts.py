"""A dataset with `regenerate` below 1: tokenize keeps the source's answers, and generate takes a share of them.

A drafter learns the target's distribution at each token, so it can learn on text that the target has only read.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from draftmill.engines import Completion, GenerationRequest
from draftmill.integrity.samples import SOURCE_TEXT
from draftmill.prompts.answer_tokens import AnswerEncoder
from draftmill.prompts.prompt import Answer, Prompt, TemplateArgs
from draftmill.prompts.rows import UnusableRowError
from draftmill.prompts.templating import ChatTemplate
from draftmill.runtime.hashing import digest
from draftmill.samples.tables import Encoded
from draftmill.stages.workspace import Workspace
from draftmill.store.states.index import MIN_OUTPUT_TOKENS
from draftmill.target import Target

_ALWAYS_ANSWERED = 3
"""So many conversations are, since the lowest sound one is held out if no other is."""


def texts_settings(target: Target, template: ChatTemplate) -> list[Any]:
    """Gives what decides the texts' tokens, beside what decides the prompts'."""
    return [list(target.stop_token_ids), target.profile.name, digest(template.own_splitting)]


def answered_below(workspace: Workspace, dataset: str) -> float:
    """Gives the split key below which the target answers. The held-out and validation prompts have the lowest keys."""
    share = next(each.regenerate for each in workspace.recipe.datasets if each.name == dataset)
    return max(share, measured_share(workspace))


def measured_share(workspace: Workspace) -> float:
    """Gives the share of the conversations that are held out, or kept for validation."""
    held_out = workspace.held_out_share
    trainings = [each.training for each in workspace.recipe.trained_drafters]
    validation = max((held_out / 2 if each.validation is None else each.validation for each in trainings), default=0)
    return min(1, round(held_out + validation, 9))


class TextEncoder:
    """Encodes prompts as `encode_prompt` does, each with its source's answer in the target's template."""

    def __init__(self, target: Target, template: ChatTemplate, encode_prompt: Callable[[Prompt], Encoded]) -> None:
        self._target = target
        self._encode_prompt = encode_prompt
        self._encoder_for = lru_cache(64)(lambda arguments: AnswerEncoder(target, template.with_args(arguments)))

    def encode(self, prompt: Prompt) -> Encoded:
        encoded = self._encode_prompt(prompt)
        ids = self._tokens_of(prompt.answer, prompt.template_args) if prompt.answer else []
        is_sound = len(ids) >= MIN_OUTPUT_TOKENS and max(ids) < self._target.shape.vocab_size
        if not is_sound or np.isin(ids[:-1], self._target.stop_token_ids).any():
            return encoded
        return replace(encoded, output_ids=np.array(ids, np.int32))

    def _tokens_of(self, answer: Answer, arguments: TemplateArgs) -> list[int]:
        """Leaves the reasoning out for a target that doesn't reason. Gives nothing if the template refuses the text."""
        plain = replace(answer, message={k: v for k, v in answer.message.items() if k != "reasoning_content"})
        for form in (answer, plain) if self._target.profile.think else (plain,):
            with suppress(UnusableRowError, UnicodeError, TypeError, ValueError):
                return self._encoder_for(arguments).encode(form)
        return []


def source_completions(
    rows: Sequence[Mapping[str, Any]], requests: Sequence[GenerationRequest], below: float, target: Target
) -> dict[str, Completion]:
    """Gives the texts that stand in for the target's answers, cut where those would be."""
    if below == 1:
        return {}
    lowest = sorted({row["split_key"] for row in rows})[:_ALWAYS_ANSWERED]
    completions = {}
    for row, request in zip(rows, requests, strict=True):
        if row.get("output_ids") is not None and row["split_key"] >= below and row["split_key"] not in lowest:
            ids = row["output_ids"][: request.max_new_tokens]
            reason: Literal["stop", "length"] = "stop" if ids[-1] in target.stop_token_ids else "length"
            completions[request.sample_id] = Completion(request.sample_id, ids, reason, [], revision=SOURCE_TEXT)
    return completions
