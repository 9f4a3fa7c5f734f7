"""Tensors and plain values as `.pt` bytes."""

import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from draftmill.errors import DamagedShardError
from draftmill.runtime.pieces import Pieces
from draftmill.store.files import Data

PT = ".pt"


def encode_tensors(values: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(dict(values), buffer)
    return buffer.getvalue()


def lay_out_tensors(values: Mapping[str, Any]) -> tuple[Pieces, dict[str, Any]]:
    """Encodes without copying a tensor. Also gives the values with each tensor's place in the file in its stead.

    `torch.save` would take three copies, and a CRC-32 that nothing reads. Here it only writes the frame around them.
    """
    tensors = [leaf for leaf in tree_leaves(dict(values)) if isinstance(leaf, torch.Tensor) and leaf.numel()]
    frame = _Frame(tensors)
    with torch.serialization.skip_data():
        torch.save(tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), dict(values)), frame)  # type: ignore[arg-type]
    assert [size for _, size in frame.holes] == [tensor.nbytes for tensor in tensors], "torch has changed their order"
    places = (place for place, _ in frame.holes)
    return Pieces(frame.parts), tree_map_only(torch.Tensor, lambda t: next(places) if t.numel() else None, dict(values))


class _Frame:
    """A file that keeps what is written to it. Where `torch.save` leaves a hole, it puts a view of the next tensor."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = (t.detach().contiguous().view(-1).view(torch.uint8).numpy().data for t in tensors)
        self.parts: list[Any] = [bytearray()]
        self.holes: list[tuple[int, int]] = []
        self._size = 0

    def write(self, data: Data) -> None:
        self.parts[-1] += data
        self._size += len(data)

    def seek(self, offset: int, whence: int) -> None:
        assert whence == io.SEEK_CUR
        if offset:
            self.holes.append((self._size, offset))
            self.parts += [next(self._tensors), bytearray()]
            self._size += offset

    def flush(self) -> None:
        """There is nothing to flush."""


def decode_tensors(data: Data) -> dict[str, Any]:
    """Decodes `.pt` bytes. If they are writable, tensors are views of them: a copy costs as much as the read."""
    array = np.frombuffer(data, np.uint8)
    if array.flags.writeable:
        layout = _load(array, "meta")
        if all(_offset(leaf) for leaf in tree_leaves(layout) if isinstance(leaf, torch.Tensor)):
            return dict(tree_map_only(torch.Tensor, lambda tensor: _view(array, tensor), layout))
    return _load(array, "cpu")


def _offset(tensor: torch.Tensor) -> int:
    """Tells where its storage lies in the file, or 0 if this torch does not say."""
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
        self._array = array
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, len(self._array))[whence]
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        piece = self._array[self._position : self._position + len(buffer)]
        np.frombuffer(buffer, np.uint8)[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
