"""What a family of trained drafters gives the pipeline. docs/extending.md shows how to add one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from draftmill.drafters.acceptance import Acceptance
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.live_loop import Drafter, Sampler
from draftmill.engines import TokenIds
from draftmill.engines.serving import DraftShape, Speculation
from draftmill.recipe import SettledTraining, TrainingSettings
from draftmill.store.manifest import StageSettings
from draftmill.store.states import SampleStates
from draftmill.target import Shape, Target

Config = TypeVar("Config", bound=StageSettings)
"""The drafter's architecture. It has at least the fields `hidden_size` and `layers`, the target's that it reads."""
Model = TypeVar("Model", bound=nn.Module)
"""A drafter's model holds its weights, and keeps its `config` as an attribute."""
Batch = TypeVar("Batch")

INITIAL_WEIGHTS = "initial"
EXPORTED_DRAFT_LENGTH = 3
"""The draft length of a family that names none of its own."""


@dataclass(frozen=True)
class TrainingSetup(Generic[Config]):
    """Holds all that a rank builds its model and its step from."""

    config: Config
    hyperparameters: Hyperparameters
    tensors: Mapping[str, Any]
    """What `frozen_tensors` and `fit` gave. A state dict to start from, if there is one, is under `INITIAL_WEIGHTS`."""
    source_texts: frozenset[str] = frozenset()
    """The ids of the samples whose answer is the source's text, which the target has only read."""


@dataclass(frozen=True)
class Export:
    config: dict[str, Any]
    """This is written to config.json."""
    weights: bytes
    """These are written to model.safetensors."""
    card_rows: dict[str, str] = field(default_factory=dict)
    """More rows for the model card's table."""


@dataclass(frozen=True)
class TrainingCost:
    """`plan` estimates from this, until a training has been measured."""

    layer_rows: int
    """The rows whose activations in one decoder layer are held at once, summed over layers."""
    relative_time: float = 1
    """This is the time for a token, over EAGLE-3's on the same target."""


class Trainable(Protocol[Batch]):
    """A model on the training device, with its forward and backward pass."""

    @property
    def model(self) -> nn.Module:
        """Gives the master weights, in fp32."""

    def matrices(self) -> list[Tensor]:
        """Lists the parameters that Muon updates and that decay. All others get AdamW."""

    def allocate_gradients(self) -> Tensor:
        """Makes each parameter's gradient a view of one flat buffer, and returns that buffer."""

    def pack(self, samples: Sequence[SampleStates]) -> Batch:
        """Builds a micro-batch on the device: a dataclass of tensors. It runs on a thread of its own."""

    def add_gradients(self, batches: Iterable[Batch], all_rows: int, step: int) -> Tensor:
        """Adds this rank's share of a step's gradients, and returns its share of the loss and of the accuracy: [2].

        `all_rows` counts the supervised rows of the whole step, on all ranks.
        """

    def refresh(self) -> None:
        """Brings any working copies up to date, after the master weights have changed."""

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        """Counts what a live loop would accept of each sample, with the present weights."""


class ReplayingDrafter(Drafter, Protocol):
    """A trained drafter that can also be measured over stored states, without running the target."""

    def replay(self, samples: Sequence[SampleStates], draft_length: int) -> list[Acceptance]:
        """Counts what a live, greedy loop would accept of each sample."""

    def drafting(self, how: Sampler) -> Drafter:
        """Gives the same drafter, with sessions that sample their drafts. Fixed drafts are correct too."""
        return self

    def replay_shapes(
        self, sample: SampleStates, head: Tensor | None, sampler: Sampler
    ) -> dict[tuple[DraftShape, bool], Acceptance]:
        """Replays each shape that it can be served with. The flag marks drafts that are sampled.

        `head` is the target's, and is given if the sample was drawn at a temperature above 0.
        """
        return {}


