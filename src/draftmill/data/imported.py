"""A dataset's own answers, as the tokenize stage stores them."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from draftmill.data.prompt_table import Encoded
from draftmill.data.shards import ids_checksum
from draftmill.engines import TokenIds
from draftmill.hashing import DIGEST_LENGTH, digest
from draftmill.prompts.answer_tokens import AnswerEncoder
from draftmill.prompts.decoding import DECODED, PromptDecoder
from draftmill.prompts.prompt import Answer, Prompt, TokenRow
from draftmill.prompts.rows import DuplicateError, UnusableRowError
from draftmill.prompts.templating import ChatTemplate
from draftmill.target import Target

_OWN_ID = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")


class Importer:
    """Encodes prompts with their answers. `encode_prompt` and `check_length` are those for a prompt alone."""

    def __init__(
        self,
        target: Target,
        template: ChatTemplate,
        encode_prompt: Callable[[Prompt], Encoded],
        check_length: Callable[[int], None],
    ) -> None:
        self._shape, self._template = target.shape, template
        self._encode_prompt, self._check_length = encode_prompt, check_length
        self._encoder, self._decoder = AnswerEncoder(target, template), PromptDecoder(template)
        self._ends = [token for token in target.stop_token_ids if token in template.control_tokens]
        self._sample_ids: set[str] = set()
        self._samplings: Counter[tuple[float, float] | None] = Counter()
        self._longest = 0

    @property
    def stats(self) -> dict[str, Any]:
        commonest = self._samplings.most_common(1)
        return {
            "longest": self._longest,
            "sampling": commonest[0][0] if commonest else None,
            "temperatures": [[sampling and sampling[0], rows] for sampling, rows in self._samplings.most_common(64)],
        }

    def encode(self, prompt: Prompt) -> Encoded:
        answer = prompt.answer or Answer()
        if answer.tokens:
            encoded, output_ids = self._of_tokens(prompt, answer, answer.tokens), np.asarray(answer.tokens.output_ids)
        else:
            encoded = self._encode_prompt(prompt)
            output_ids = np.array(self._encoder.encode(answer), np.int32)
        self._check_in_vocabulary(output_ids)
        if (tokens := len(encoded.token_ids) + len(output_ids)) > self._shape.context_length:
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
        return replace(encoded, sample_id=sample_id, output_ids=output_ids, source_id=answer.source_id)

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
        )

    def _check_in_vocabulary(self, ids: TokenIds) -> None:
        if len(outside := ids[(ids < 0) | (ids >= self._shape.vocab_size)]):
            raise UnusableRowError(f"token {outside[0]} is outside the model's vocabulary of {self._shape.vocab_size}")
