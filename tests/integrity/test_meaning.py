"""Whether the final states of an answer that has no log-probabilities are off by one position."""

import numpy as np
import pytest
import torch

from draftmill.integrity.meaning import _Logits, _Positions
from draftmill.integrity.samples import SOURCE_TEXT, Generated

STOP = 10


@pytest.mark.parametrize(
    ("answer", "top_choices", "is_shifted"),
    [
        ([1, 2, 3, STOP], [7, 1, 2, 3], True),
        ([1, 0, 0, STOP], [7, 1, 0, 5], False),
        ([1, 0, 0, 0, STOP], [1, 1, 0, 0, 0], False),
    ],
)
def test_a_short_answer_that_repeats_a_token_is_not_taken_for_shifted(answer, top_choices, is_shifted):
    ids, at = np.array(answer), np.arange(len(answer))
    sample = Generated("id", ids[:1], ids, np.zeros(0, np.float32), "stop", 0.5, SOURCE_TEXT)
    logits = 3.0 * torch.nn.functional.one_hot(torch.tensor(top_choices), STOP + 1)
    positions = _Positions(sample, at, _Logits(logits, ids.take(at[:, None] + [0, 1, -1], mode="clip")), at)
    assert positions.with_neighbours(-1).favour_neighbours(-1) == is_shifted
