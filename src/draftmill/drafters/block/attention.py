"""Attention of each block over the context before its anchor, and over its own rows.

Neighbouring blocks see nearly the same context, so a few at a time attend under a small mask. The work then grows with
what the rows do see, and not with the whole packed batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from draftmill.drafters.block.batch import Blocks

TILE_BLOCKS = 64
MOST_SAVED_KEYS = 4096
"""Each tile of each layer would save its own copy of the context for the backward pass. A longer one is recomputed."""
# cuDNN's kernel is left out, since it builds a plan for each new shape, and no two tiles have the same.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

KeysAndValues = tuple[Tensor, Tensor]
"""Each is [rows, kv_heads, head_dim]."""


@dataclass(frozen=True)
class Tile:
    context: slice
    """The rows of the context that any of its blocks sees."""
    mask: Tensor  # [rows, context + rows]: 0 or minus infinity


def tiles_of(blocks: Blocks, block_rows: int, window: int | None, causal: bool) -> Iterator[Tile]:
    device = blocks.embedded.device
    for starts, ends in zip(blocks.starts.split(TILE_BLOCKS), blocks.ends.split(TILE_BLOCKS), strict=True):
        # Each row's place is the row of the context that its token will have.
        places = (ends[:, None] + torch.arange(block_rows)).flatten()
        oldest, end = starts.repeat_interleave(block_rows), ends.repeat_interleave(block_rows)
        oldest = oldest.maximum(places - window + 1) if window else oldest
        context = slice(int(oldest.minimum(end).min()), int(end.max()))
        places, oldest, end = torch.stack([places, oldest, end]).to(device, non_blocking=True)[:, :, None]
        keys = torch.arange(context.start, context.stop, device=device)
        own = (end == end.T) & (places.mT >= oldest)
        seen = torch.cat([(keys >= oldest) & (keys < end), own & (places.mT <= places) if causal else own], dim=1)
        yield Tile(context, torch.zeros_like(seen, dtype=blocks.embedded.dtype).masked_fill_(~seen, -torch.inf))


def attend(q: Tensor, context: KeysAndValues, own: KeysAndValues, tiles: Sequence[Tile]) -> Tensor:
    """`q` is [rows, heads, head_dim], and the result [rows, heads * head_dim]."""
    sizes, attended = [len(tile.mask) for tile in tiles], []
    # The heads that share a key go in the batch dimension, since the kernels that take a mask take no grouped heads.
    grouped = torch.unflatten(q, 1, (own[0].shape[1], -1))
    for tile, queries, *of_tile in zip(tiles, grouped.split(sizes), *(x.split(sizes) for x in own), strict=True):
        if tile.mask.shape[1] > MOST_SAVED_KEYS and torch.is_grad_enabled():
            attended.append(checkpoint(_attend_in_tile, queries, context, of_tile, tile, use_reentrant=False))
        else:
            attended.append(_attend_in_tile(queries, context, of_tile, tile))
    return torch.cat(attended).flatten(1)


def _attend_in_tile(queries: Tensor, context: KeysAndValues, own: Sequence[Tensor], tile: Tile) -> Tensor:
    """`queries` and the result are [rows, kv_heads, heads that share one, head_dim]."""
    k, v = (
        torch.cat([before[tile.context], within]).transpose(0, 1).expand(queries.shape[2], -1, -1, -1)
        for before, within in zip(context, own, strict=True)
    )
    with sdpa_kernel(_KERNELS):
        return F.scaled_dot_product_attention(queries.transpose(0, 2), k, v, tile.mask).transpose(0, 2)
