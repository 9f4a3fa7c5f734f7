"""A block drafter's shape, and the sizes and training rules that suit a target and an amount of data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from draftmill.drafters.hyperparameters import (
    MUCH_DATA,
    by_data,
    by_data_in_ratio,
    is_bound_by_products,
    nearest_power_of_two,
    rate_for,
)
from draftmill.errors import RecipeError
from draftmill.nn.rope import servable_rope
from draftmill.recipe import TrainingSettings
from draftmill.store.manifest import StageSettings
from draftmill.target import Shape, defaults

DFLASH = "dflash"
DFLASH2 = "dflash2"
DSPARK = "dspark"
L1_BLEND = "l1_blend"
"""DSpark's own loss: cross-entropy on the generated token, and the L1 distance from the target's distribution."""

DRAFTS = 7
RANK = 256
CANDIDATES = 16
CONV_TAPS = 2
CONV_GROUP = 16
_AS_THE_TARGET = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "context_length",
    "num_heads",
    "head_dim",
    "norm_eps",
)
_PUBLISHED_KV_HEADS = 8
"""Every layer caches keys for the whole context. Kimi-K2.5's 64 would take more than the target's own cache."""
_MOST_KV_WIDTH = 2048


@dataclass(frozen=True)
class BlockConfig(StageSettings):
    kind: str
    layers: Sequence[int]
    """The target's layers, in our numbering."""
    depth: int
    """The drafter's own decoder layers."""
    drafts: int
    """The tokens that it is trained to draft in one pass."""
    anchor_drafts: bool
    """Whether the anchor's row gives the first draft. If not, a block has one row more than it has drafts."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    context_length: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: dict[str, Any]
    norm_eps: float

    rank: int = 0
    """This is the rank of DSpark's Markov head, or of DFlash2's selector."""
    confidence_inputs: int = 0
    """DSpark's confidence head reads the state, and after it perhaps the Markov embedding. With 0 there is none."""
    candidates: int = 0
    """How many of the likeliest tokens DFlash2's selector chooses among."""
    conv_taps: int = 0
    conv_group: int = 0
    """The channels that share one dynamic coefficient in DFlash2's convolutions."""
    scaled_embedding: bool = False
    """Whether it reads the embedding's rows times the root of their width, as Gemma itself does."""

    # Only a saved drafter brings these.
    attention_bias: bool = False
    mask_token_id: int | None = None
    """A new drafter's is chosen from the data, and kept with its weights."""
    draft_vocab_size: int | None = None
    window: int | None = None
    """How many positions a row of a sliding layer sees, its own included."""
    sliding_layers: Sequence[int] | None = None
    causal: bool | None = None
    """Whether a row is blind to the later rows of its block. By default only those of sliding layers are."""

    def block_rows(self, drafts: int) -> int:
        return drafts + (not self.anchor_drafts)

    def visibility(self, layer: int) -> tuple[int | None, bool]:
        """Gives that decoder layer's window, and whether it is causal."""
        slides = layer in (self.sliding_layers or ())
        return self.window if slides else None, slides if self.causal is None else self.causal


def default_layers(shape: Shape) -> list[int]:
    """Gives EAGLE-3's three and one between each pair, so that one extraction of five serves both."""
    low, middle, high = defaults.usual_layers(shape)
    return sorted({low, (low + middle) // 2, middle, (middle + high + 1) // 2, high})


def default_sizes(shape: Shape, tokens: int) -> dict[str, int]:
    """All that a block's rows know of the text comes through the values, so a shallow drafter gets more of those."""
    heads = shape.num_heads
    if tokens < MUCH_DATA:
        fitting = (count for count in range(heads, 0, -1) if count * shape.head_dim <= _MOST_KV_WIDTH)
        kv_heads = next((count for count in fitting if heads % count == 0), 1)
    else:
        shares_keys = shape.num_kv_heads > _PUBLISHED_KV_HEADS and heads % _PUBLISHED_KV_HEADS == 0
        kv_heads = _PUBLISHED_KV_HEADS if shares_keys else shape.num_kv_heads
    return {"depth": round(by_data(tokens, 2, 2, 2, 5)), "kv_heads": kv_heads}


def default_training(kind: str, shape: Shape, tokens: int) -> dict[str, Any]:
    """With little data, cross-entropy does better than DSpark's own loss."""
    return {
        "epochs": round(by_data(tokens, 6, 6, 4, 4)),
        "learning_rate": rate_for(shape, by_data(tokens, 0.4, 0.45, 0.6, 0.6)),
        "anchors": nearest_power_of_two(by_data_in_ratio(tokens, 128, 128, 128, 512)),
        "loss": L1_BLEND if kind == DSPARK and tokens >= MUCH_DATA else "cross_entropy",
        "state_loss": by_data(tokens, 5, 3, 1, 0),
        "state_noise": by_data(tokens, 0.5, 0.4, 0.2, 0),
        "weight_decay": by_data(tokens, 3, 2, 0.7, 0),
        "train_head": False,
        **({"fp8": True} if is_bound_by_products(shape, tokens) else {}),
    }


def new_config(kind: str, settings: TrainingSettings, shape: Shape, layers: Sequence[int]) -> BlockConfig:
    assert settings.depth
    assert settings.kv_heads
    if shape.num_heads % settings.kv_heads:
        raise RecipeError(
            f"training.kv_heads: {settings.kv_heads} does not divide the target's {shape.num_heads} heads"
        )
    config = BlockConfig(
        kind=kind,
        layers=list(layers),
        depth=settings.depth,
        drafts=settings.block_drafts or DRAFTS,
        anchor_drafts=kind == DSPARK,
        num_kv_heads=settings.kv_heads,
        rope=servable_rope(shape.rope),
        **{size: getattr(shape, size) for size in _AS_THE_TARGET},
    )
    rank = min(RANK, shape.hidden_size)
    if kind == DSPARK:
        return replace(config, rank=rank, confidence_inputs=shape.hidden_size + rank)
    if kind == DFLASH2:
        group = math.gcd(CONV_GROUP, shape.hidden_size)
        return replace(config, rank=rank, candidates=CANDIDATES, conv_taps=CONV_TAPS, conv_group=group)
    return config
