"""What can be wrong with one sample's stored states."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from draftmill.engines import TokenIds
from draftmill.store.states import STORED_DTYPE, SampleStates
from draftmill.target import Shape


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


def check_sample(states: SampleStates | None, prompt: TokenIds, output: TokenIds, shape: Shape) -> Iterator[Finding]:
    if states is None:
        yield Finding("missing_states", "The shard holds no states for this sample.")
        return
    tokens = np.concatenate([prompt, output])
    if states.prompt_length != len(prompt) or not np.array_equal(states.token_ids.numpy(), tokens):
        yield Finding("token_mismatch", "The states are of other tokens than were generated.")
    if tokens.min() < 0 or tokens.max() >= shape.vocab_size:
        yield Finding("token_out_of_range", "A token lies outside the vocabulary.")
    for name, tensor, expected in (
        ("aux", states.aux, (len(tokens) - 1, 3 * shape.hidden_size)),
        ("final", states.final, (len(output), shape.hidden_size)),
    ):
        if tensor.shape != expected or tensor.dtype != STORED_DTYPE:
            found = f"{tensor.dtype} {tuple(tensor.shape)}"
            yield Finding("wrong_shape", f"The {name} states are {found}, not {STORED_DTYPE} {expected}.")
        elif not tensor.isfinite().all():
            yield Finding("not_finite", f"The {name} states hold NaN or infinity.")
