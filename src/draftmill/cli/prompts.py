"""`draftmill prompts`: how a source is read. It needs no model, and starts no flow."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any, TextIO

from draftmill.cli.text import printable
from draftmill.errors import DataError
from draftmill.prompts.notices import IGNORED_ANSWERS, describe_open_questions, describe_passed_over
from draftmill.prompts.prompt import Prompt
from draftmill.prompts.reader import Kept, PromptReader, Reject, holds_ignored_answers
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.recipe import load_dataset_settings
from draftmill.runtime.excerpts import shortened

SHOWN_PROMPTS = 5
SHOWN_REJECTS = 20
SHOWN_CHARACTERS = 300


def prompts(source: str, overrides: Sequence[str], *, as_json: bool) -> None:
    dataset = load_dataset_settings(source, overrides)
    found_source = resolve_source(dataset)
    reader = PromptReader(dataset, found_source, lambda prompt: None, may_quote=True)
    notes = sys.stderr if as_json else sys.stdout
    if names := [file.name for file in found_source.files() if file.name]:
        print(printable(f"Files ({len(names):,}): {shortened(', '.join(names), 1000)}"), end="\n\n", file=notes)
    shown = 0
    split_keys: set[float] = set()
    rejects: dict[str, list[Reject]] = {"unusable": [], "duplicate": [], "filtered": []}
    counts: Counter[str] = Counter()
    for item in reader:
        if isinstance(item, Reject):
            counts[item.kind] += 1
            if as_json:
                _print_reject(item, notes)
            elif counts[item.kind] <= (SHOWN_REJECTS if item.kind == "unusable" else 3):
                rejects[item.kind].append(item)
            continue
        split_keys.add(item.prompt.split_key if item.prompt.messages else len(split_keys))  # Token ids need the model.
        if as_json:
            print(json.dumps(_as_json(item.prompt)))
            continue
        shown += 1
        if shown <= SHOWN_PROMPTS:
            print(printable(_described(item)), end="\n\n")
    if shown > SHOWN_PROMPTS:
        print(f"... and {shown - SHOWN_PROMPTS:,} more prompts; --json prints all\n")

    for kind, listed in () if as_json else rejects.items():
        for reject in listed:
            _print_reject(reject, notes)
        if counts[kind] > len(listed):
            print(f"... and {counts[kind] - len(listed):,} more {kind}; --json lists all", file=notes)

    reader.check_named_columns()
    tally = reader.tally
    if not tally.rows_read:
        raise DataError(f"{dataset.source} is empty")
    for envelope, rows in reader.envelopes.most_common():
        print(f"Rows read as {envelope}: {rows:,}", file=notes)
    print(tally.describe(), file=notes)
    if not tally.prompts:
        raise DataError(f"none of the rows of {dataset.source} gave a prompt")
    if notice := describe_passed_over(found_source):
        print(printable(f"Note: {notice}"), file=notes)
    if reader.open_questions:
        print(f"Note: {describe_open_questions(reader.open_questions)}", file=notes)
    if holds_ignored_answers(dataset, found_source):
        print(f"Note: {IGNORED_ANSWERS}", file=notes)
    if len(split_keys) == 1 < tally.rows_kept:
        print("All count as one conversation, and so fall on one side of the split; see `group_by`", file=notes)
    if tally.unusable_share > dataset.max_rejected:
        print(
            f"A run would fail: more rows can't be used than max_rejected, {dataset.max_rejected}, allows", file=notes
        )


def _print_reject(reject: Reject, notes: TextIO) -> None:
    turn = f", turn {reject.turn}" if reject.row_kept and reject.turn else ""
    fate = "set aside" if reject.turn else "left out"
    print(printable(f"{fate}: {reject.place}{turn}: {reject.reason}"), file=notes)


def _as_json(prompt: Prompt) -> dict[str, Any]:
    answer = prompt.answer
    if answer and answer.tokens:
        ids = {"prompt_ids": answer.tokens.prompt_ids.tolist(), "output_ids": answer.tokens.output_ids.tolist()}
        return {
            "id": answer.source_id,
            **ids,
            **dict(zip(("temperature", "top_p"), answer.sampling or (), strict=False)),
        }
    recorded: dict[str, Any] = {"template_args": dict(prompt.template_args)} if prompt.template_args else {}
    if answer:
        recorded |= {"answer": answer.message, "finish_reason": "length" if answer.was_cut_off else "stop"}
        recorded |= dict(zip(("temperature", "top_p"), answer.sampling or (), strict=False))
    return {"id": prompt.id, "messages": prompt.messages, "tools": prompt.tools, **recorded}


def _described(kept: Kept[None]) -> str:
    prompt = kept.prompt
    answer = kept.prompt.answer
    if answer and answer.tokens:
        sizes = f"{len(answer.tokens.prompt_ids):,} prompt ids and {len(answer.tokens.output_ids):,} output ids"
        return f"{answer.source_id or '-'}  {kept.place}: {sizes}"
    parts = [("tools", ", ".join(tool["function"]["name"] for tool in prompt.tools))]
    for message in [*prompt.messages, *([answer.message | {"role": "answer"}] if answer else [])]:
        parts.append((message["role"], message["content"]))
        parts += [("call", json.dumps(call["function"], ensure_ascii=False)) for call in message.get("tool_calls", ())]
    lines = [f"  {label:>9}: {shortened(text, SHOWN_CHARACTERS)}".replace("\n", "\\n") for label, text in parts if text]
    return "\n".join([f"{prompt.id}  {kept.place}, turn {kept.turn}", *lines])
