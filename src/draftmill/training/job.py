"""All that a training needs besides the store. Ranks get it from there, and never open the target."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.plan import PlannedStep, plan_epoch
from draftmill.drafters.eagle3.samples import SampleRef, StatesShard, by_shard
from draftmill.drafters.eagle3.shard_cache import ShardCache
from draftmill.folders import cache_folder
from draftmill.recipe import TrainingSettings
from draftmill.store import Artifact, Spec, Store
from draftmill.store.files import S3_SCHEME, Data
from draftmill.store.states import Fetch, SampleStates
from draftmill.store.tensors import decode_tensors, encode_tensors


@dataclass(frozen=True)
class TrainingJob:
    spec: Spec
    """Its settings determine the result."""
    settings: TrainingSettings
    """For those that don't, such as the time between checkpoints."""
    samples: list[SampleRef]
    vocabulary: Tensor  # [draft vocabulary]: rising target ids
    embedding: Tensor  # [vocabulary, hidden]
    teacher_head: Tensor  # [draft vocabulary, hidden]
    weights: dict[str, float] = field(default_factory=dict)
    """By dataset."""
    buffer: str | None = None
    """Online, where the states arrive. The samples' shards are then those of the generations."""
    validation: list[SampleStates] = field(default_factory=list)
    """For choosing the epoch to keep."""
    initial: dict[str, Tensor] | None = None
    """The weights to start from."""
    state_loss: list[Tensor] | None = None
    """The fields of a `StateLoss`."""
    aux_noise: Tensor | None = None  # [3 * hidden]: standard deviations

    @cached_property
    def plan(self) -> list[PlannedStep]:
        settings = self.spec.settings
        arguments = self.samples, settings["batch_tokens"], settings["accumulation"], settings["seed"]
        return [
            step for epoch in range(settings["epochs"]) for step in plan_epoch(*arguments, epoch, weights=self.weights)
        ]

    def first_model(self) -> Eagle3Model:
        settings = self.spec.settings
        model = Eagle3Model(Eagle3Config(**settings["drafter"]))
        if self.initial:
            model.load_state_dict(self.initial)
        else:
            head = None if settings.get("initialisation") == "random" else self.teacher_head
            model.initialise(self.vocabulary, head, settings["seed"])
        return model

    def fetcher(self, store: Store) -> Fetch:
        """How to read the samples' shards: from S3, through this host's cache."""
        if not (self.settings.cache_gb and store.files.uri().startswith(S3_SCHEME)):
            return Artifact.read_large
        folder = Path(self.settings.cache) if self.settings.cache else cache_folder("shards")
        shards = (source.shard for source in by_shard(self.samples))
        return ShardCache(folder, round(1e9 * self.settings.cache_gb), shards).read

    def encode(self) -> bytes:
        shards = [
            (
                source.artifact.path,
                source.shard.name,
                [(s.dataset, s.sample_id, s.prompt_tokens, s.tokens) for s in own],
            )
            for source, own in by_shard(self.samples).items()
        ]
        records: dict[str, Any] = {
            "spec": self.spec.model_dump_json(),
            "settings": self.settings.model_dump_json(),
            "samples": shards,
        }
        records["validation"] = [vars(sample) for sample in self.validation]
        return encode_tensors({each.name: getattr(self, each.name) for each in fields(self)} | records)

    @classmethod
    def decode(cls, data: Data, store: Store) -> Self:
        values = decode_tensors(data)
        states = {path: store.open(path) for path in {path for path, _, _ in values["samples"]}}
        shards = {
            (path, shard.name): StatesShard(found, shard) for path, found in states.items() for shard in found.shards()
        }
        values["samples"] = [
            SampleRef(dataset, sample_id, prompt_tokens, tokens, shards[path, name])
            for path, name, rows in values["samples"]
            for dataset, sample_id, prompt_tokens, tokens in rows
        ]
        values["validation"] = [SampleStates(**sample) for sample in values["validation"]]
        values["spec"] = Spec.model_validate_json(values["spec"])
        values["settings"] = TrainingSettings.model_validate_json(values["settings"])
        return cls(**values)
