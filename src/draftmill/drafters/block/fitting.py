"""A block drafter's first weights, and what else is fitted to some training samples before the first step."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from draftmill.devices import default_device
from draftmill.drafters.block.circuits import Circuits
from draftmill.drafters.block.config import BlockConfig
from draftmill.drafters.block.model import BlockModel
from draftmill.drafters.family import INITIAL_WEIGHTS, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.state_statistics import aux_spread, channel_moments, final_scale, in_fp64, state_metric
from draftmill.engines import TokenIds
from draftmill.store.states import SampleStates

_FITTED = "fitted"
_SMALLEST_CHANNEL = 0.1
"""As a share of the median channel's, so that a dead channel's rounding is not magnified."""


def choose_mask_token(embedding: Tensor, outputs: Iterable[TokenIds]) -> int:
    """Chooses the rarest token, and of those the last, whose embedding is of a usual size.

    The row is frozen. That of a padding or reserved token can be zero, which would leave the first layer no query.
    """
    counts = np.zeros(len(embedding), dtype=np.int64)
    for output in outputs:
        np.add.at(counts, output, 1)
    sizes = torch.linalg.vector_norm(embedding, dim=1).float()
    counts[(sizes < sizes.median() / 2).numpy()] = counts.max() + 1
    return int(np.flatnonzero(counts == counts.min())[-1])


def starts_from_fits(settings: Hyperparameters) -> bool:
    return not settings.init and settings.initialisation != "random"


def first_model(setup: TrainingSetup[BlockConfig]) -> BlockModel:
    model = BlockModel(setup.config)
    if initial := setup.tensors.get(INITIAL_WEIGHTS):
        model.load_state_dict(initial)
        if setup.hyperparameters.init:
            _even_out_fusion(model)
    else:
        model.initialise(setup.tensors["mask_token"], setup.hyperparameters.seed)
        # Only what was fitted is stored. The rest comes from the seed, and would be 12 GB at Kimi-K2.5's shape.
        model.load_state_dict(setup.tensors.get(_FITTED, {}), strict=False)
    return model


@torch.no_grad()
def _even_out_fusion(model: BlockModel) -> None:
    """Moves the size of each of a saved `fc`'s columns into `aux_scale`, which leaves the drafter's output as it is.

    The columns that read the target's huge channels are tiny, and one step of the usual size would swamp them.
    """
    sizes = model.fc.weight.square().mean(0).sqrt() * model.fc.in_features**0.5
    sizes = sizes.clamp(min=1e-3 * sizes.median() + 1e-12)
    model.fc.weight /= sizes
    model.aux_scale *= sizes


def fit(setup: TrainingSetup[BlockConfig], states: Sequence[SampleStates]) -> dict[str, Any]:
    settings, device, fits = setup.hyperparameters, default_device(), dict[str, Any]()
    if settings.state_loss:
        fits["state_metric"] = settings.state_loss * state_metric(states, device)
    if settings.state_noise:
        fits["aux_noise"] = settings.state_noise * aux_spread(states, device)
    if not starts_from_fits(settings):
        return fits
    # Not over prompts, whose first token has huge states.
    squares = channel_moments(in_fp64(sample.aux[sample.prompt_length - 1 : -1], device) for sample in states)[1]
    sizes = squares.sqrt().view(len(setup.config.layers), -1)
    floor = (_SMALLEST_CHANNEL * sizes.median(1, keepdim=True).values).clamp(min=1e-6)
    fits[_FITTED] = {"aux_scale": 1 / sizes.maximum(floor).flatten(), "norm.weight": final_scale(states, device)}
    if settings.initialisation == "lookup":
        shallow = replace(setup.config, depth=min(2, setup.config.depth))  # The later layers stay random.
        model = first_model(replace(setup, config=shallow, tensors={**setup.tensors, **fits}))
        circuits = Circuits(model, states, setup.tensors["embedding"], device)
        circuits.start_fusion()
        circuits.start_first_layer()
        if shallow.depth > 1:
            circuits.start_lookup_heads(setup.tensors["head"], settings.seed)
        if model.markov_head:
            fits["markov_basis"] = circuits.start_markov_head(setup.tensors["head"])
        weights = model.cpu().state_dict()
        fits[_FITTED] |= {name: weights[name] for name in weights if re.search(r"^fc\.|self_attn|markov", name)}
    return fits
