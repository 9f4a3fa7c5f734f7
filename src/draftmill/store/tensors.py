"""Tensors and plain values as `.pt` bytes."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from draftmill.errors import DamagedShardError
from draftmill.store.files import Data

PT = ".pt"


def encode_tensors(values: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(dict(values), buffer)
    return buffer.getvalue()


def decode_tensors(data: Data) -> dict[str, Any]:
    """From a writable array, tensors are views of it. A copy costs as much as the read, most of it in page faults."""
    array = np.frombuffer(data, np.uint8)
    if array.flags.writeable:
        layout = _load(array, "meta")
        if all(_offset(leaf) for leaf in tree_leaves(layout) if isinstance(leaf, torch.Tensor)):
            return dict(tree_map_only(torch.Tensor, lambda tensor: _view(array, tensor), layout))
    return _load(array, "cpu")


def _offset(tensor: torch.Tensor) -> int:
    """Where its storage lies in the file, or 0 if this torch does not say."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None) or 0


def _view(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    storage = torch.from_numpy(array[_offset(like) :][: like.untyped_storage().nbytes()])
    return storage.view(like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())


def _load(array: np.ndarray, device: str) -> dict[str, Any]:
    try:
        values: dict[str, Any] = torch.load(_Reader(array), map_location=device, weights_only=True)  # type: ignore[arg-type]
    except pickle.UnpicklingError as error:
        raise DamagedShardError("a .pt shard holds more than tensors and plain values, so it was not loaded") from error
    return values


class _Reader(io.RawIOBase):
    """BytesIO copies a tensor while it holds the GIL, and that would stall the thread that feeds the GPU."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._position = array, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._array))[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        piece = self._array[self._position : self._position + len(buffer)]
        np.frombuffer(buffer, np.uint8)[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
