"""The settings that the generate and extract stages record, for the stages that read their artifacts."""

from dataclasses import dataclass

from draftmill.engines import Sampling
from draftmill.store import Artifact
from draftmill.store.stage_settings import StageSettings
from draftmill.store.states import StatesHeader
from draftmill.target import Target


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
    """As in `Target`."""


def answered_by(generations: Artifact, target: Target) -> bool:
    """Tells whether these weights gave every answer."""
    return GeneratedWith.of(generations.manifest.spec).weights == (target.revision, None)
