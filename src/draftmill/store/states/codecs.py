"""Ways to store a matrix of states. Each turns one tensor into another, so a shard's layout is the same for all."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from draftmill.store.states import int4

STORED_DTYPE = torch.bfloat16
BLOCK = 32
"""Values that share a scale in `int8`. A few channels are far larger than the rest, and each spoils only its block."""

_SCALE_BYTES = STORED_DTYPE.itemsize
_ZSTD_RATIO = 1.4  # A little under what real states give, so that an estimate errs on the safe side.
_SHAPE = np.dtype(("<i8", 2))

BYTES_PER_VALUE = {"bf16": 2.0, "zstd": 2 / _ZSTD_RATIO, "int8": 1 + _SCALE_BYTES / BLOCK, "int4": int4.BYTES_PER_VALUE}


def codec_of_final(codec: str) -> str:
    """Names the codec of the final states. They give the teacher's logits, so they never get less than `int8`."""
    return "int8" if codec == "int4" else codec


def is_int4(rows: Tensor) -> bool:
    return rows.dtype == torch.uint8 and rows.dim() == 3


def is_quantized(rows: Tensor) -> bool:
    return rows.dtype == torch.int8 or is_int4(rows)


def encode(states: Tensor, codec: str, width: int | None = None) -> Tensor:
    """Encodes [rows, layers * width]. Only `int4` needs the `width`, and takes the rows for one layer without it."""
    # A copy, because torch.save writes the whole storage behind a view.
    states = states.to(STORED_DTYPE, copy=codec == "bf16")
    if codec == "int4":
        layers = states.unflatten(1, (-1, width or states.shape[1]))
        return torch.cat([int4.quantize(rows) for rows in layers.split(256)])
    if codec == "int8":
        return _quantize(states)
    return _compress(states) if codec == "zstd" else states


def unzipped(stored: Tensor) -> Tensor:
    """Undoes `zstd`. The result can be cut and joined by rows."""
    return _decompress(stored) if stored.dtype == torch.uint8 and stored.dim() == 1 else stored


def dequantized(rows: Tensor) -> Tensor:
    """Undoes `int8` and `int4`, on whichever device the rows are."""
    if rows.dim() == 3:
        return torch.cat([int4.dequantize(some) for some in rows.split(2048)]).flatten(1)
    if rows.dtype != torch.int8:
        return rows
    blocks = rows.shape[1] // (BLOCK + _SCALE_BYTES)
    values, scales = rows.split([blocks * BLOCK, blocks * _SCALE_BYTES], dim=1)
    return torch.mul(values.unflatten(1, (blocks, BLOCK)), scales.view(STORED_DTYPE)[..., None]).flatten(1)


