"""All that a training needs besides the store. Ranks get it from there, and never open the target."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from draftmill.drafters.family import AnyFamily, TrainingSetup
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.registry import family_named
from draftmill.recipe import TrainingSettings
from draftmill.runtime.folders import cache_folder
from draftmill.store import Artifact, Spec, Store
from draftmill.store.files import S3_SCHEME, Data
from draftmill.store.states import Fetch, SampleStates
from draftmill.store.states.index import SampleRef, StatesShard, by_shard
from draftmill.store.tensors import decode_tensors, encode_tensors
from draftmill.training.batching import PlannedStep, plan_epoch
from draftmill.training.shard_cache import ShardCache


@dataclass(frozen=True)
class TrainingInputs:
    spec: Spec
    """Of the artifact that is being built."""
    settings: TrainingSettings
    """These give the keys that don't change the result, such as the time between checkpoints."""
    family_name: str
    setup: TrainingSetup[Any]
    samples: list[SampleRef]
    weights: dict[str, float] = field(default_factory=dict)
    """These are kept by dataset."""
    buffer: str | None = None
    """Online, where the states arrive. The samples' shards are then those of the generations."""
    validation: list[SampleStates] = field(default_factory=list)
    """These samples choose the epoch to keep."""

    @property
    def family(self) -> AnyFamily:
        return family_named(self.family_name)

    @cached_property
    def plan(self) -> list[PlannedStep]:
        settings = self.setup.hyperparameters
        sizes = settings.batch_tokens, settings.accumulation, settings.seed
        epochs = (plan_epoch(self.samples, *sizes, epoch, weights=self.weights) for epoch in range(settings.epochs))
        return [step for steps in epochs for step in steps]

    def fetcher(self, store: Store) -> Fetch:
        """Gives the function that reads the samples' shards. From S3, they go through this host's cache."""
        if not (self.settings.cache_gb and store.files.uri().startswith(S3_SCHEME)):
            return Artifact.read_large
        folder = Path(self.settings.cache) if self.settings.cache else cache_folder("shards")
        shards = (source.shard for source in by_shard(self.samples))
        return ShardCache(folder, round(1e9 * self.settings.cache_gb), shards).read

    def encode(self) -> bytes:
        shards = [
            {
                "artifact": source.artifact.path,
                "name": source.shard.name,
                "layers": source.layers,
                "samples": [(s.dataset, s.sample_id, s.prompt_tokens, s.tokens) for s in samples],
            }
            for source, samples in by_shard(self.samples).items()
        ]
        return encode_tensors(
            {
                "spec": self.spec.model_dump_json(),
                "settings": self.settings.model_dump_json(include=set(TrainingSettings.model_fields)),
                "family": self.family_name,
                "config": self.setup.config.as_settings(),
                "hyperparameters": self.setup.hyperparameters.as_settings(),
                "tensors": dict(self.setup.tensors),
                "source_texts": sorted(self.setup.source_texts),
                "shards": shards,
                "weights": self.weights,
                "buffer": self.buffer,
                "validation": [vars(sample) for sample in self.validation],
            }
        )

    @classmethod
    def decode(cls, data: Data, store: Store) -> Self:
        values = decode_tensors(data)
        artifacts = {path: store.open(path) for path in {shard["artifact"] for shard in values["shards"]}}
        listed = {(path, shard.name): shard for path, artifact in artifacts.items() for shard in artifact.shards()}
        samples = []
        for shard in values["shards"]:
            source = StatesShard(
                artifacts[shard["artifact"]], listed[shard["artifact"], shard["name"]], shard["layers"]
            )
            samples += [SampleRef(dataset, id_, prompt, n, source) for dataset, id_, prompt, n in shard["samples"]]
        config = family_named(values["family"]).config_type.from_settings(values["config"])
        hyperparameters = Hyperparameters.from_settings(values["hyperparameters"])
        return cls(
            spec=Spec.model_validate_json(values["spec"]),
            settings=TrainingSettings.model_validate_json(values["settings"]),
            family_name=values["family"],
            setup=TrainingSetup(config, hyperparameters, values["tensors"], frozenset(values["source_texts"])),
            samples=samples,
            weights=values["weights"],
            buffer=values["buffer"],
            validation=[SampleStates(**sample) for sample in values["validation"]],
        )
