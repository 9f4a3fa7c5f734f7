"""Samples packed end to end, with no padding. The shift between states and tokens lives here, and nowhere else.

Row t pairs the target's state at token t with token t + 1, and predicts token t + 2. A sample of N tokens thus has rows
0 to N - 3. Serving drafts only from the prompt's last token on, so only rows from P - 1 on are *supervised*.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from draftmill.nn.rows import rolled
from draftmill.nn.states import joined
from draftmill.runtime.devices import compute_dtype
from draftmill.store.states import SampleStates
from draftmill.store.states.index import MIN_OUTPUT_TOKENS


@dataclass(frozen=True)
class Packing:
    """Where each sample lies. Its supervised rows are the last of its rows."""

    row_counts: list[int]
    supervised_counts: list[int]
    row_offsets: Tensor  # [samples + 1], int32
    supervised_offsets: Tensor  # [samples + 1], int32
    joined_at: Tensor | None = None  # [supervised]: their indices, if each sample also attends to those before it
    anchors: Tensor | None = None  # [anchors]: indices into the supervised rows, if only those have a query


@dataclass(frozen=True)
class Batch:
    packing: Packing
    aux: Tensor  # [rows, 3 * hidden]
    embedded: Tensor  # [rows, hidden]: the target's embedding of token t + 1
    positions: Tensor  # [rows]: t
    supervised: Tensor  # [supervised]: indices into the rows
    teacher_states: Tensor  # [supervised, hidden]: the final state at token t + 1
    labels: Tensor  # [supervised]: token t + 2
    steps_left: Tensor  # [supervised]: how many unroll steps have a label; the sample's last row has 1


def pack(samples: Sequence[SampleStates], embedding: Tensor, device: torch.device) -> Batch:
    """`embedding` is [vocabulary, hidden]. Left on the host, it saves the GPU 2 GiB at Kimi-K2.5's shape."""
    row_counts = [len(sample.token_ids) - 2 for sample in samples]
    supervised_counts = [len(sample.token_ids) - sample.prompt_length - 1 for sample in samples]
    if min(supervised_counts) < 1:
        raise ValueError(f"a sample needs {MIN_OUTPUT_TOKENS} output tokens to have a supervised row")
    row_ends = list(accumulate(row_counts))
    dtype = compute_dtype(device)

    def join(parts: list[Tensor], as_dtype: torch.dtype = torch.long) -> Tensor:
        return joined(parts, device, as_dtype)

    def offsets(counts: list[int]) -> Tensor:
        return join([torch.tensor([0, *accumulate(counts)])], torch.int32)

    return Batch(
        packing=Packing(row_counts, supervised_counts, offsets(row_counts), offsets(supervised_counts)),
        aux=join([sample.aux[:-1] for sample in samples], dtype),
        embedded=join([embedding.index_select(0, sample.token_ids[1:-1].long()) for sample in samples], dtype),
        positions=join([torch.arange(count) for count in row_counts]),
        supervised=join([torch.arange(end - n, end) for end, n in zip(row_ends, supervised_counts, strict=True)]),
        teacher_states=join([sample.final[1:] for sample in samples], dtype),
        labels=join([sample.token_ids[sample.prompt_length + 1 :] for sample in samples]),
        steps_left=join([torch.arange(count, 0, -1) for count in supervised_counts]),
    )


def as_one_conversation(batch: Batch, positions: Tensor) -> Batch:
    """Gives the batch in which each sample also attends to those before it, with its rows at `positions`."""
    packing = replace(batch.packing, joined_at=batch.supervised)
    return replace(batch, packing=packing, positions=positions.to(batch.positions.device, non_blocking=True))


def at_step(per_supervised_row: Tensor, step: int) -> Tensor:
    """What row t needs at unroll step k is what row t + k needs at step 0.

    Rows with `steps_left <= step` get another sample's values. No other row attends to them, and they get no loss.
    """
    return rolled(per_supervised_row, -step)