def decoded_form(rows: Tensor) -> tuple[torch.dtype, tuple[int, ...]]:
    """Gives the type and the shape that `int8` rows decode to, and any other tensor's own."""
    if rows.dtype == torch.int8 and rows.dim() == 2 and rows.shape[1] % (BLOCK + _SCALE_BYTES) == 0:
        return STORED_DTYPE, (len(rows), rows.shape[1] // (BLOCK + _SCALE_BYTES) * BLOCK)
    return rows.dtype, tuple(rows.shape)


def part_norms(rows: Tensor, parts: int) -> np.ndarray:
    """Gives the length of each part of bf16 or `int8` rows, without decoding them: [rows, parts]."""
    from draftmill.store.states import kernels

    squares = np.empty((len(rows), parts), np.float32)
    if rows.dtype == torch.int8:
        stored = np.ascontiguousarray(rows.numpy())
        kernels.int8_squares(stored, _scale_bits(stored), squares)
    else:
        kernels.bf16_squares(_bits(rows), squares)
    return np.sqrt(squares)


def part_products(tensors: Sequence[Tensor], rows: int, width: int) -> np.ndarray:
    """Gives [rows, parts, parts]: the dot products between the parts of the last bf16 or `int8` rows, side by side."""
    from draftmill.store.states import kernels

    sizes = [decoded_form(tensor)[1][1] for tensor in tensors]
    values = np.empty((rows, sum(sizes)), np.float32)
    for tensor, start in zip(tensors, accumulate([0, *sizes]), strict=False):
        if tensor.dtype == torch.int8:
            stored = np.ascontiguousarray(tensor.numpy()[-rows:])
            kernels.decode_int8(stored, _scale_bits(stored), values, start)
        else:
            kernels.decode_bf16(np.ascontiguousarray(tensor.view(torch.uint16).numpy()[-rows:]), values, start)
    products = np.empty((rows, sum(sizes) // width, sum(sizes) // width), np.float32)
    kernels.products_of_parts(values.reshape(rows, -1, width), products)
    return products


@np.errstate(all="ignore")  # A scale may be NaN or infinity.
def rows_in_fp32(rows: Tensor, chosen: np.ndarray) -> np.ndarray:
    """Decodes a few bf16 or `int8` rows to fp32. It uses NumPy, whose small calls keep the GIL."""
    if rows.dtype != torch.int8:
        return in_fp32(rows.view(torch.uint16).numpy()[chosen])
    stored = rows.numpy()[chosen]
    scales = in_fp32(_scale_bits(stored))[..., None]
    values: np.ndarray = stored[:, : scales.shape[1] * BLOCK].reshape(len(stored), -1, BLOCK) * scales
    return values.reshape(len(stored), -1)


def in_fp32(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Widens uint16 values, which are the bits of bf16 ones. `out` is uint32, of the same shape."""
    return np.left_shift(values, 16, out, dtype=np.uint32).view(np.float32) if values.dtype == np.uint16 else values


def select_parts(rows: Tensor, parts: int, wanted: Sequence[int]) -> Tensor:
    """Cuts [rows, parts * width] down to the `wanted` parts. Quantized rows stay so."""
    if rows.dim() == 3:
        return rows[:, list(wanted)]
    sections = [rows]
    if rows.dtype == torch.int8:
        blocks = rows.shape[1] // (BLOCK + _SCALE_BYTES)
        sections = list(rows.split([blocks * BLOCK, blocks * _SCALE_BYTES], dim=1))
    return torch.cat([section.chunk(parts, dim=1)[part] for section in sections for part in wanted], dim=1)


def _quantize(states: Tensor) -> Tensor:
    """[rows, blocks * 32] -> [rows, blocks * 34]: a row's values, then the bytes of its scales."""
    from draftmill.store.states import kernels  # A trainer only decodes, and need not wait for numba.

    stored = np.empty((len(states), states.shape[1] // BLOCK * (BLOCK + _SCALE_BYTES)), np.int8)
    kernels.quantize(_bits(states), stored, _scale_bits(stored))
    return torch.from_numpy(stored)


def _bits(states: Tensor) -> np.ndarray:
    return np.ascontiguousarray(states.view(torch.uint16).numpy())


def _scale_bits(stored: np.ndarray) -> np.ndarray:
    return stored[:, stored.shape[1] // (BLOCK + _SCALE_BYTES) * BLOCK :].view(np.uint16)


def _compress(states: Tensor) -> Tensor:
    """Gives the shape, the low bytes, and the high bytes under zstd. Those are exponents; the low ones are nearly
    noise."""
    low, high = states.view(torch.int16).numpy().flatten().view(np.uint8).reshape(-1, 2).T.copy()
    parts = np.array(states.shape, _SHAPE.base), low, pa.Codec("zstd", 1).compress(high)
    return torch.from_numpy(np.concatenate([np.frombuffer(part, np.uint8) for part in parts]))


def _decompress(stored: Tensor) -> Tensor:
    shape, data = np.split(stored.numpy(), [_SHAPE.itemsize])
    rows, columns = shape.view(_SHAPE.base).tolist()
    low, zipped = np.split(data, [rows * columns])
    bits = np.frombuffer(pa.Codec("zstd").decompress(zipped, len(low)), np.uint8).astype(np.int16)
    bits <<= 8
    bits |= low
    return torch.from_numpy(bits).view(STORED_DTYPE).reshape(rows, columns)
