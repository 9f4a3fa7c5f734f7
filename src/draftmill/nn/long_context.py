"""Teaching a drafter long contexts from short samples.

A drafter that has seen only short samples has never met a distant key, and at 4,000 tokens such keys draw its attention
away from the text at hand. So some micro-batches are read as one long conversation: each sample also attends to those
before it, and the positions jump ahead at one place in each prompt. The drafter then learns to pass over distant text
that is unrelated, and to use distant text that belongs to its prompt. An engine needs to know nothing of this.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftmill.runtime.hashing import digest

_JUMP_WITHIN = 0.75
"""The share of a prompt in which positions may jump. The answer's first tokens depend on the rest being near."""


def stretched_positions(
    row_counts: Sequence[int], answer_rows: Sequence[int], context_length: int, share: float, seed: Sequence[int]
) -> Tensor | None:
    """Gives each row's position in one long conversation, or None for a batch that is to be left as it is.

    The result depends only on the arguments, so the number of ranks and a resume change nothing.
    """
    generator = np.random.default_rng(int(digest(seed, row_counts, answer_rows), 16))
    if generator.random() >= share:
        return None
    counts = np.array(row_counts)
    rows = counts.sum()
    # The logarithm of the span is uniform, so that a context of 256,000 tokens does not crowd out those of 8,000.
    span = rows * max(1, context_length / rows) ** generator.random()
    prompt_rows = counts - np.array(answer_rows)
    places = counts.cumsum() - counts + (_JUMP_WITHIN * prompt_rows * generator.random(len(counts))).astype(int)
    jumps = np.zeros(rows, dtype=np.int64)
    jumps[places] = (span - rows) * generator.dirichlet(np.ones(len(counts)))
    return torch.from_numpy(np.arange(rows) + jumps.cumsum())
