"""A new block drafter's sizes: the recipe's own, or those that suit the target."""

import math
from collections.abc import Sequence
from dataclasses import replace

from draftmill.drafters.block.config import DFLASH2, DSPARK, BlockConfig
from draftmill.nn.rope import servable_rope
from draftmill.recipe import ExtractionSettings, TrainingSettings
from draftmill.target import Shape, defaults

DRAFTS, RANK, CANDIDATES, CONV_TAPS, CONV_GROUP = 7, 256, 16, 2, 16
_AS_THE_TARGET = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "context_length",
    "num_heads",
    "head_dim",
    "norm_eps",
)
SMALL_DATA_REGULARISERS = {"state_loss": 0.3, "state_noise": 0.25, "weight_decay": 0.5}
MAX_KV_HEADS = 8
"""Every layer caches keys for the whole context. Kimi-K2.5's 64 would take more than the target's own cache."""


def is_large(shape: Shape) -> bool:
    return shape.hidden_size >= defaults.LARGE_HIDDEN_SIZE


def default_layers(shape: Shape) -> list[int]:
    """Gives EAGLE-3's three and one between each pair, so that one extraction of five serves both."""
    low, middle, high = defaults.layers(ExtractionSettings(), shape)
    return sorted({low, (low + middle) // 2, middle, (middle + high + 1) // 2, high})


def anchors(settings: TrainingSettings, shape: Shape) -> int:
    return settings.anchors or (512 if is_large(shape) else 128)


def new_config(kind: str, settings: TrainingSettings, shape: Shape, layers: Sequence[int]) -> BlockConfig:
    shares_keys = shape.num_kv_heads > MAX_KV_HEADS and shape.num_heads % MAX_KV_HEADS == 0
    config = BlockConfig(
        kind=kind,
        layers=list(layers),
        depth=settings.depth or (5 if is_large(shape) else 2),
        drafts=settings.block_drafts or DRAFTS,
        anchor_drafts=kind == DSPARK,
        num_kv_heads=MAX_KV_HEADS if shares_keys else shape.num_kv_heads,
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
