"""Reading a drafter back from the train and export artifacts."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.torch

from draftmill.drafters.family import AnyFamily
from draftmill.drafters.registry import family_named
from draftmill.registry import DEFAULT_FAMILY
from draftmill.store import Artifact
from draftmill.store.manifest import StageSettings
from draftmill.store.tensors import decode_tensors
from draftmill.target import Target

WEIGHTS = "weights"
HISTORY = "history"
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
CARD_FILE = "README.md"


@dataclass(frozen=True)
class TrainedWith(StageSettings):
    """The settings of a train artifact, apart from its hyperparameters and its selection of samples."""

    drafter: dict[str, Any]
    """The family's config."""
    revision: str = ""
    family: str = DEFAULT_FAMILY
    online: bool = False


@dataclass(frozen=True)
class ExportedWith(StageSettings):
    format: str
    """The serving back end's name."""
    layer_ids: list[int]
    dtype: str
    model: str | None = None
    """The target, if the export names it."""


def family_and_config(trained: Artifact) -> tuple[AnyFamily, Any]:
    settings = TrainedWith.of(trained.manifest.spec)
    family = family_named(settings.family)
    return family, family.config_type.from_settings(settings.drafter)


def load_trained(trained: Artifact) -> Any:
    """Loads the trained model, in fp32."""
    family, config = family_and_config(trained)
    model = family.new_model(config)
    model.load_state_dict(decode_tensors(trained.read(trained.shard(WEIGHTS)))["model"])
    return model


def load_exported(family: AnyFamily, exported: Artifact, target: Target) -> Any:
    """Loads the model from the files that a server would get."""
    config, _ = family.read_config(json.loads(exported.read(exported.shard(CONFIG_FILE))), target)
    return family.read_weights(config, safetensors.torch.load(exported.read(exported.shard(WEIGHTS_FILE))), target)


def engine_of(exported: Artifact) -> str:
    """Names the serving back end that the export is for."""
    return ExportedWith.of(exported.manifest.spec).format
