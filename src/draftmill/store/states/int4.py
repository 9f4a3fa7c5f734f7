"""Aux states in 4.25 bits a value. Each layer's row is coded alone, so rows can be cut and joined like any others.

A few channels are hundreds of times larger than the rest, so a row keeps its largest values exactly. What is left is
rotated, which spreads it evenly and makes it nearly normal. One scale and sixteen even steps then suit all of it.
"""

import hashlib
import math
from functools import cache

import torch
from torch import Tensor

BYTES_PER_VALUE = 17 / 32
"""Half a byte for its code. The rest is for the row's scale, and for each outlier's place and value."""

_STEP = 0.3352
"""The step is in standard deviations. Of even steps, it gives a normal distribution the least error: 10.7%."""
_MIDDLE = 7.5
_COLUMNS = 32
_FLOAT = torch.bfloat16


def quantize(states: Tensor) -> Tensor:
    """[rows, layers, width] -> [rows, layers, width * 17 / 32] of bytes: codes, the scale, outliers, their places."""
    width = states.shape[-1]
    values = states.float()
    places = values.abs().topk(_outlier_count(width)).indices
    outliers = values.gather(-1, places).to(_FLOAT)
    rotated = _rotate(values.scatter(-1, places, 0) * _signs(width, values.device))
    # A NaN or an infinity carries over into the scale or an outlier, so validation still finds it.
    step = (torch.linalg.vector_norm(rotated, dim=-1, keepdim=True) * (_STEP / math.sqrt(width))).to(_FLOAT)
    codes = rotated.div_(step).nan_to_num_(0).add_(_MIDDLE).round_().clamp_(0, 15).to(torch.uint8)
    low, high = codes.chunk(2, dim=-1)
    words = torch.cat([step.view(torch.int16), outliers.view(torch.int16), places.to(torch.int16)], dim=-1)
    packed = torch.cat([low | high << 4, words.view(torch.uint8)], dim=-1)
    return torch.nn.functional.pad(packed, (0, round(width * BYTES_PER_VALUE) - packed.shape[-1]))


def dequantize(stored: Tensor) -> Tensor:
    """Undoes `quantize`, on whichever device the bytes are: [rows, layers, width] in bf16."""
    width = round(stored.shape[-1] / BYTES_PER_VALUE)
    count = _outlier_count(width)
    packed = stored[..., : width // 2]
    words = stored[..., width // 2 :].contiguous().view(torch.int16)
    step, outliers, places = words[..., : 1 + 2 * count].split([1, count, count], dim=-1)
    rotated = torch.cat([packed & 15, packed >> 4], dim=-1).float().sub_(_MIDDLE).mul_(step.view(_FLOAT))
    values = _rotate(rotated).mul_(_signs(width, stored.device)).to(_FLOAT)
    return values.scatter_(-1, places.long().clamp(0, width - 1), outliers.view(_FLOAT))


def _outlier_count(width: int) -> int:
    return (width // 32 - 2) // 4


def _rotate(values: Tensor) -> Tensor:
    """Applies a two-dimensional Hartley transform to each row. It is orthogonal, and its own inverse."""
    grid = values.unflatten(-1, (-1, _COLUMNS))
    rows, columns = (_hartley(size, values.device) for size in grid.shape[-2:])
    return torch.matmul(rows, grid @ columns).flatten(-2)


@cache
def _hartley(size: int, device: torch.device) -> Tensor:
    index = torch.arange(size, dtype=torch.float64)
    angles = torch.outer(index, index) * (2 * math.pi / size)
    return ((angles.cos() + angles.sin()) / math.sqrt(size)).to(device, torch.float32)


@cache
def _signs(width: int, device: torch.device) -> Tensor:
    """Flips channels as if at random, so that no pattern in them survives the transform. It is part of the format."""
    bits = torch.tensor(list(hashlib.shake_128(b"draftmill int4").digest(width))) & 1
    return (2.0 * bits - 1).to(device)
