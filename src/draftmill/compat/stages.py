"""The released stage functions, which knew only EAGLE-3 and took `online` as an argument."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import safetensors.torch

from draftmill.compat.preflight import Checked, to_workspace
from draftmill.data.corpus import Corpus
from draftmill.data.dataset import DatasetChain
from draftmill.data.ngram_samples import split_texts
from draftmill.data.online import OnlineStates
from draftmill.data.sources import StoredStates
from draftmill.drafters import baseline, stored
from draftmill.drafters.eagle3.config import Eagle3Config
from draftmill.drafters.eagle3.family import LAYER_COUNT, Eagle3Family
from draftmill.drafters.eagle3.model import Eagle3Model
from draftmill.drafters.eagle3.saved_config import LAYER_IDS, decode_config
from draftmill.drafters.eagle3.saved_weights import EMBEDDING, decode_weights
from draftmill.drafters.family import EXPORTED_DRAFT_LENGTH
from draftmill.drafters.planned import PlannedDrafter
from draftmill.drafters.warm_start import WarmStart, warm_start
from draftmill.engines import Engine
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import Speculation
from draftmill.errors import RecipeError
from draftmill.evaluation.comparison import MEASURING_STAGES, title_of
from draftmill.evaluation.held_out import HeldOutPrompt, choose_prompts
from draftmill.evaluation.recommendation import fastest_on
from draftmill.integrity.checker import Checker
from draftmill.recipe import EvaluationSettings, ExportSettings, LaunchSettings, Recipe, TrainingSettings
from draftmill.registry import DEFAULT_FAMILY
from draftmill.stages.evaluate import evaluate_export
from draftmill.stages.export import check_backend_can_serve
from draftmill.stages.ngram import baseline_spec, build_baseline
from draftmill.stages.train import split_samples, train_drafter, training_spec
from draftmill.stages.validate import enforce_thresholds
from draftmill.store import Artifact, Spec, Store
from draftmill.store.sample_refs import SampleRef
from draftmill.store.states import StatesLayout
from draftmill.target import Shape, Target, defaults

CARD_DRAFT_LENGTH = EXPORTED_DRAFT_LENGTH
DRAFTER_NAMES = {"eagle3": "EAGLE-3", "ngram": "n-gram"}
ENGINE_NAMES = {name: backend.title for name, backend in SERVING_BACKENDS.items()}
enforce_ceilings = enforce_thresholds
engine_of = stored.engine_of
load_trained = stored.load_trained


class Sides(baseline.Sides):
    @classmethod
    def of(cls, recipe: Recipe, checked: Checked, datasets: list[DatasetChain]) -> Self:
        sides = split_texts(recipe, Checker(checked.target, checked.template), checked.benchmarks, datasets)
        return cls(sides.learnt, sides.tuning, sides.held_out)


def ngram_spec(recipe: Recipe, checked: Checked, datasets: Sequence[DatasetChain]) -> Spec:
    return baseline_spec(to_workspace(recipe, checked), datasets)


def ngram(recipe: Recipe, checked: Checked, datasets: Sequence[DatasetChain]) -> Artifact:
    return build_baseline(to_workspace(recipe, checked), datasets)


def drafter_config(settings: TrainingSettings, shape: Shape, layers: Sequence[int]) -> Eagle3Config:
    return Eagle3Family().configure(settings, shape, layers)


def config_to_train(recipe: Recipe, shape: Shape, start: WarmStart | None) -> Eagle3Config:
    return start.config if start else drafter_config(recipe.training, shape, defaults.layers(recipe.extraction, shape))


def train_spec(settings: TrainingSettings, target: Target, corpus: Corpus) -> Spec:
    return training_spec(_eagle3(settings, target, corpus), corpus)


def train(
    store: Store, settings: TrainingSettings, target: Target, corpus: Corpus, online: OnlineStates | None = None
) -> Artifact:
    return train_drafter(store, _eagle3(settings, target, corpus), corpus, online or StoredStates())


def _eagle3(settings: TrainingSettings, target: Target, corpus: Corpus) -> PlannedDrafter:
    start = warm_start(settings.init, target, DEFAULT_FAMILY) if settings.init else None
    if start and list(start.config.layers) != corpus.layers:
        layers = start.config.layers
        raise RecipeError(f"training.init: it reads layers {layers}, and the states are of {corpus.layers}")
    return PlannedDrafter(DEFAULT_FAMILY, DEFAULT_FAMILY, settings, target, tuple(corpus.layers), start)


def split_three_ways(
    settings: TrainingSettings, shape: Shape, corpus: Corpus
) -> tuple[list[SampleRef], list[SampleRef], list[SampleRef]]:
    layout, share = StatesLayout(shape.hidden_size, LAYER_COUNT), defaults.held_out(settings, shape)
    training, validation, held_out = split_samples(corpus, layout, share, settings.validation)
    return (training, validation, held_out) if settings.epochs else ([], [], held_out)


def check_exportable(config: Eagle3Config, target: Target, settings: ExportSettings) -> None:
    check_backend_can_serve(Eagle3Family(), config, target, settings)


def load_export(exported: Artifact) -> Eagle3Model:
    saved = json.loads(exported.read(exported.shard(stored.CONFIG_FILE)))
    config = decode_config(saved, saved.get(LAYER_IDS) or saved["draftmill"]["layers"])
    tensors = safetensors.torch.load(exported.read(exported.shard(stored.WEIGHTS_FILE)))
    return decode_weights(config, tensors, tensors.get(EMBEDDING))


def vllm_command(target: Target, drafter_path: str, draft_length: int, tp: int = 1) -> str:
    speculation = Speculation("EAGLE3", drafter_path, draft_length)
    return SERVING_BACKENDS["vllm"].command(target, speculation, LaunchSettings(tp=max(1, tp)))


def draw_prompts(
    corpus: Corpus, held_out: Sequence[SampleRef], target: Target, count: int, online: OnlineStates | None = None
) -> list[HeldOutPrompt]:
    return choose_prompts(corpus, held_out, target, count, online or StoredStates())


def evaluate(
    store: Store,
    settings: EvaluationSettings,
    target: Target,
    engine: Engine,
    corpus: Corpus,
    trained: Artifact,
    exported: Artifact,
    online: OnlineStates | None = None,
    init: str | None = None,
) -> Artifact:
    return evaluate_export(store, settings, target, engine, corpus, online or StoredStates(), trained, exported, init)


def evaluation_in(artifacts: Iterable[Artifact]) -> dict[str, Any]:
    measured = (artifact for artifact in artifacts if artifact.manifest.spec.stage in MEASURING_STAGES)
    return dict(sorted(item for artifact in measured for item in artifact.manifest.stats.items()))


def better_drafter(evaluation: Mapping[str, Any], draft_cost: float, dataset: str | None = None) -> str | None:
    """The release charged only for drafting, and took nothing from a server's speed."""
    unserved = {name: {**results, "served": None} for name, results in evaluation.items()}
    return fastest_on(unserved, EvaluationSettings.model_construct(draft_cost=draft_cost, verify_cost=0), dataset)


def advice(evaluation: Mapping[str, Any], draft_cost: float) -> str | None:
    if len(evaluation) < 2 or not (best := better_drafter(evaluation, draft_cost)):
        return None
    lead = draft_cost * evaluation["eagle3"]["draft_length"]
    return (
        f"Serve the {title_of(best)} drafter. EAGLE-3 has to lead by {lead:.0%} to pay for its own forward "
        "passes, by the assumption in evaluation.draft_cost."
    )
