"""The format of a shard of hidden states."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch

from draftmill.errors import first_line
from draftmill.runtime.pieces import Pieces
from draftmill.store.artifact import Artifact, mark_damaged
from draftmill.store.files import Data
from draftmill.store.manifest import Shard
from draftmill.store.states.codecs import (
    BYTES_PER_VALUE,
    STORED_DTYPE,
    codec_of_final,
    dequantized,
    encode,
    is_quantized,
    select_parts,
    unzipped,
)
from draftmill.store.tensors import decode_tensors, lay_out_tensors

Fetch = Callable[[Artifact, Shard], Data]

_USUAL_OVERHEAD = 900
_MOST_OVERHEAD = 2048
"""The bytes that a `.pt` file spends on a sample's three tensors."""


@dataclass(frozen=True)
class SampleStates:
    """A sample of N tokens, P of them prompt. The last token predicts nothing, so it has no row.

    Rows are floats, unless they were read `quantized`: then those of `int8` and `int4` are left for `dequantized`.
    """

    sample_id: str
    prompt_length: int
    token_ids: torch.Tensor  # [N]
    aux: torch.Tensor  # [N - 1, layers * hidden]: row t is token t
    final: torch.Tensor  # [N - P, hidden]: row i is token P - 1 + i, and so explains output token i


@dataclass(frozen=True)
class StatesHeader:
    revision: str
    layers: list[int]
    codec: str
    final_is_normed: bool = True


@dataclass(frozen=True)
class StatesLayout:
    """What decides how many bytes states take."""

    hidden_size: int
    layer_count: int
    codec: str = "bf16"

    def expected_bytes(self, samples: int, prompt_tokens: int, output_tokens: int) -> int:
        """Estimates the size of samples that have these tokens between them."""
        tokens = prompt_tokens + output_tokens
        aux = self.layer_count * (tokens - samples) * BYTES_PER_VALUE[self.codec]
        final = output_tokens * BYTES_PER_VALUE[codec_of_final(self.codec)]
        return round((aux + final) * self.hidden_size) + 4 * tokens + _USUAL_OVERHEAD * samples

    def max_bytes(self, prompt_length: int, output_length: int) -> int:
        """Bounds the bytes that a sample adds to a shard, and to memory when that is read."""
        in_memory = replace(self, codec="bf16") if self.codec == "zstd" else self
        return in_memory.expected_bytes(1, prompt_length, output_length) - _USUAL_OVERHEAD + _MOST_OVERHEAD

    def tokens_within(self, memory_bytes: int) -> int:
        """Counts the tokens whose aux and final states fit, in bf16."""
        return memory_bytes // (STORED_DTYPE.itemsize * (self.layer_count + 1) * self.hidden_size)


def with_layers(sample: SampleStates, captured: Sequence[int], wanted: Sequence[int]) -> SampleStates:
    """Keeps only the `wanted` layers of a sample whose aux states are of the `captured` ones."""
    if list(wanted) == list(captured):
        return sample
    return replace(sample, aux=select_parts(sample.aux, len(captured), [captured.index(layer) for layer in wanted]))


def as_stored(sample: SampleStates) -> SampleStates:
    return replace(sample, aux=sample.aux.to(STORED_DTYPE), final=sample.final.to(STORED_DTYPE))


def encode_states(header: StatesHeader, samples: Sequence[SampleStates]) -> bytes:
    return bytes(lay_out_states(header, samples).data)


class LaidOut(NamedTuple):
    data: Pieces
    records: list[dict[str, Any]]
    """Each sample's tensors are the very memory that `data` holds."""
    places: list[dict[str, Any]]
    """These are the same records, with each tensor's place in `data`."""


def lay_out_states(header: StatesHeader, samples: Sequence[SampleStates]) -> LaidOut:

    def encoded(rows: torch.Tensor, codec: str, width: int) -> torch.Tensor:
        if is_quantized(rows):  # Rows that pass from one shard to another are not rounded a second time.
            return rows
        return rows.to(STORED_DTYPE) if codec == "bf16" else encode(rows, codec, width)

    records = [
        {
            "sample_id": sample.sample_id,
            "prompt_length": sample.prompt_length,
            "token_ids": sample.token_ids.to(torch.int32),
            "aux": encoded(sample.aux, header.codec, sample.final.shape[1]),
            "final": encoded(sample.final, codec_of_final(header.codec), sample.final.shape[1]),
        }
        for sample in samples
    ]
    data, places = lay_out_tensors({"header": asdict(header), "samples": records})
    return LaidOut(data, records, places["samples"])


def decode_record(record: Mapping[str, Any], *, quantized: bool = False) -> SampleStates:
    rows = {name: unzipped(record[name]) for name in ("aux", "final")}
    return SampleStates(**{**record, **{name: x if quantized else dequantized(x) for name, x in rows.items()}})


def decode_states(data: Data, *, quantized: bool = False) -> tuple[StatesHeader, list[SampleStates]]:
    values = decode_tensors(data)
    return StatesHeader(**values["header"]), [decode_record(each, quantized=quantized) for each in values["samples"]]


def read_states(
    artifact: Artifact,
    shard: Shard,
    *,
    quantized: bool = False,
    fetch: Fetch = Artifact.read_large,
) -> tuple[StatesHeader, list[SampleStates]]:
    data = fetch(artifact, shard)
    try:
        return decode_states(data, quantized=quantized)
    except Exception as error:  # torch raises many kinds for bytes that are no archive.
        fault = f"is not a shard of states: {first_line(error)}"
        raise mark_damaged(artifact.files, artifact.path, shard, "unreadable_shard", fault) from error
