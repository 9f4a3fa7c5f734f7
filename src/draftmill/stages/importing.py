"""The generate stage of a dataset with `answers: import`: the answers that tokenize has read, and no engine."""

from itertools import islice
from typing import Any

from draftmill.data.prompt_table import PROMPTS
from draftmill.data.settings import GeneratedWith
from draftmill.data.shards import PlannedShard
from draftmill.engines import Completion, GenerationRequest
from draftmill.hashing import digest
from draftmill.integrity.samples import IMPORTED
from draftmill.progress import track
from draftmill.recipe import GenerationSettings
from draftmill.stages.generate import answers_spec, commit_answers, finish_answers
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.tables import read_rows
from draftmill.target import Target

_COLUMNS = ["sample_id", "split_key", "prompt_ids", "output_ids"]


def import_spec(settings: GenerationSettings, target: Target, prompts: Artifact | None, dataset: str) -> Spec:
    """The sampling is the one that most rows state. Where none does, greedy stands for unknown."""
    answers = prompts.manifest.stats["answers"] if prompts else {}
    temperature, top_p = answers.get("sampling") or (0, 1)
    imported_with = GeneratedWith(
        revision=IMPORTED,
        engine=IMPORTED,
        stop_token_ids=list(target.stop_token_ids),
        max_new_tokens=answers.get("longest", 0),
        temperature=temperature,
        top_p=top_p if temperature else 1,
        seed=0,
        shard_rows=settings.shard_rows,
    )
    return answers_spec(imported_with, prompts, dataset)


def import_answers(
    store: Store, settings: GenerationSettings, target: Target, prompts: Artifact, dataset: str
) -> Artifact:
    def build(writer: ArtifactWriter) -> Artifact:
        rows, shards = read_rows(prompts, _COLUMNS, PROMPTS), list[Shard]()
        with track(f"import {dataset}", "answers", prompts.manifest.rows) as meter:
            while group := list(islice(rows, settings.shard_rows)):
                shards.append(_commit(writer, f"samples-{len(shards):05d}", group, target))
                meter.advance(len(group))
        return finish_answers(writer, shards)

    return store.obtain(import_spec(settings, target, prompts, dataset), build)


def _commit(writer: ArtifactWriter, name: str, rows: list[dict[str, Any]], target: Target) -> Shard:
    inputs = digest([row["sample_id"] for row in rows])
    if committed := writer.committed(name, inputs):
        return committed
    writer.computed += len(rows)
    requests = [GenerationRequest(row["sample_id"], row["prompt_ids"], len(row["output_ids"]), 0) for row in rows]
    # By the tokens and not by the source's word, since a stop string or an abort leaves no stop token.
    completions = [
        Completion(
            row["sample_id"],
            row["output_ids"],
            "stop" if row["output_ids"][-1] in target.stop_token_ids else "length",
            [],
        )
        for row in rows
    ]
    split_keys = {row["sample_id"]: row["split_key"] for row in rows}
    return commit_answers(writer, PlannedShard(name, inputs, requests), completions, {}, split_keys, IMPORTED)
