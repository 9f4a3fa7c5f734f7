"""Samples packed end to end, with no padding, and the blocks that are drafted in them.

Of a sample of N tokens, P of them prompt, the *anchors* are tokens P to N - 2: the target has produced them, and one
more follows. The block at anchor a sees the states of tokens 0 to a - 1, and its draft k is of token a + k + 1. That is
also draft 0 of anchor a + k, so each label and each teacher's state is held once.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from draftmill.nn.states import joined
from draftmill.runtime.devices import compute_dtype
from draftmill.store.states import SampleStates

GROUP_ROWS = 4096
"""Blocks go through the layers in groups of this many rows, so that memory does not grow with their number."""
_GROUP_VALUES = GROUP_ROWS * 6144


def group_rows_on_gpu(hidden_size: int) -> int:
    """A narrow drafter gets larger groups, since launching each one's kernels takes longer than running them."""
    return min(max(GROUP_ROWS, _GROUP_VALUES // hidden_size), 4 * GROUP_ROWS)


@dataclass(frozen=True)
class Blocks:
    """Positions stay on the host, where cutting the work up does not wait for a GPU."""

    embedded: Tensor  # [blocks, hidden]: the anchor's token
    starts: Tensor  # [blocks]: the first row of the context that each sees
    ends: Tensor  # [blocks]: the row after its last, rising
    positions: Tensor  # [blocks]: the anchor's
    drafts: int


@dataclass(frozen=True)
class Labelled:
    """The drafts of some blocks that lie within their samples. All is on the host."""

    places: Tensor  # [labelled]: indices into the blocks' drafts, flattened
    anchors: Tensor  # [labelled]: the anchor whose draft 0 has the same label
    steps: Tensor  # [labelled]: k

    def chunk(self, count: int) -> list["Labelled"]:
        """Cuts them between blocks, into at most this many parts. Each part's places start from 0."""
        starts = [int(rows[0]) for rows in (self.steps == 0).nonzero().chunk(count)]
        parts = (each.tensor_split(starts[1:]) for each in (self.places, self.anchors, self.steps))
        return [Labelled(places - places[0], anchors, steps) for places, anchors, steps in zip(*parts, strict=True)]


@dataclass(frozen=True)
class Batch:
    sample_ids: list[str]
    row_counts: list[int]
    anchor_counts: list[int]
    aux: Tensor  # [rows, layers * hidden]
    positions: Tensor  # [rows]
    tokens: Tensor  # [anchors]: token a
    embedded: Tensor  # [anchors, hidden]: the same, embedded
    labels: Tensor  # [anchors]: token a + 1
    teacher_states: Tensor  # [anchors, hidden]: the final state at token a
    spans: Tensor  # [anchors, 4], on the host: a block's start, end and position, and its drafts that can have a label
    is_source_text: Tensor | None = None  # [anchors], if any sample's answer is not the target's

    def as_one_conversation(self, positions: Tensor) -> "Batch":
        """Gives the batch in which each sample also attends to those before it, with its rows at `positions`."""
        _, ends, _, labels_left = self.spans.unbind(1)
        spans = torch.stack([torch.zeros_like(ends), ends, positions[ends - 1] + 1, labels_left], dim=1)
        return replace(self, spans=spans, positions=positions.to(self.positions.device, non_blocking=True))

    def groups(self, anchors: Tensor, drafts: int) -> Iterator[tuple[Blocks, Labelled]]:
        """Cuts the blocks at these rising anchors into groups of about one size."""
        rows = group_rows_on_gpu(self.embedded.shape[1]) if self.embedded.is_cuda else GROUP_ROWS
        for some in anchors.chunk(-(-len(anchors) * drafts // rows)):
            starts, ends, positions, labels_left = self.spans[some].unbind(1)
            embedded = self.embedded[some.to(self.embedded.device, non_blocking=True)]
            block, step = (torch.arange(drafts) < labels_left[:, None]).nonzero().unbind(1)
            labelled = Labelled(block * drafts + step, some[block] + step, step)
            yield Blocks(embedded, starts, ends, positions, drafts), labelled


def pack(
    samples: Sequence[SampleStates], embedding: Tensor, device: torch.device, source_texts: Container[str] = ()
) -> Batch:
    """`embedding` is [vocabulary, hidden], on the host."""
    outputs = [sample.token_ids[sample.prompt_length :].long() for sample in samples]
    dtype = compute_dtype(device)
    row_counts = [len(s.token_ids) - 2 for s in samples]
    anchor_counts = [len(output) - 1 for output in outputs]
    spans = []
    for end, rows, count in zip(accumulate(row_counts), row_counts, anchor_counts, strict=True):
        left = torch.arange(count, 0, -1)
        spans.append(torch.stack([torch.full_like(left, end - rows), end + 1 - left, rows + 1 - left, left], dim=1))
    marks = [sample.sample_id in source_texts for sample in samples]
    is_source_text = None
    if any(marks):
        is_source_text = joined(
            [torch.tensor(marks).repeat_interleave(torch.tensor(anchor_counts))], device, torch.bool
        )
    return Batch(
        sample_ids=[sample.sample_id for sample in samples],
        row_counts=row_counts,
        anchor_counts=anchor_counts,
        aux=joined([sample.aux[:-1] for sample in samples], device, dtype),
        positions=joined([torch.arange(rows) for rows in row_counts], device),
        tokens=joined([output[:-1] for output in outputs], device),
        embedded=joined([embedding[output[:-1]] for output in outputs], device, dtype),
        labels=joined([output[1:] for output in outputs], device),
        teacher_states=joined([sample.final[1:] for sample in samples], device, dtype),
        spans=torch.cat(spans),
        is_source_text=is_source_text,
    )
