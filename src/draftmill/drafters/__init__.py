"""Drafters guess the target's next tokens, and the target verifies them.

These names are all that a drafter family needs of draftmill, and they are part of the offered API.
"""

from draftmill.drafters.acceptance import Acceptance, walk
from draftmill.drafters.family import (
    INITIAL_WEIGHTS,
    DrafterFamily,
    Export,
    ReplayingDrafter,
    Trainable,
    TrainingCost,
    TrainingSetup,
)
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.live_loop import Draft, Drafter, DraftSession, Sampler, Verifier, speculate
from draftmill.engines.serving import DraftShape, Speculation
from draftmill.errors import DrafterFormatError
from draftmill.nn.projection import allocate_flat_gradients
from draftmill.recipe.training import SettledTraining, TrainingSettings
from draftmill.store.manifest import StageSettings
from draftmill.store.states import SampleStates
from draftmill.store.states.codecs import dequantized
from draftmill.target import Shape, Target
from draftmill.target.weights import read_embedding, read_head

__all__ = [
    "INITIAL_WEIGHTS",
    "Acceptance",
    "Draft",
    "DraftSession",
    "DraftShape",
    "Drafter",
    "DrafterFamily",
    "DrafterFormatError",
    "Export",
    "Hyperparameters",
    "ReplayingDrafter",
    "SampleStates",
    "Sampler",
    "SettledTraining",
    "Shape",
    "Speculation",
    "StageSettings",
    "Target",
    "Trainable",
    "TrainingCost",
    "TrainingSettings",
    "TrainingSetup",
    "Verifier",
    "allocate_flat_gradients",
    "dequantized",
    "read_embedding",
    "read_head",
    "speculate",
    "walk",
]
