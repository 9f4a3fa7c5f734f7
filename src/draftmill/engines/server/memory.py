"""What the weights and a token of cache take on each card, whichever engine runs them."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings
from draftmill.runtime.gpus import Gpu
from draftmill.target import Shape, Target

MIB = 1 << 20
_BEFORE_LOADING = 1536 * MIB
"""The CUDA context and NCCL's buffers. A memory fraction is of what they leave."""
LOADED_SIZE = 1.06
"""Some weights are on every card: Kimi-K2.5's 554 GiB take 72 to 74 on each of eight."""
TYPICAL_TOKENS = 2048
"""What a running request holds of the cache, on average."""


@dataclass(frozen=True)
class Budget:
    """The bytes of one card."""

    total: int
    weights: float
    per_token: int

    def bytes_at(self, fraction: float) -> float:
        return fraction * (self.total - _BEFORE_LOADING)

    def cache_tokens(self, fraction: float) -> int:
        return max(0, int((self.bytes_at(fraction) - self.weights) / self.per_token))

    def fraction_for(self, tokens: int) -> float:
        return (self.weights + tokens * self.per_token) / self.bytes_at(1)


def value_bytes(dtype: str | None) -> int:
    return 4 if dtype in ("float32", "float") else 2


def loaded_bytes(target: Target, stored_bytes: int, dtype: str | None) -> float:
    """`dtype` is the one that the server is told to run in."""
    return stored_bytes if target.quantization else stored_bytes * value_bytes(dtype) / value_bytes(target.dtype)


def cache_bytes_per_token(shape: Shape, tp: int, dtype: str | None, cache_dtype: str | None, copies: int = 1) -> int:
    """Gives a card's share of each running token. `copies` counts the groups of cards that share out the requests."""
    is_quantized = any(kind in (cache_dtype or "") for kind in ("fp8", "fp4"))
    if shape.mla:  # Every card of a group holds all of the latent.
        values = shape.mla["kv_lora_rank"] + shape.mla["qk_rope_head_dim"]
    else:
        values = 2 * max(1, shape.num_kv_heads * copies // tp) * shape.head_dim
    return (1 if is_quantized else value_bytes(dtype)) * shape.num_layers * values // copies


def smallest_card(cards: Sequence[Gpu], tp: int, title: str) -> int:
    """Gives the bytes of the smallest of the first `tp` cards, or 0 if they are not known."""
    if len(cards) < tp:
        raise EngineError(f"engine.launch.tp is {tp}, and {title} can use {len(cards)} GPUs here; lower it")
    return min(card.total_bytes for card in cards[:tp])


def concurrency_for(settings: EngineSettings, shape: Shape, cache_tokens: int) -> int:
    """Gives the recipe's own, or else as many requests as the cache holds."""
    if "concurrency" in settings.model_fields_set:
        return settings.concurrency
    return max(1, min(settings.concurrency, cache_tokens // min(TYPICAL_TOKENS, shape.context_length)))
