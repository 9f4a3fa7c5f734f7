"""Where each sample lies in its shard, so that it can be read alone and verified by a checksum of its own.

The index is in the shard's entry in the manifest. A shard of format 1 has none, and is read whole.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from draftmill.hashing import checksum
from draftmill.store.artifact import Artifact, condemn
from draftmill.store.manifest import Shard
from draftmill.store.states import SampleStates, decode_record

INDEX = "index"
_TENSORS = ("token_ids", "aux", "final")
_DTYPES = {str(dtype): dtype for dtype in (torch.int32, torch.bfloat16, torch.int8, torch.uint8)}


def index_samples(data: memoryview, records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Builds the index, from records whose tensors are views of `data`."""
    index, base = {}, np.frombuffer(data, np.uint8).ctypes.data
    for record in records:
        tensors = [record[name] for name in _TENSORS]
        if not all(tensor.numel() for tensor in tensors):  # It is malformed, and nothing will ask for it.
            continue
        offsets = [tensor.data_ptr() - base for tensor in tensors]
        start, end = min(offsets), max(at + tensor.nbytes for at, tensor in zip(offsets, tensors, strict=True))
        index[record["sample_id"]] = {
            "start": start,
            "end": end,
            "checksum": checksum(data[start:end]),
            "prompt_length": record["prompt_length"],
            "tensors": [[at - start, str(t.dtype), *t.shape] for at, t in zip(offsets, tensors, strict=True)],
        }
    return index


def indexed_bytes(shard: Shard, sample_ids: Sequence[str]) -> int | None:
    """Counts the bytes that reading these samples alone would take, or gives None if they can't be read so."""
    index = shard.stats.get(INDEX, {})
    if not all(sample_id in index for sample_id in sample_ids):
        return None
    return sum(index[sample_id]["end"] - index[sample_id]["start"] for sample_id in sample_ids)


def read_sample(artifact: Artifact, shard: Shard, sample_id: str, *, quantized: bool = False) -> SampleStates:
    entry = shard.stats[INDEX][sample_id]
    data = artifact.files.read_range(f"{artifact.path}/{shard.file}", entry["start"], entry["end"])
    if data is None:
        raise condemn(artifact.files, artifact.path, shard, "missing_shard", "is missing")
    if checksum(data) != entry["checksum"]:
        fault = f"fails the checksum of sample {sample_id}"
        raise condemn(artifact.files, artifact.path, shard, "checksum_mismatch", fault)
    record = {"sample_id": sample_id, "prompt_length": entry["prompt_length"]}
    for name, (offset, dtype, *shape) in zip(_TENSORS, entry["tensors"], strict=True):
        record[name] = torch.frombuffer(data, dtype=_DTYPES[dtype], count=int(np.prod(shape)), offset=offset).view(
            shape
        )
    return decode_record(record, quantized=quantized)
