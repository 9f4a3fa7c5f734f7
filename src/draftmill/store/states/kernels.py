"""The two passes that a worker makes over all states. Each reads its input once, and lets go of the GIL for all of it.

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
    for row in range(rows):
        for part in range(parts):
            total = np.float32(0)
            for block in range(part * blocks, (part + 1) * blocks):
                values = stored[row, block * _BLOCK : (block + 1) * _BLOCK]
                within = np.int32(0)
                for column in range(_BLOCK):
                    within = np.int32(within + np.int32(values[column]) * np.int32(values[column]))
                scale = _from_bf16(scales[row, block])
                total += np.float32(within) * (scale * scale)
            squares[row, part] = total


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