class DrafterFamily(Protocol[Config, Model]):
    """A family keeps no state. The methods that have a body here are optional."""

    title: str
    config_type: type[Config]
    options_type: type[BaseModel] | None = None
    """The family's own keys, which a recipe gives under `drafters.NAME.options`. They arrive as `settings.options`.

    What changes the trained weights must go into the config, which is part of the fingerprint.
    """
    algorithm: str = "EAGLE3"
    """The speculative algorithm whose layer numbers and flags a server uses, in SGLang's spelling."""
    refused_files: Sequence[str] = ()
    """Files that an engine would load beside a saved drafter's weights, and that the family can't read."""

    def choose_layers(self, shape: Shape, offered: Sequence[int] | None) -> Sequence[int]:
        """Chooses the target's layers to read: among those `offered`, if the recipe names any."""

    def defaults(self, settings: TrainingSettings, shape: Shape, tokens: int, saved: Config | None) -> dict[str, Any]:
        """Chooses values of `training` keys for that many output tokens, where the shared rules don't suit the family.

        The recipe's own values overrule them. `saved` is the config of the drafter that a warm start begins with.
        """
        return {}

    def configure(self, settings: SettledTraining, shape: Shape, layers: Sequence[int]) -> Config:
        """Sizes a drafter that starts from nothing."""

    def for_target(self, config: Config, target: Target) -> Config:
        """Adds to a new drafter's config what depends on the target's class, and not on its shape."""
        return config

    def hyperparameters(self, settings: SettledTraining, shape: Shape, config: Config) -> Hyperparameters:
        """Gives the keys that decide the result of the training, and so its fingerprint."""
        return Hyperparameters.resolve(settings, shape)

    def training_cost(self, config: Config, hyperparameters: Hyperparameters, shape: Shape) -> TrainingCost:
        return TrainingCost(hyperparameters.batch_tokens * hyperparameters.unroll_steps)

    def new_model(self, config: Config) -> Model:
        """Builds the module, whose weights are then loaded or counted."""

    def frozen_tensors(
        self, config: Config, target: Target, outputs: Iterable[TokenIds], start: Model | None
    ) -> dict[str, Any]:
        """Reads what the ranks need of the target, which they never open. `outputs` are the training samples'."""

    def needs_fits(self, hyperparameters: Hyperparameters) -> bool:
        return False

    def fit(self, setup: TrainingSetup[Config], states: Sequence[SampleStates]) -> dict[str, Any]:
        """Fits more tensors, such as the first weights, to some training samples. They are stored for a resume."""
        return {}

    def trainable(self, setup: TrainingSetup[Config], device: torch.device) -> Trainable[Any]:
        """Builds the model with its first weights, which must be the same on every rank."""

    def drafter(self, model: Model, target: Target, device: torch.device) -> ReplayingDrafter:
        """Wraps a trained model so that it drafts: token by token in a live loop, or replayed over stored states."""

    def draft_length(self, config: Config) -> int:
        """Gives the length that chooses the best epoch, and that the export suggests.

        It is measured and served at this one too, unless the recipe has an `evaluation.draft_length`.
        """
        return EXPORTED_DRAFT_LENGTH

    def draft_passes(self, draft_length: int) -> int:
        """Counts the forward passes that one draft takes. Each is charged `evaluation.draft_cost`."""

    def speculation(self, config: Config, path: str, draft_length: int) -> Speculation:
        """Says how a server is to run the export at `path`."""

    def ignored_options(self, config: Config, backend: str) -> list[str]:
        """Lists what that back end would silently ignore of this drafter. The export is refused if there is any."""
        return []

    def export(
        self, config: Config, weights: dict[str, Tensor], target: Target, backend: str, layer_ids: Sequence[int]
    ) -> Export:
        """Encodes a state dict for that back end. `layer_ids` are in its numbering."""

    def recognises(self, saved: Mapping[str, Any]) -> bool:
        """Tells whether a saved config.json is of this family."""

    def saved_classes(self) -> Sequence[str]:
        """Lists the usual `architectures` of its saved drafters, for the message about one that is not known."""
        return ()

    def is_read_as_saved(self, saved: Mapping[str, Any], backend: str) -> bool:
        """Tells whether that back end reads a saved config.json as `read_config` does. If not, it gets an export."""
        return True

    def read_config(self, saved: Mapping[str, Any], target: Target) -> tuple[Config, str | None]:
        """Reads a saved config.json, with a warning if it is ambiguous. Raises a DrafterFormatError if it can't."""

    def read_weights(self, config: Config, tensors: Mapping[str, Tensor], target: Target) -> Model:
        """Loads saved tensors. Raises a DrafterFormatError if one is missing or unknown."""

    def overruled_keys(self, config: Config, settings: TrainingSettings, source: str) -> list[str]:
        """Says, in a sentence each, which `training` keys the drafter saved at `source` overrules."""
        return []


AnyFamily = DrafterFamily[Any, Any]
