"""Choosing tokens from logits."""

import torch

from draftmill.engines.protocol import Sampling


def choose_tokens(logits: torch.Tensor, sampling: Sampling, uniform: torch.Tensor) -> torch.Tensor:
    """[batch, vocabulary] -> [batch]

    Each row brings its own random number in [0, 1), so a sample's output doesn't depend on its batch.
    """
    if sampling.temperature == 0:
        return logits.argmax(-1)
    cumulative = distribution(logits, sampling).cumsum(-1)
    chosen = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return chosen[:, 0].clamp(max=logits.shape[-1] - 1)


def distribution(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Gives the probabilities to sample from, at a temperature above 0."""
    probabilities = ((logits - logits.amax(-1, keepdim=True)).double() / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(-1, descending=True)
        outside = ranked.cumsum(-1) - ranked >= sampling.top_p
        probabilities = probabilities.scatter(-1, order, ranked.masked_fill(outside, 0))
    return probabilities / probabilities.sum(-1, keepdim=True)
