"""Samples' states on the training device, and the statistics that first weights and regularisers take from them."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from draftmill.runtime.grouping import group_within
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import decoded_form, dequantized

_FINAL_RIDGE = 1e-2
"""The ridge is a share of the mean variance."""
SMALLEST_CHANNEL = 1e-3
_LARGEST_SCALE = 2
"""Times the median."""
TINY = 1e-12
_STRETCH_TOKENS = 4096


def joined(parts: Sequence[Tensor], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Only from pinned memory does a copy to the GPU leave it free to compute. Quantized rows are decoded there."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    on_host = torch.empty(shape, dtype=parts[0].dtype, pin_memory=device.type == "cuda")
    return dequantized(torch.cat([*parts], out=on_host).to(device, non_blocking=True)).to(dtype)


def in_stretches(samples: Sequence[SampleStates]) -> list[list[SampleStates]]:
    """Groups short samples for a fit. Alone, each would take longer to hand to a GPU than its products do."""
    return group_within(samples, _STRETCH_TOKENS, lambda sample: len(sample.token_ids))


def final_rows(samples: Sequence[SampleStates], device: torch.device) -> Iterator[Tensor]:
    return (in_fp64([sample.final for sample in some], device) for some in in_stretches(samples))


def output_aux_rows(samples: Sequence[SampleStates], device: torch.device) -> Iterator[Tensor]:
    """Leaves out the prompts, whose first token has huge states."""
    return (in_fp64([s.aux[s.prompt_length - 1 : -1] for s in some], device) for some in in_stretches(samples))


def state_metric(samples: Sequence[SampleStates], device: torch.device) -> Tensor:
    """M, [hidden, hidden]: by `d M d`, all directions count alike, and the mean final state is 1 from the others."""
    hidden = decoded_form(samples[0].final)[1][1]
    total = torch.zeros(hidden, device=device).double()
    products = fp64_zeros(hidden, hidden, device)
    count = 0
    for final in final_rows(samples, device):
        products.addmm_(final.T, final)
        total = total + final.sum(0)
        count = count + len(final)
    covariance = products / count - torch.outer(total, total) / count**2
    # From the products, so that states that never vary still have a scale.
    ridge = _FINAL_RIDGE * covariance.diagonal().mean().clamp(min=SMALLEST_CHANNEL * products.trace() / count / hidden)
    metric = torch.linalg.inv(covariance + (ridge + TINY) * torch.eye(hidden, device=device))
    scaled: Tensor = metric / (metric * covariance).sum().clamp(min=1)
    return scaled.float().cpu().contiguous()


def final_scale(samples: Sequence[SampleStates], device: torch.device) -> Tensor:
    """Gives each channel's size, [hidden], which the target's last norm sets and a drafter would be slow to learn.

    The few huge channels are capped, since at first they would turn the drafter's noise into huge logits.
    """
    sizes = channel_moments(final_rows(samples, device))[1].sqrt()
    return sizes.clamp(max=_LARGEST_SCALE * sizes.median())


def aux_spread(samples: Sequence[SampleStates], device: torch.device) -> Tensor:
    """Gives each channel's standard deviation, over the outputs."""
    mean, square = channel_moments(output_aux_rows(samples, device))
    return (square - mean**2).clamp(min=0).sqrt()


def channel_moments(pieces: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Gives the mean of each channel, and of its square, over all rows."""
    sums = torch.zeros(())
    for rows in pieces:
        sums = sums + torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), rows.square().sum(0)])
    mean, square = (sums[1:] / sums[0]).float().cpu()
    return mean, square


def matrix_power(symmetric: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(symmetric)
    result: Tensor = vectors * values.clamp(min=TINY) ** exponent @ vectors.T
    return result


def in_fp64(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    """In fp32, the rounding of a few huge channels could outweigh the ridge."""
    return joined(parts, device, torch.float64)


def fp64_zeros(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, dtype=torch.float64, device=device)


def gaussian_like(aux: Tensor, row_counts: Sequence[int], seeds: Sequence[int]) -> Tensor:
    """Draws the noise for packed states. Each sample has a seed, so ranks, batching and a resume change nothing."""
    noise = torch.empty_like(aux)
    generator = torch.Generator(aux.device)
    for rows, seed in zip(noise.split(row_counts), seeds, strict=True):
        rows.normal_(generator=generator.manual_seed(seed))
    return noise
