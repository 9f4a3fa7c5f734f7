"""A dataset with `answers: import`: tokenize stores its own answers, and generate takes them, with no engine."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from draftmill.engines import Completion, GenerationRequest, TokenIds
from draftmill.integrity.samples import IMPORTED
from draftmill.prompts.answer_tokens import AnswerEncoder
from draftmill.prompts.decoding import DECODED, PromptDecoder
from draftmill.prompts.prompt import Answer, Prompt, TokenRow
from draftmill.prompts.rows import DuplicateError, UnusableRowError
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import GenerationSettings
from draftmill.runtime.hashing import DIGEST_LENGTH, digest
from draftmill.runtime.progress import track
from draftmill.samples.dataset import GeneratedWith
from draftmill.samples.stats import ImportedAnswers, prompt_stats
from draftmill.samples.tables import PROMPTS, Encoded
from draftmill.stages.answer_shards import answers_spec, commit_answers, finish_answers
from draftmill.stages.earlier_tokens import Encode
from draftmill.stages.sharding import PlannedShard, ids_checksum
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.tables import read_rows
from draftmill.target import Target

_OWN_ID = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")

_COLUMNS = ["sample_id", "split_key", "prompt_ids", "output_ids"]


class Importer:
    """Encodes prompts with their answers. `encode_prompt` and `check_length` are those for a prompt alone."""

    def __init__(
        self,
        target: Target,
        template: ChatTemplate,
        encode_prompt: Encode,
        check_length: Callable[[int], None],
        sparing: Callable[[Encode], Encode],
    ) -> None:
        self._shape = target.shape
        self._template = template
        self._encode_prompt, self._check_length = encode_prompt, check_length
        self._encoder_for = lru_cache(64)(lambda arguments: AnswerEncoder(target, template.with_args(arguments)))
        self._encode_text = sparing(self._of_text)
        self._decoder = PromptDecoder(template)
        self._ends = [token for token in target.stop_token_ids if token in template.control_tokens]
        self._sample_ids: set[str] = set()
        self._samplings: Counter[tuple[float, float] | None] = Counter()
        self._longest = 0

    @property
    def stats(self) -> ImportedAnswers:
        commonest = self._samplings.most_common(1)
        return {
            "longest": self._longest,
            "sampling": commonest[0][0] if commonest else None,
            "temperatures": [
                (sampling[0] if sampling else None, rows) for sampling, rows in self._samplings.most_common(64)
            ],
        }

    def encode(self, prompt: Prompt) -> Encoded:
        answer = prompt.answer or Answer()
        encoded = self._of_tokens(prompt, answer, answer.tokens) if answer.tokens else self._encode_text(prompt)
        output_ids = encoded.output_ids
        assert output_ids is not None
        self._check_in_vocabulary(output_ids)
        tokens = len(encoded.token_ids) + len(output_ids)
        if tokens > self._shape.context_length:
            raise UnusableRowError(
                f"the prompt and its answer have {tokens:,} tokens, and the context is {self._shape.context_length:,}"
            )
        if any(end in output_ids[:-1] for end in self._ends):
            raise UnusableRowError("the answer goes on after a stop token")
        sample_id = encoded.sample_id
        if sample_id in self._sample_ids:  # Another answer to the same prompt.
            sample_id = digest(ids_checksum(encoded.token_ids), ids_checksum(output_ids))
        if sample_id in self._sample_ids:
            raise DuplicateError("the same tokens as an earlier row")
        self._sample_ids.add(sample_id)
        self._samplings[answer.sampling] += 1
        self._longest = max(self._longest, len(output_ids))
        return replace(encoded, sample_id=sample_id, source_id=answer.source_id)

    def _of_text(self, prompt: Prompt) -> Encoded:
        answer = prompt.answer or Answer()
        encoded = self._encode_prompt(prompt)
        output_ids = answer.output_ids or self._encoder_for(prompt.template_args).encode(answer)
        return replace(encoded, output_ids=np.array(output_ids, np.int32))

    def _output_of(self, row: TokenRow) -> TokenIds:
        ids = np.asarray(row.output_ids)
        ends = np.flatnonzero(np.isin(ids, self._ends))
        if row.is_from_mask and len(ends) and not self._template.decode(ids[ends[0] + 1 :].tolist()).strip():
            return ids[: ends[0] + 1]
        return ids

    def _of_tokens(self, prompt: Prompt, answer: Answer, row: TokenRow) -> Encoded:
        """A row from another store keeps its id and its side, which decide the order of training."""
        prompt_ids = np.asarray(row.prompt_ids)
        self._check_in_vocabulary(prompt_ids)
        self._check_length(len(prompt_ids))
        decoded, is_whole = self._decoder.decode(row.prompt_ids)
        decoded = replace(decoded, group=prompt.group)
        if answer.source_id and _OWN_ID.fullmatch(answer.source_id):
            sample_id = answer.source_id
        else:
            sample_id = decoded.id if is_whole else digest(ids_checksum(prompt_ids))
        split_key = decoded.split_key if prompt.group or row.split_key is None else row.split_key
        return Encoded(
            sample_id,
            split_key,
            replace(decoded, messages=[m | {DECODED: True} for m in decoded.messages]),
            prompt_ids,
            [],
            self._output_of(row),
        )

    def _check_in_vocabulary(self, ids: TokenIds) -> None:
        outside = ids[(ids < 0) | (ids >= self._shape.vocab_size)]
        if len(outside):
            raise UnusableRowError(f"token {outside[0]} is outside the model's vocabulary of {self._shape.vocab_size}")


def import_spec(settings: GenerationSettings, target: Target, prompts: Artifact | None, dataset: str) -> Spec:
    """The sampling is the one that most rows state. Where none does, greedy stands for unknown."""
    answers = prompt_stats(prompts)["answers"] if prompts else None
    temperature, top_p = answers["sampling"] if answers and answers["sampling"] else (0, 1)
    imported_with = GeneratedWith(
        revision=IMPORTED,
        engine=IMPORTED,
        stop_token_ids=list(target.stop_token_ids),
        max_new_tokens=answers["longest"] if answers else 0,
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
        rows = read_rows(prompts, _COLUMNS, PROMPTS)
        shards = list[Shard]()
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
