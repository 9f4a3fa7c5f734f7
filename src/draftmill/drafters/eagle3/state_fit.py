"""The scales of the target's states, and a linear fit from aux states to the next final state.

A few channels hold most of a state's variance. A random `fc` would pass on little else, and a plain distance would
measure little else.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.store.codecs import dequantized
from draftmill.store.states import SampleStates

_AUX_RIDGE, _FINAL_RIDGE = 3e-2, 1e-2
"""As shares of the mean variance."""
_SMALLEST_CHANNEL = 1e-3
_LARGEST_SCALE = 2
"""Times the median."""
_TINY = 1e-12


def state_metric(samples: Sequence[SampleStates], device: torch.device) -> Tensor:
    """M, [hidden, hidden]: by `d M d`, all directions count alike, and the mean final state is 1 from the others."""
    hidden = _wide(samples[0].final, device).shape[1]
    total, products, count = torch.zeros(hidden, device=device).double(), _zeros(hidden, hidden, device), 0
    for final in (_wide(sample.final, device) for sample in samples):
        products.addmm_(final.T, final)
        total, count = total + final.sum(0), count + len(final)
    covariance = products / count - torch.outer(total, total) / count**2
    # From the products, so that states that never vary still have a scale.
    ridge = _FINAL_RIDGE * covariance.diagonal().mean().clamp(min=_SMALLEST_CHANNEL * products.trace() / count / hidden)
    metric = torch.linalg.inv(covariance + (ridge + _TINY) * torch.eye(hidden, device=device))
    scaled: Tensor = metric / (metric * covariance).sum().clamp(min=1)
    return scaled.float().cpu().contiguous()


def final_scale(samples: Iterable[SampleStates], device: torch.device) -> Tensor:
    """Each channel's size, [hidden]. The target's last norm sets it, and the drafter's would take too long to learn it.

    The few huge channels are capped, since at first they would turn the drafter's noise into huge logits.
    """
    sizes = _means(_wide(sample.final, device) for sample in samples)[1].sqrt()
    return sizes.clamp(max=_LARGEST_SCALE * sizes.median())


def aux_spread(samples: Iterable[SampleStates], device: torch.device) -> Tensor:
    """Each channel's standard deviation, [3 * hidden]. Not over prompts, whose first token has huge states."""
    mean, square = _means(_wide(sample.aux[sample.prompt_length - 1 : -1], device) for sample in samples)
    return (square - mean**2).clamp(min=0).sqrt()


@torch.no_grad()
def start_fusion(model: Eagle3Model, samples: Iterable[SampleStates], metric: Tensor, device: torch.device) -> None:
    """Makes `fc` pass on the directions of the aux states that best predict the next final state, by `metric`."""
    hidden, width = model.fc.weight.shape
    moments, cross, count = _zeros(width, width, device), _zeros(hidden, width, device), 0
    aux_total, final_total = moments.new_zeros(width), moments.new_zeros(hidden)
    for sample in samples:
        aux, final = _wide(sample.aux[sample.prompt_length - 1 : -1], device), _wide(sample.final[1:], device)
        if model.fc_norm:
            aux = F.rms_norm(torch.unflatten(aux, 1, (-1, hidden)), [hidden], eps=model.config.norm_eps).flatten(1)
        moments.addmm_(aux.T, aux)
        cross.addmm_(final.T, aux)
        aux_total, final_total, count = aux_total + aux.sum(0), final_total + final.sum(0), count + len(aux)
    if count < width:  # Too few rows to span the states, so a fit would throw most of them away.
        return

    squares = moments.diagonal() / count
    gain = (squares + _SMALLEST_CHANNEL * squares.mean() + _TINY).rsqrt()
    moments *= torch.outer(gain, gain / count)
    cross = (cross - torch.outer(final_total, aux_total) / count) * gain / count
    factor = torch.linalg.cholesky(moments + _AUX_RIDGE * torch.eye(width, device=device))
    # [hidden, width], between white states: its singular values are the canonical correlations.
    correlation = _power(metric.to(cross), 0.5) @ torch.linalg.solve_triangular(factor.T, cross, upper=True, left=False)
    # Each direction is weighted by the root of its correlation, so that weak ones are still there to learn from.
    weighted = _power(correlation @ correlation.T, -0.25) @ correlation
    weight = torch.linalg.solve_triangular(factor, weighted, upper=False, left=False)
    weight /= (weight @ moments * weight).sum(1).mean().sqrt().clamp(min=_TINY)

    model.fc.weight.copy_(weight if model.fc_norm else weight * gain)
    for norm, part in zip(model.fc_norm or (), gain.split(hidden), strict=False):
        norm.get_parameter("weight").copy_(part)


def _means(pieces: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Of each channel, and of its square, over all rows."""
    sums = torch.zeros(())
    for rows in pieces:
        sums = sums + torch.stack([torch.ones_like(rows).sum(0), rows.sum(0), rows.square().sum(0)])
    mean, square = (sums[1:] / sums[0]).float().cpu()
    return mean, square


def _power(symmetric: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(symmetric)
    result: Tensor = vectors * values.clamp(min=_TINY) ** exponent @ vectors.T
    return result


def _wide(rows: Tensor, device: torch.device) -> Tensor:
    """In fp32, the rounding of a few huge channels could outweigh the ridge."""
    return dequantized(rows.to(device)).double()


def _zeros(rows: int, columns: int, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, dtype=torch.float64, device=device)
