"""The passes that a worker makes over all states. Each reads its input once, and lets go of the GIL for all of it.

NumPy lacks bf16, so those values come as their bits. An `int8` row is its values, and then the bits of its scales.
"""

from functools import partial

import numpy as np

from draftmill.runtime.compiling import compiled

_BLOCK = 32
_LARGEST = 127
# Sums may be reordered, so that they run in vector registers. NaN and infinity keep their meaning.
_kernel = partial(compiled, nogil=True, fastmath={"reassoc", "contract"})


@compiled
def _from_bf16(bits: np.uint16) -> np.float32:
    return np.uint32(np.uint32(bits) << 16).view(np.float32)


@compiled
def _block_size(stored: np.ndarray, scales: np.ndarray) -> int:
    """Gives `_BLOCK`, but not as a constant. A loop of a known length is unrolled, and then no longer vectorized."""
    size: int = stored.shape[1] // scales.shape[1] - 2
    return size


@_kernel
def bf16_squares(bits: np.ndarray, squares: np.ndarray) -> None:
    """Fills `squares` [rows, parts] with the squared length of each part of each row."""
    rows, parts = squares.shape
    width = bits.shape[1] // parts
    for row in range(rows):
        for part in range(parts):
            values = bits[row, part * width : (part + 1) * width]
            total = np.float32(0)
            for column in range(width):
                value = _from_bf16(values[column])
                total += value * value
            squares[row, part] = total


@_kernel
def int8_squares(stored: np.ndarray, scales: np.ndarray, squares: np.ndarray) -> None:
    """Does the same for `int8` rows, whose `scales` are [rows, blocks]."""
    rows, parts = squares.shape
    blocks = scales.shape[1] // parts
    size = _block_size(stored, scales)
    for row in range(rows):
        values = stored[row]
        for part in range(parts):
            total = np.float32(0)
            for block in range(part * blocks, (part + 1) * blocks):
                start = np.uint64(block * _BLOCK)  # An unsigned index is not checked for wrapping around.
                within = np.int32(0)
                for column in range(size):
                    value = np.int32(values[start + np.uint64(column)])
                    within = np.int32(within + np.int32(value * value))
                scale = _from_bf16(scales[row, block])
                total += np.float32(within) * (scale * scale)
            squares[row, part] = total


@_kernel
def decode_bf16(bits: np.ndarray, values: np.ndarray, start: int) -> None:
    """Fills the columns of `values` from `start` on."""
    for row in range(len(bits)):
        decoded = values[row, start:]
        for column in range(bits.shape[1]):
            decoded[column] = _from_bf16(bits[row, column])


@_kernel
def decode_int8(stored: np.ndarray, scales: np.ndarray, values: np.ndarray, start: int) -> None:
    """Does the same for `int8` rows."""
    size = _block_size(stored, scales)
    for row in range(len(stored)):
        codes = stored[row]
        decoded = values[row, start:]
        for block in range(scales.shape[1]):
            scale = _from_bf16(scales[row, block])
            for column in range(size):
                at = np.uint64(block * _BLOCK + column)
                decoded[at] = np.float32(codes[at]) * scale


@_kernel
def products_of_parts(values: np.ndarray, products: np.ndarray) -> None:
    """Fills `products` [rows, parts, parts] from `values` [rows, parts, width]."""
    rows, parts, width = values.shape
    for row in range(rows):
        for first in range(parts):
            for second in range(first + 1):
                total = np.float32(0)
                for column in range(width):
                    total += values[row, first, column] * values[row, second, column]
                products[row, first, second] = products[row, second, first] = total


@partial(compiled, nogil=True)
def quantize(bits: np.ndarray, stored: np.ndarray, scales: np.ndarray) -> None:
    """Fills the values of `stored`, and `scales`. A NaN or an infinity carries over into its scale, to be found."""
    for row in range(scales.shape[0]):
        for block in range(scales.shape[1]):
            values = bits[row, block * _BLOCK : (block + 1) * _BLOCK]
            largest = np.uint16(0)
            for column in range(_BLOCK):  # Without the sign, bits rise with their values, and NaN is the highest.
                largest = max(largest, np.uint16(values[column] & 0x7FFF))
            wide = np.float32(_from_bf16(largest) / np.float32(_LARGEST)).view(np.uint32)
            rounded = np.uint16((wide + 0x7FFF + (wide >> 16 & 1)) >> 16)
            scales[row, block] = rounded
            scale = _from_bf16(rounded)
            codes = stored[row, block * _BLOCK : (block + 1) * _BLOCK]
            for column in range(_BLOCK):
                code = np.rint(_from_bf16(values[column]) / scale)
                code = np.float32(0) if np.isnan(code) else code
                codes[column] = np.int8(min(max(code, np.float32(-_LARGEST)), np.float32(_LARGEST)))
