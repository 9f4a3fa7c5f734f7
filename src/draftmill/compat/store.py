"""Released names of the store. They count the bytes of three layers."""

from draftmill.store.files import is_transient
from draftmill.store.states import StatesLayout

RELEASED_LAYER_COUNT = 3

may_pass = is_transient


def expected_size(samples: int, prompt_tokens: int, output_tokens: int, hidden_size: int, codec: str) -> int:
    return StatesLayout(hidden_size, RELEASED_LAYER_COUNT, codec).expected_bytes(samples, prompt_tokens, output_tokens)


def stored_size(prompt_length: int, output_length: int, hidden_size: int, codec: str = "bf16") -> int:
    return StatesLayout(hidden_size, RELEASED_LAYER_COUNT, codec).max_bytes(prompt_length, output_length)
