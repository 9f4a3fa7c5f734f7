"""The scales of the target's states, and a linear fit from aux states to the next final state.

A few channels hold most of a state's variance. A random `fc` would pass on little else, and a plain distance would
measure little else.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.state_statistics import SMALLEST_CHANNEL, TINY, fp64_zeros, in_fp64, matrix_power
from draftmill.drafters.state_statistics import aux_spread as aux_spread
from draftmill.drafters.state_statistics import final_scale as final_scale
from draftmill.drafters.state_statistics import state_metric as state_metric
from draftmill.store.states import SampleStates

_AUX_RIDGE = 3e-2
"""As a share of the mean variance."""


@torch.no_grad()
def start_fusion(model: Eagle3Model, samples: Iterable[SampleStates], metric: Tensor, device: torch.device) -> None:
    """Makes `fc` pass on the directions of the aux states that best predict the next final state, by `metric`."""
    hidden, width = model.fc.weight.shape
    moments, cross, count = fp64_zeros(width, width, device), fp64_zeros(hidden, width, device), 0
    aux_total, final_total = moments.new_zeros(width), moments.new_zeros(hidden)
    for sample in samples:
        aux, final = in_fp64(sample.aux[sample.prompt_length - 1 : -1], device), in_fp64(sample.final[1:], device)
        if model.fc_norm:
            aux = F.rms_norm(torch.unflatten(aux, 1, (-1, hidden)), [hidden], eps=model.config.norm_eps).flatten(1)
        moments.addmm_(aux.T, aux)
        cross.addmm_(final.T, aux)
        aux_total, final_total, count = aux_total + aux.sum(0), final_total + final.sum(0), count + len(aux)
    if count < width:  # Too few rows to span the states, so a fit would throw most of them away.
        return

    squares = moments.diagonal() / count
    gain = (squares + SMALLEST_CHANNEL * squares.mean() + TINY).rsqrt()
    moments *= torch.outer(gain, gain / count)
    cross = (cross - torch.outer(final_total, aux_total) / count) * gain / count
    factor = torch.linalg.cholesky(moments + _AUX_RIDGE * torch.eye(width, device=device))
    # [hidden, width], between white states: its singular values are the canonical correlations.
    correlation = matrix_power(metric.to(cross), 0.5) @ torch.linalg.solve_triangular(
        factor.T, cross, upper=True, left=False
    )
    # Each direction is weighted by the root of its correlation, so that weak ones are still there to learn from.
    weighted = matrix_power(correlation @ correlation.T, -0.25) @ correlation
    weight = torch.linalg.solve_triangular(factor, weighted, upper=False, left=False)
    weight /= (weight @ moments * weight).sum(1).mean().sqrt().clamp(min=TINY)

    model.fc.weight.copy_(weight if model.fc_norm else weight * gain)
    for norm, part in zip(model.fc_norm or (), gain.split(hidden), strict=False):
        norm.get_parameter("weight").copy_(part)
