"""The released trainer and its inputs, which knew only EAGLE-3, and called micro-batches lanes."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from draftmill.drafters.eagle3.batch import Batch, pack
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.drafter import replay
from draftmill.drafters.eagle3.family import LAYER_COUNT
from draftmill.drafters.eagle3.fitting import first_model
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.trainable import Eagle3Trainable
from draftmill.drafters.eagle3.weights import WorkingWeights
from draftmill.drafters.family import TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.nn.losses import Objective, StateLoss
from draftmill.recipe import TrainingSettings
from draftmill.registry import DEFAULT_FAMILY
from draftmill.store import ArtifactWriter, Spec, Store
from draftmill.store.files import Data
from draftmill.store.sample_refs import SampleRef
from draftmill.store.states import Fetch, SampleStates, StatesLayout
from draftmill.training import batching, fits, state_buffer, trainer
from draftmill.training.inputs import TrainingInputs
from draftmill.training.loader import pack_ahead
from draftmill.training.selection import BestEpoch

FITS, MAX_BYTES, TOKENS_PER_DIMENSION = fits.FITS, fits.MAX_BYTES, fits.TOKENS_PER_DIMENSION
Lane = list[SampleRef]
_TENSORS = ("vocabulary", "embedding", "teacher_head", "initial", "state_loss", "aux_noise")


@dataclass(frozen=True)
class PlannedStep:
    epoch: int
    window: int
    lanes: list[Lane]

    @property
    def micro_batches(self) -> list[Lane]:
        return self.lanes

    supervised_rows = batching.PlannedStep.supervised_rows
    tokens = batching.PlannedStep.tokens
    batches = batching.PlannedStep.batches


def _with_lanes(steps: Sequence[batching.PlannedStep]) -> list[PlannedStep]:
    return [PlannedStep(step.epoch, step.window, step.micro_batches) for step in steps]


def most_shards(lanes: int) -> int:
    return batching.max_window_shards(lanes)


def plan_epoch(
    samples: Sequence[SampleRef],
    batch_tokens: int,
    lanes: int,
    seed: int,
    epoch: int,
    window_bytes: int = batching.WINDOW_BYTES,
    weights: Mapping[str, float] | None = None,
) -> list[PlannedStep]:
    return _with_lanes(batching.plan_epoch(samples, batch_tokens, lanes, seed, epoch, window_bytes, weights))


def packed_ahead(
    batches: Iterator[list[SampleStates]], embedding: Tensor, device: torch.device
) -> Generator[Batch | None, None, None]:
    return pack_ahead(batches, lambda samples: pack(samples, embedding, device), device)


class StateBuffer(state_buffer.StateBuffer):
    def put(self, step: int, lane: int, data: Data, max_bytes: int) -> None:
        super().put(step, lane, data, max_bytes)


class Trainer(trainer.Trainer):
    def __init__(
        self,
        model: Eagle3Model,
        teacher_head: Tensor,
        schedule: trainer.Schedule,
        unroll_steps: int,
        device: torch.device,
        *,
        fp8: bool = False,
        objective: Objective = Objective(),
        state_loss: StateLoss | None = None,
        aux_noise: Tensor | None = None,
        optimizer: str = "adamw",
        weight_decay: float = 0,
    ) -> None:
        no_embedding = torch.empty(0)  # Its callers pack their own batches.
        options: dict[str, Any] = {"fp8": fp8, "objective": objective, "state_loss": state_loss, "aux_noise": aux_noise}
        trainable = Eagle3Trainable(model, no_embedding, teacher_head, unroll_steps, device, **options)
        super().__init__(trainable, schedule, optimizer, weight_decay)
        self.weights = trainable.weights


class Selection(BestEpoch):
    def __init__(self, samples: Sequence[SampleStates], embedding: Tensor, patience: int) -> None:
        super().__init__(samples, patience)
        self._embedding = embedding

    def measure(self, epoch: int, weights: WorkingWeights) -> float | None:  # type: ignore[override]
        trainable: Any = SimpleNamespace(
            model=weights.model, replay=lambda samples, length: replay(weights, self._embedding, samples, length)
        )
        return super().measure(epoch, trainable)


@dataclass(frozen=True)
class TrainingJob:
    """It has all the attributes of `TrainingInputs` too, so today's loop and launcher take it."""

    spec: Spec
    settings: TrainingSettings
    samples: list[SampleRef]
    vocabulary: Tensor
    embedding: Tensor
    teacher_head: Tensor
    weights: dict[str, float] = field(default_factory=dict)
    buffer: str | None = None
    validation: list[SampleStates] = field(default_factory=list)
    initial: dict[str, Tensor] | None = None
    state_loss: list[Tensor] | None = None
    aux_noise: Tensor | None = None

    family_name = DEFAULT_FAMILY
    family = TrainingInputs.family

    @cached_property
    def setup(self) -> TrainingSetup[Eagle3Config]:
        settings = {"held_out": 0, **self.spec.settings, "fp8": self.settings.fp8}
        tensors = {name: getattr(self, name) for name in _TENSORS}
        return TrainingSetup(
            Eagle3Config(**self.spec.settings["drafter"]), Hyperparameters.from_settings(settings), tensors
        )

    @cached_property
    def plan(self) -> list[PlannedStep]:
        return _with_lanes(_to_inputs(self).plan)

    def first_model(self) -> Eagle3Model:
        return first_model(self.setup)

    def fetcher(self, store: Store) -> Fetch:
        return _to_inputs(self).fetcher(store)

    def encode(self) -> bytes:
        return _to_inputs(self).encode()

    @classmethod
    def decode(cls, data: Data, store: Store) -> Self:
        job = TrainingInputs.decode(data, store)
        shared = {
            name: getattr(job, name) for name in ("spec", "settings", "samples", "weights", "buffer", "validation")
        }
        return cls(**shared, **job.setup.tensors)


def _to_inputs(job: TrainingJob) -> TrainingInputs:
    return TrainingInputs(
        job.spec, job.settings, job.family_name, job.setup, job.samples, job.weights, job.buffer, job.validation
    )


def tokens_within(memory_bytes: int, hidden_size: int) -> int:
    return StatesLayout(hidden_size, LAYER_COUNT).tokens_within(memory_bytes)


def prepared(
    job: TrainingJob,
    validation: Sequence[SampleRef],
    writer: ArtifactWriter,
    read: Callable[[Sequence[SampleRef]], list[SampleStates]],
) -> TrainingJob:
    completed = fits.add_fits_and_validation(_to_inputs(job), validation, writer, read)
    return replace(job, validation=completed.validation, **completed.setup.tensors)
