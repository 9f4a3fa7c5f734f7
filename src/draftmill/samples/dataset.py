"""One dataset's artifacts, the settings that they record, and reading them side by side, a shard of each at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from draftmill.engines import Sampling
from draftmill.errors import DataError
from draftmill.integrity.checker import Expectations
from draftmill.integrity.samples import IMPORTED, SOURCE_TEXT, Generated, Sample
from draftmill.recipe import StageName, ValidationSettings
from draftmill.samples.tables import PROMPTS, stored_prompt
from draftmill.store import Artifact, Shard
from draftmill.store.manifest import StageSettings
from draftmill.store.states import StatesHeader
from draftmill.store.tables import read_rows
from draftmill.target import Target

PROMPT_COLUMNS = ["sample_id", "messages", "tools", "template_args"]


@dataclass(frozen=True)
class GeneratedWith(StageSettings):
    revision: str
    engine: str
    stop_token_ids: list[int]
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int
    shard_rows: int
    keeps: str | None = None
    """The fingerprint of other weights' generations, if some of their answers were kept."""
    answered_below: float = 1
    """The target answered the conversations whose split key is lower. The others may have the source's text."""

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p)

    @property
    def weights(self) -> tuple[str, str | None]:
        """Identifies whose answers these are."""
        return self.revision, self.keeps


@dataclass(frozen=True)
class ExtractedWith(StageSettings):
    header: StatesHeader
    engine: str
    shard_bytes: int = 0
    online: bool = False
    numbering: str | None = None
    """The recipe's `target.layer_numbering`, if the states depend on it."""
    state_module: str | None = None
    """This is the same as in `Target`."""


def answered_by(generations: Artifact, target: Target) -> bool:
    """Tells whether these weights gave every answer that a drafter is measured on."""
    return GeneratedWith.of(generations.manifest.spec).weights == (target.revision, None)


class DatasetChain:
    """A dataset's artifacts, as far as they go. Asking for one that it lacks is a bug: `find` tells."""

    def __init__(self, name: str, artifacts: Sequence[Artifact] = ()) -> None:
        self.name = name
        self.artifacts = list(artifacts)

    def find(self, stage: StageName) -> Artifact | None:
        return next((artifact for artifact in self.artifacts if artifact.manifest.spec.stage == stage), None)

    @cached_property
    def prompts(self) -> Artifact:
        return self._required("tokenize")

    @cached_property
    def generations(self) -> Artifact:
        return self._required("generate")

    @cached_property
    def states(self) -> Artifact:
        return self._required("extract")

    @cached_property
    def verdicts(self) -> Artifact:
        return self._required("validate")

    @property
    def generated_with(self) -> GeneratedWith:
        return GeneratedWith.of(self.generations.manifest.spec)

    @property
    def is_imported(self) -> bool:
        return self.generated_with.revision == IMPORTED

    def ids_with_source_text(self) -> list[str]:
        rows = read_rows(self.generations, ["sample_id", "revision"]) if self.generated_with.answered_below < 1 else ()
        return [row["sample_id"] for row in rows if row["revision"] == SOURCE_TEXT]

    @property
    def extracted_with(self) -> ExtractedWith:
        return ExtractedWith.of(self.states.manifest.spec)

    @property
    def layers(self) -> list[int]:
        """Gives the layers that were captured."""
        return list(self.extracted_with.header.layers)

    @property
    def is_online(self) -> bool:
        return self.extracted_with.online

    @property
    def sharded_artifact(self) -> Artifact:
        """Gives the artifact whose shards group the samples: the states, or online the answers."""
        return self.generations if self.is_online else self.states

    def expectations(self, settings: ValidationSettings) -> Expectations:
        return Expectations(asdict(self.extracted_with.header), self.generated_with.temperature, settings.positions)

    def samples(self) -> Iterator[Sample]:
        prompts = read_rows(self.prompts, PROMPT_COLUMNS, PROMPTS)
        for row in read_rows(self.generations):
            # In the same order, less those that the engine refused.
            asked = next((prompt for prompt in prompts if prompt["sample_id"] == row["sample_id"]), None)
            if not asked:
                raise self._mismatch(self.prompts)
            yield to_sample(asked, row)

    def by_shard(self) -> Iterator[tuple[Shard, list[Sample]]]:
        """Yields each shard of `sharded_artifact`, with the samples that it should hold."""
        samples = self.samples()
        if self.is_online:
            yield from ((shard, list(islice(samples, shard.rows))) for shard in self.generations.shards())
            return
        # Captured states are in the order of their arrival, within each shard of the generations.
        ahead: dict[str, Sample] = {}
        for shard in self.states.shards():
            for sample_id in shard.stats["sample_ids"]:
                while sample_id not in ahead:
                    sample = next(samples, None)
                    if sample is None:
                        raise self._mismatch(self.states)
                    ahead[sample.sample_id] = sample
            yield shard, [ahead.pop(sample_id) for sample_id in shard.stats["sample_ids"]]
        if ahead or next(samples, None) is not None:
            raise self._mismatch(self.states)

    def _required(self, stage: StageName) -> Artifact:
        artifact = self.find(stage)
        if artifact is None:
            raise LookupError(f"dataset {self.name} has no {stage} artifact")
        return artifact

    def _mismatch(self, other: Artifact) -> DataError:
        return DataError(
            f"{other.uri} and {self.generations.uri} list different samples; delete the first, and run again"
        )


def to_generated(row: Mapping[str, Any]) -> Generated:
    return Generated(
        sample_id=row["sample_id"],
        prompt_ids=row["prompt_ids"],
        output_ids=row["output_ids"],
        logprobs=row["output_logprobs"],
        finish_reason=row["finish_reason"],
        split_key=row["split_key"],
        revision=row["revision"],
    )


def to_sample(prompt: Mapping[str, Any], generation: Mapping[str, Any]) -> Sample:
    return Sample(prompt=stored_prompt(prompt), **vars(to_generated(generation)))
