"""Held-out questions, asked again at the end of a long conversation that no drafter has seen.

The earlier questions come from `benchmarks/data/answered/`. The target answers them too, as it would in a real
conversation, unless the sources' answers are asked for. Answers that loop are left out.
"""

import gzip
import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from draftmill.engines import ExtractionRequest, GenerationRequest, Sampling
from draftmill.evaluation.replay import answer_all
from draftmill.prompts.prompt import Prompt
from draftmill.samples.tables import PROMPTS, stored_prompt
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact
from draftmill.store.states import SampleStates
from draftmill.store.tables import read_rows

ANSWERED = Path(__file__).with_name("data") / "answered"
FIRST_UNUSED_ROW = 1000
"""The standard run has the rows before it."""
_FEWEST_TOKENS_A_TURN = 50

Author = Literal["target", "source"]


def ask_in_long_contexts(
    workspace: Workspace,
    prompts: Sequence[Artifact],
    asked: Sequence[SampleStates],
    lengths: Sequence[int],
    author: Author,
) -> dict[str, list[SampleStates]]:
    """Gives the states of the target's new answers there, and of its stored ones. The questions share the `lengths`.

    The stored answers show what the length alone costs, since earlier turns also change how the target answers.
    """
    rows = (row for made in prompts for row in read_rows(made, ["sample_id", "messages", "tools"], PROMPTS))
    questions = {row["sample_id"]: stored_prompt(row) for row in rows}
    conversations = [_earlier_turns(workspace, length, author) for length in lengths]
    requests = []
    for index, sample_id in enumerate(states.sample_id for states in asked):
        messages = conversations[index % len(lengths)] + questions[sample_id].messages
        requests.append(_request(workspace, sample_id, messages))
    stored = {states.sample_id: states.token_ids[states.prompt_length :].tolist() for states in asked}
    return {
        "new answers": _extract(workspace, requests, answer_all(workspace.engine, requests, Sampling())),
        "the stored answers": _extract(workspace, requests, stored),
    }


def _extract(
    workspace: Workspace, requests: Sequence[GenerationRequest], outputs: Mapping[str, Sequence[int]]
) -> list[SampleStates]:
    whole = [
        ExtractionRequest(
            r.sample_id, np.append(r.prompt_ids, outputs[r.sample_id]).astype(np.int32), len(r.prompt_ids)
        )
        for r in requests
    ]
    extracted = workspace.engine.extract([whole], workspace.extraction.layers or ())
    return [states for states in extracted if isinstance(states, SampleStates) and not _loops(states)]


def _earlier_turns(workspace: Workspace, length: int, author: Author) -> list[dict[str, str]]:
    """Draws other questions of the same sources, with their answers, until they have that many tokens."""
    rows = []
    for name in ("code", "math"):
        with gzip.open(ANSWERED / f"{name}.jsonl.gz", "rt") as lines:
            rows += [json.loads(line) for line in lines][FIRST_UNUSED_ROW:]
    random.Random(length).shuffle(rows)
    rows = rows[::-1][: 1 + length // _FEWEST_TOKENS_A_TURN]
    questions = [
        {"role": "user", "content": row.get("question") or f"{row['instruction']}\n\n{row['input']}".strip()}
        for row in rows
    ]
    answers = [row.get("answer") or row["output"] for row in rows]
    if author == "target":
        requests = [_request(workspace, str(number), [question]) for number, question in enumerate(questions)]
        outputs = answer_all(workspace.engine, requests, Sampling())
        answers = [workspace.template.decode(outputs[each.sample_id][:-1]) for each in requests]
    turns: list[dict[str, str]] = []
    for question, answer in zip(questions, answers, strict=True):
        turns += [question, {"role": "assistant", "content": answer}]
        if len(_encode(workspace, [*turns, turns[0]])) >= length:
            break
    return turns


def _request(workspace: Workspace, sample_id: str, messages: list[dict[str, str]]) -> GenerationRequest:
    return GenerationRequest(sample_id, np.array(_encode(workspace, messages), np.int32), workspace.max_new_tokens)


def _encode(workspace: Workspace, messages: list[dict[str, str]]) -> list[int]:
    return workspace.template.encode(workspace.template.render(Prompt(messages, [])).text)


def _loops(states: SampleStates) -> bool:
    """A loop is easy to draft, and would flatter the long contexts."""
    output = states.token_ids[states.prompt_length :].tolist()
    stretches = [tuple(output[start : start + 8]) for start in range(len(output))]
    return len(set(stretches)) < len(stretches) / 2
