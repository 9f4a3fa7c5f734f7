"""Noise on the aux states, so that a drafter can't learn a small corpus by heart."""

from dataclasses import replace

import torch
from torch import Tensor

from draftmill.drafters.eagle3.batch import Batch


def with_noise(batch: Batch, sizes: Tensor, step: int) -> Batch:
    """`sizes` is each channel's standard deviation: [3 * hidden].

    A sample's noise depends only on the step and on its lengths, so ranks, batching and a resume change nothing.
    """
    noise, generator, packing = torch.empty_like(batch.aux), torch.Generator(batch.aux.device), batch.packing
    for rows, supervised in zip(noise.split(packing.row_counts), packing.supervised_counts, strict=True):
        # Unlike that of text, the hash of whole numbers is the same in every process.
        rows.normal_(generator=generator.manual_seed(hash((step, len(rows), supervised)) % 2**32))
    return replace(batch, aux=noise.mul_(sizes).add_(batch.aux))
