"""Tensors and plain values as `.pt` bytes."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch

from draftmill.errors import DamagedShardError

PT = ".pt"


def encode_tensors(values: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(dict(values), buffer)
    return buffer.getvalue()


def decode_tensors(data: bytes) -> dict[str, Any]:
    try:
        values: dict[str, Any] = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DamagedShardError("a .pt shard holds more than tensors and plain values, so it was not loaded") from error
    return values
