"""Where each sample lies in its shard and how long it is, so that it can be batched, read and verified alone.

The index is in the shard's entry in the manifest. A shard of format 1 has none, and is read whole.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from draftmill.runtime.grouping import group_within
from draftmill.runtime.hashing import checksum
from draftmill.store import Artifact, Shard
from draftmill.store.artifact import mark_damaged
from draftmill.store.states import Fetch, LaidOut, SampleStates, decode_record, read_states, with_layers

INDEX = "index"
_TENSORS = ("token_ids", "aux", "final")
_DTYPES = {str(dtype): dtype for dtype in (torch.int32, torch.bfloat16, torch.int8, torch.uint8)}

MIN_OUTPUT_TOKENS = 2
"""The prefill gives the first token, so a shorter output has nothing to draft."""


def index_samples(shard: LaidOut) -> dict[str, Any]:
    index = {}
    for record, places in zip(shard.records, shard.places, strict=True):
        tensors = [record[name] for name in _TENSORS]
        if not all(tensor.numel() for tensor in tensors):  # It is malformed, and nothing will ask for it.
            continue
        offsets = [places[name] for name in _TENSORS]
        start = min(offsets)
        end = max(at + tensor.nbytes for at, tensor in zip(offsets, tensors, strict=True))
        index[record["sample_id"]] = {
            "start": start,
            "end": end,
            "checksum": checksum(shard.data.between(start, end)),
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
        raise mark_damaged(artifact.files, artifact.path, shard, "missing_shard", "is missing")
    if checksum(data) != entry["checksum"]:
        fault = f"fails the checksum of sample {sample_id}"
        raise mark_damaged(artifact.files, artifact.path, shard, "checksum_mismatch", fault)
    record = {"sample_id": sample_id, "prompt_length": entry["prompt_length"]}
    for name, (offset, dtype, *shape) in zip(_TENSORS, entry["tensors"], strict=True):
        record[name] = torch.frombuffer(data, dtype=_DTYPES[dtype], count=int(np.prod(shape)), offset=offset).view(
            shape
        )
    return decode_record(record, quantized=quantized)


@dataclass(frozen=True, eq=False)
class StatesShard:
    artifact: Artifact
    shard: Shard
    layers: tuple[int, ...] | None = None
    """The layers to read, if not all that the shard has."""

    @property
    def memory_bytes(self) -> int:
        """The size of the shard once it is read."""
        return int(self.shard.stats.get("unzipped_size", self.shard.size))

    def read(self, fetch: Fetch = Artifact.read_large) -> dict[str, SampleStates]:
        """Reads the samples by their ids. Quantized rows stay so, to be decoded on the training device."""
        header, samples = read_states(self.artifact, self.shard, quantized=True, fetch=fetch)
        wanted = self.layers or header.layers
        return {sample.sample_id: with_layers(sample, header.layers, wanted) for sample in samples}

    def read_some(self, sample_ids: Sequence[str], fetch: Fetch = Artifact.read_large) -> dict[str, SampleStates]:
        """Reads at least these samples. If they are a small part of the shard, it fetches only their bytes."""
        size = indexed_bytes(self.shard, sample_ids)
        if size is None or size > self.shard.size // 2:
            return self.read(fetch)
        captured = self.artifact.manifest.spec.settings["header"]["layers"] if self.layers else ()
        samples = (read_sample(self.artifact, self.shard, sample_id, quantized=True) for sample_id in sample_ids)
        return {sample.sample_id: with_layers(sample, captured, self.layers or ()) for sample in samples}


@dataclass(frozen=True)
class SampleRef:
    dataset: str
    sample_id: str
    prompt_tokens: int
    tokens: int
    shard: StatesShard

    @property
    def supervised_rows(self) -> int:
        return self.tokens - self.prompt_tokens - 1


def by_shard(samples: Sequence[SampleRef]) -> dict[StatesShard, list[SampleRef]]:
    shards = defaultdict(list)
    for sample in samples:
        shards[sample.shard].append(sample)
    return shards


def fill_batches(samples: Sequence[SampleRef], batch_tokens: int) -> list[list[SampleRef]]:
    return group_within(samples, batch_tokens, lambda sample: sample.tokens)
