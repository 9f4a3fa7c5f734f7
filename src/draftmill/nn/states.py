"""Samples' states on the training device, and the statistics that first weights and regularisers take from them."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import dequantized

_FINAL_RIDGE = 1e-2
"""The ridge is a share of the mean variance."""
SMALLEST_CHANNEL = 1e-3
_LARGEST_SCALE = 2
"""Times the median."""
TINY = 1e-12
_STRETCH_ROWS = 2048


def joined(parts: Sequence[Tensor], device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Only from pinned memory does a copy to the GPU leave it free to compute. Quantized rows are decoded there."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    on_host = torch.empty(shape, dtype=parts[0].dtype, pin_memory=device.type == "cuda")
    return dequantized(torch.cat([*parts], out=on_host).to(device, non_blocking=True)).to(dtype)


def in_stretches(pieces: Iterable[Sequence[Tensor]]) -> Iterator[list[Tensor]]:
    """Joins the rows of short samples, in fp64. Adding one's products to a large sum is bound by the sum's memory."""
    held: list[Sequence[Tensor]] = []
    rows = 0
    for piece in pieces:
        held.append(piece)
        rows += len(piece[0])
        if rows >= _STRETCH_ROWS:
            yield [torch.cat(parts).double() for parts in zip(*held, strict=True)]
            held = []
            rows = 0
    if held:
        yield [torch.cat(parts).double() for parts in zip(*held, strict=True)]


def state_metric(samples: Sequence[SampleStates], device: torch.device) -> Tensor:
    """M, [hidden, hidden]: by `d M d`, all directions count alike, and the mean final state is 1 from the others."""
    hidden = in_fp64(samples[0].final, device).shape[1]
    total = torch.zeros(hidden, device=device).double()
    products = fp64_zeros(hidden, hidden, device)
    count = 0
    for final in (in_fp64(sample.final, device) for sample in samples):
        products.addmm_(final.T, final)
        total = total + final.sum(0)
        count = count + len(final)
    covariance = products / count - torch.outer(total, total) / count**2
    # From the products, so that states that never vary still have a scale.
    ridge = _FINAL_RIDGE * covariance.diagonal().mean().clamp(min=SMALLEST_CHANNEL * products.trace() / count / hidden)
    metric = torch.linalg.inv(covariance + (ridge + TINY) * torch.eye(hidden, device=device))
    scaled: Tensor = metric / (metric * covariance).sum().clamp(min=1)
    return scaled.float().cpu().contiguous()


def final_scale(samples: Iterable[SampleStates], device: torch.device) -> Tensor:
    """Gives each channel's size, [hidden], which the target's last norm sets and a drafter would be slow to learn.

    The few huge channels are capped, since at first they would turn the drafter's noise into huge logits.
    """
    sizes = channel_moments(in_fp64(sample.final, device) for sample in samples)[1].sqrt()
    return sizes.clamp(max=_LARGEST_SCALE * sizes.median())


def aux_spread(samples: Iterable[SampleStates], device: torch.device) -> Tensor:
    """Gives each channel's standard deviation, without prompts, whose first token has huge states."""
    mean, square = channel_moments(in_fp64(sample.aux[sample.prompt_length - 1 : -1], device) for sample in samples)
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


def in_fp64(rows: Tensor, device: torch.device) -> Tensor:
    """In fp32, the rounding of a few huge channels could outweigh the ridge."""
    return dequantized(rows.to(device)).double()


def fp64_zeros(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, dtype=torch.float64, device=device)


def gaussian_like(aux: Tensor, row_counts: Sequence[int], seeds: Sequence[int]) -> Tensor:
    """Draws the noise for packed states. Each sample has a seed, so ranks, batching and a resume change nothing."""
    noise = torch.empty_like(aux)
    generator = torch.Generator(aux.device)
    for rows, seed in zip(noise.split(row_counts), seeds, strict=True):
        rows.normal_(generator=generator.manual_seed(seed))
    return noise
