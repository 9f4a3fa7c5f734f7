"""The format of a shard of hidden states."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch

from draftmill.errors import first_line
from draftmill.store.artifact import Artifact, condemn
from draftmill.store.manifest import Shard
from draftmill.store.tensors import decode_tensors, encode_tensors

STORED_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class SampleStates:
    """A sample of N tokens, P of them prompt. The last token predicts nothing, so it has no row."""

    sample_id: str
    prompt_length: int
    token_ids: torch.Tensor  # [N]
    aux: torch.Tensor  # [N - 1, 3 * hidden]: row t is token t
    final: torch.Tensor  # [N - P, hidden]: row i is token P - 1 + i, and so explains output token i


@dataclass(frozen=True)
class StatesHeader:
    revision: str
    layers: list[int]
    codec: str
    final_is_normed: bool = True


def stored_size(prompt_length: int, output_length: int, hidden_size: int) -> int:
    """An upper bound on the bytes that a sample adds to a shard."""
    tokens = prompt_length + output_length
    container_overhead = 2048
    return (3 * (tokens - 1) + output_length) * hidden_size * STORED_DTYPE.itemsize + 4 * tokens + container_overhead


def encode_states(header: StatesHeader, samples: Sequence[SampleStates]) -> bytes:
    # Copies, because torch.save writes the whole storage behind a view.
    records = [
        {
            "sample_id": sample.sample_id,
            "prompt_length": sample.prompt_length,
            "token_ids": sample.token_ids.to(torch.int32, copy=True),
            "aux": sample.aux.to(STORED_DTYPE, copy=True),
            "final": sample.final.to(STORED_DTYPE, copy=True),
        }
        for sample in samples
    ]
    return encode_tensors({"header": asdict(header), "samples": records})


def decode_states(data: bytes) -> tuple[StatesHeader, list[SampleStates]]:
    values = decode_tensors(data)
    return StatesHeader(**values["header"]), [SampleStates(**record) for record in values["samples"]]


def read_states(artifact: Artifact, shard: Shard) -> tuple[StatesHeader, list[SampleStates]]:
    data = artifact.read(shard)
    try:
        return decode_states(data)
    except Exception as error:  # torch raises many kinds for bytes that are no archive.
        fault = f"is not a shard of states: {first_line(error)}"
        raise condemn(artifact.files, artifact.path, shard, "unreadable_shard", fault) from error
