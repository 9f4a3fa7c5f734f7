"""Attention of each block over the context before its anchor, and over its own rows.

Neighbouring blocks see nearly the same context, so the work can grow with what the rows do see, and not with the whole
packed batch. Training on a GPU leaves a large batch to FlexAttention. Elsewhere, where it has no backward pass or is
not worth compiling, a few blocks at a time attend under a small mask.

A sliding window is measured from each row, as the engines do. speculators measures it from the anchor in training.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from draftmill.drafters.block.batch import Blocks
from draftmill.runtime.devices import KERNELS_FOR_VARYING_SHAPES

TILE_BLOCKS = 64
"""A GPU takes twice as many, in half the calls."""
MOST_SAVED_KEYS = 4096
"""Each tile of each layer would save its own copy of the context for the backward pass. A longer one is recomputed."""
_FLEX_ROWS = 128
_FLEX_HEAD_DIM = 16
"""FlexAttention would compile another kernel for up to this many rows, and takes no narrower heads."""
_FLEX_CONTEXT = 2560
"""With a shorter context, building its mask takes longer than the tiles do, and it compiles for 20 seconds."""
_FLEX_OPTIONS = {"IS_DIVISIBLE": True}
"""With sizes that vary, the compiler can't see that the padding has made this so."""

KeysAndValues = tuple[Tensor, Tensor]
"""Each is [rows, kv_heads, head_dim]."""
Attend = Callable[[Tensor, KeysAndValues, KeysAndValues], Tensor]
"""It maps queries [rows, heads, head_dim], the context and the blocks' own keys to [rows, heads * head_dim]."""


@dataclass(frozen=True)
class Tile:
    """Some blocks. Their keys are a stretch of the context, and then their own rows."""

    context: slice
    bounds: Tensor  # [4, rows]: the start and the end of the keys that each row sees in the context, and in its block

    @property
    def rows(self) -> int:
        return self.bounds.shape[1]

    @property
    def keys(self) -> int:
        return int(self.context.stop - self.context.start + self.rows)

    def mask_function(self) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
        """Says whether a row sees a key, in FlexAttention's terms."""
        start, end, own_start, own_end = (each.clone() for each in self.bounds)
        return lambda _, __, row, key: (
            (key >= start[row]) & (key < end[row]) | (key >= own_start[row]) & (key < own_end[row])
        )

    def mask(self, dtype: torch.dtype) -> Tensor:
        """[rows, keys]: 0 or minus infinity"""
        rows, keys = (torch.arange(count, device=self.bounds.device) for count in (self.rows, self.keys))
        seen = self.mask_function()(None, None, rows[:, None], keys)
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)

    def joined(self, context: KeysAndValues, own: Sequence[Tensor]) -> Iterator[Tensor]:
        """Gives the keys and the values, each [kv_heads, keys, head_dim]."""
        pairs = zip(context, own, strict=True)
        return (torch.cat([before[self.context], within]).transpose(0, 1) for before, within in pairs)


def attention_of(blocks: Blocks, block_rows: int, head_dim: int, window: int | None, causal: bool) -> Attend:
    """Builds the masks once, for all the layers that see alike."""
    count = len(blocks.starts)
    embedded = blocks.embedded
    suits_flex = count * block_rows > _FLEX_ROWS and head_dim >= _FLEX_HEAD_DIM and blocks.ends[-1] > _FLEX_CONTEXT
    if embedded.is_cuda and torch.is_grad_enabled() and suits_flex:
        return _flex_attention_of(*tiles_of(blocks, block_rows, window, causal, count))
    tiles = list(tiles_of(blocks, block_rows, window, causal, TILE_BLOCKS * (2 if embedded.is_cuda else 1)))
    return partial(_attend_by_tiles, tiles, [tile.mask(embedded.dtype) for tile in tiles])


def tiles_of(blocks: Blocks, block_rows: int, window: int | None, causal: bool, tile_blocks: int) -> Iterator[Tile]:
    for starts, ends in zip(blocks.starts.split(tile_blocks), blocks.ends.split(tile_blocks), strict=True):
        start = starts.repeat_interleave(block_rows)
        end = ends.repeat_interleave(block_rows)
        row = torch.arange(len(end))
        step = row % block_rows
        # A row's token will have the row `end + step` of the context.
        oldest = start.maximum(end + step - window + 1) if window else start
        context = slice(int(oldest.minimum(end).min()), int(end.max()))
        first_own = context.stop + row - step
        own = first_own + (oldest - end).clamp(min=0), first_own + (step + 1 if causal else block_rows)
        bounds = torch.stack([oldest.minimum(end), end, *own]) - context.start
        yield Tile(context, bounds.int().to(blocks.embedded.device, non_blocking=True))


def _flex_attention_of(tile: Tile) -> Attend:
    """Pads to whole blocks of the kernel, and gives each head its own keys. Together they save a third of the time."""
    more_rows = -tile.rows % _FLEX_ROWS
    more_keys = -tile.keys % _FLEX_ROWS
    sees = Tile(tile.context, F.pad(tile.bounds, (0, more_rows))).mask_function()
    mask = create_block_mask(sees, None, None, tile.rows + more_rows, tile.keys + more_keys, tile.bounds.device)

    def attend(q: Tensor, context: KeysAndValues, own: KeysAndValues) -> Tensor:
        keys_and_values = (F.pad(each, (0, 0, 0, more_keys)) for each in tile.joined(context, own))
        k, v = (each[:, None].expand(-1, q.shape[1] // len(each), -1, -1).flatten(0, 1) for each in keys_and_values)
        q = F.pad(q, (0, 0, 0, 0, 0, more_rows)).transpose(0, 1)
        attended: Tensor = _compiled_flex()(q[None], k[None], v[None], block_mask=mask, kernel_options=_FLEX_OPTIONS)
        return attended[0].transpose(0, 1)[: tile.rows].flatten(1)

    return attend


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)


def _attend_by_tiles(
    tiles: Sequence[Tile], masks: Sequence[Tensor], q: Tensor, context: KeysAndValues, own: KeysAndValues
) -> Tensor:
    sizes = [tile.rows for tile in tiles]
    attended = []
    # The heads that share a key go in the batch dimension, since the kernels that take a mask take no grouped heads.
    grouped = torch.unflatten(q, 1, (own[0].shape[1], -1))
    for tile, mask, queries, *of_tile in zip(tiles, masks, *(x.split(sizes) for x in (grouped, *own)), strict=True):
        if tile.keys > MOST_SAVED_KEYS and torch.is_grad_enabled():
            attended.append(checkpoint(_attend_in_tile, tile, mask, queries, context, of_tile, use_reentrant=False))
        else:
            attended.append(_attend_in_tile(tile, mask, queries, context, of_tile))
    return torch.cat(attended).flatten(1)


def _attend_in_tile(tile: Tile, mask: Tensor, queries: Tensor, context: KeysAndValues, own: Sequence[Tensor]) -> Tensor:
    """`queries` and the result are [rows, kv_heads, heads that share one, head_dim]."""
    k, v = (each.expand(queries.shape[2], -1, -1, -1) for each in tile.joined(context, own))
    with sdpa_kernel(KERNELS_FOR_VARYING_SHAPES):
        return F.scaled_dot_product_attention(queries.transpose(0, 2), k, v, mask).transpose(0, 2)
