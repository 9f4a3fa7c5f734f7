"""EAGLE-3's first weights, and what else is fitted to some training samples before the first step."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from draftmill.devices import default_device
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.lookup_heads import start_lookup_heads
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.state_fit import aux_spread, final_scale, start_fusion, state_metric
from draftmill.drafters.family import INITIAL_WEIGHTS, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.errors import RecipeError
from draftmill.store.states import SampleStates

MAX_HEAD_DRIFT = 0.5
"""As a share of the head's norm. One that was trained from random is at about 1."""


def first_model(setup: TrainingSetup[Eagle3Config]) -> Eagle3Model:
    model, tensors = Eagle3Model(setup.config), setup.tensors
    if initial := tensors.get(INITIAL_WEIGHTS):
        model.load_state_dict(initial)
    else:
        head = None if setup.hyperparameters.initialisation == "random" else tensors["teacher_head"]
        model.initialise(tensors["vocabulary"], head, setup.hyperparameters.seed)
    return model


def needs_fits(settings: Hyperparameters) -> bool:
    return settings.initialisation == "lookup" or _needs_scale(settings) or bool(settings.state_noise)


def fit(setup: TrainingSetup[Eagle3Config], states: Sequence[SampleStates]) -> dict[str, Any]:
    settings, device, initial = setup.hyperparameters, default_device(), setup.tensors.get(INITIAL_WEIGHTS)
    fits: dict[str, Any] = {}
    metric, scale = state_metric(states, device), final_scale(states, device)
    if settings.state_loss:
        scale = _saved_scale(initial["lm_head.weight"], setup.tensors["teacher_head"]) if initial else scale
        fits["state_loss"] = [settings.state_loss * metric, scale]
    if settings.state_noise:
        fits["aux_noise"] = settings.state_noise * aux_spread(states, device)
    if not initial and settings.initialisation != "random":
        model = first_model(setup)
        if settings.initialisation == "lookup":
            start_fusion(model, states, metric, device)
            start_lookup_heads(model, states, setup.tensors["embedding"], settings.seed, device)
        fits[INITIAL_WEIGHTS] = model.cpu().state_dict()
        if _needs_scale(settings):
            fits[INITIAL_WEIGHTS]["lm_head.weight"] *= scale
    return fits


def _needs_scale(settings: Hyperparameters) -> bool:
    """A head that learns by the logits alone finds its own scale."""
    return bool(settings.state_loss) or not settings.train_head


def _saved_scale(head: Tensor, teacher_head: Tensor) -> Tensor:
    """Measures how much larger each of the head's columns is than the target's, and so its input smaller: [hidden]."""
    teacher_head = teacher_head.float()
    scale = (head * teacher_head).sum(0) / teacher_head.square().sum(0).clamp(min=1e-12)
    if (head - teacher_head * scale).norm() > MAX_HEAD_DRIFT * head.norm():
        raise RecipeError("training.state_loss: it needs a head like the target's, and that of training.init is not")
    return scale
