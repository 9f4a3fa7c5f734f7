"""Tensors and plain values as `.pt` bytes."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from draftmill.errors import DamagedShardError

PT = ".pt"


def encode_tensors(values: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(dict(values), buffer)
    return buffer.getvalue()


class _Reader(io.BytesIO):
    """BytesIO copies a tensor while it holds the GIL, and that would stall the thread that feeds the GPU."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._bytes = np.frombuffer(data, np.uint8)

    def readinto(self, buffer: Any, /) -> int:
        start = self.tell()
        piece = self._bytes[start : start + len(buffer)]
        np.frombuffer(buffer, np.uint8)[: len(piece)] = piece
        self.seek(start + len(piece))
        return len(piece)


def decode_tensors(data: bytes) -> dict[str, Any]:
    try:
        values: dict[str, Any] = torch.load(_Reader(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DamagedShardError("a .pt shard holds more than tensors and plain values, so it was not loaded") from error
    return values
