"""The flows that are deployed. Their parameters are flat, so that `-p` can change one and leave the others."""

import json
import logging
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from prefect import flow
from pydantic import Field

from draftmill.errors import RecipeError
from draftmill.flows.build import FLOW_OPTIONS
from draftmill.flows.pipeline import Scope, run_evaluation, run_following, run_pipeline
from draftmill.flows.result import RunResult
from draftmill.recipe import Recipe, load_recipe, parse_recipe
from draftmill.recipe.loading import recipe_from_text
from draftmill.store.files import S3_SCHEME, Files
from draftmill.tasks.progress import send_logs_to_prefect

logger = logging.getLogger(__name__)

RecipeName = Annotated[
    str,
    Field(
        min_length=1,
        description="A bundled recipe (demo, kimi-k2.5), a YAML file on the worker or on S3, or the YAML itself.",
    ),
]
StoreName = Annotated[str, Field(description="A folder or s3://bucket/prefix. Empty: the recipe's.")]
Revision = Annotated[str, Field(description="The target's branch, tag or commit. Empty: the recipe's.")]
MaxNewTokens = Annotated[int | None, Field(ge=2, description="The longest answer. None: the recipe's.")]
Temperature = Annotated[float | None, Field(ge=0, le=2, description="0 is greedy. None: the recipe's.")]
Epochs = Annotated[int | None, Field(ge=1, le=1000, description="Passes over the samples. None: the recipe's.")]
LearningRate = Annotated[float | None, Field(gt=0, le=1, description="The peak. None: the recipe's.")]
DraftLength = Annotated[int | None, Field(ge=1, le=16, description="Tokens drafted a step. None: the recipe's.")]
Drafter = Annotated[str, Field(description="A saved drafter's folder or hub id. Empty: the recipe's own.")]
DrafterId = Annotated[
    str,
    Field(description="An id from `draftmill runs`, or latest. Empty: the drafter that the recipe's settings give."),
]
DataId = Annotated[
    str, Field(description="latest, or a drafter's id for its data. Empty: the data that the recipe's settings give.")
]
Prompts = Annotated[Sequence[str], Field(description="Benchmark files, each row of which is scored.")]
OnlyIfBetter = Annotated[bool, Field(description="Move latest only if the new drafter is better by more than noise.")]
OnWorkers = Annotated[bool, Field(description="Run each dataset as a deployment, on the datasets' work pool.")]
Retrain = Annotated[bool, Field(description="Go on to train, export and evaluate.")]
Overrides = Annotated[
    Sequence[str], Field(description="Any other keys, each as KEY=VALUE: datasets.B1_glaive.limit=500")
]


def _recipe(name: str, overrides: Sequence[str], store: str, keys: dict[str, Any]) -> Recipe:
    send_logs_to_prefect()
    given = [f"{key}={json.dumps(value)}" for key, value in {"store": store, **keys}.items() if value not in (None, "")]
    for override in overrides:
        key = override.partition("=")[0].strip()
        if in_form := next((each for each in given if each.startswith(f"{key}=") and each != override), None):
            logger.warning(
                "The form gives %s, and overrides has %s. They conflict, and the override wins", in_form, override
            )
    # A worker's folder is temporary, so a store that defaulted to it would be lost.
    options: dict[str, Any] = {"overrides": [*given, *overrides], "store_may_default_to_here": False}
    if name.startswith(S3_SCHEME):
        folder, _, file = name.rpartition("/")
        text = Files(folder).read(file)
        if text is None:
            raise RecipeError(f"{name}: no such recipe file")
        return recipe_from_text(text, name, **options)
    return recipe_from_text(name.encode(), **options) if ": " in name or "\n" in name else load_recipe(name, **options)


@flow(name="build", **FLOW_OPTIONS)
def build(
    recipe: RecipeName,
    store: StoreName = "",
    revision: Revision = "",
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    on_workers: OnWorkers = False,
    overrides: Overrides = (),
) -> RunResult:
    """Take prompts to a trained, exported and evaluated drafter, reusing what the store has."""
    keys = {
        "target.revision": revision,
        "generation.max_new_tokens": max_new_tokens,
        "generation.temperature": temperature,
        "training.epochs": epochs,
        "training.learning_rate": learning_rate,
    }
    return run_pipeline(_recipe(recipe, overrides, store, keys), Scope(on_workers=on_workers))


@flow(name="build-data", **FLOW_OPTIONS)
def build_data(
    recipe: RecipeName,
    store: StoreName = "",
    revision: Revision = "",
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    on_workers: OnWorkers = False,
    overrides: Overrides = (),
) -> RunResult:
    """Take prompts to validated hidden states, and train nothing."""
    keys = {
        "target.revision": revision,
        "generation.max_new_tokens": max_new_tokens,
        "generation.temperature": temperature,
    }
    return run_pipeline(_recipe(recipe, overrides, store, keys), Scope(until="validate", on_workers=on_workers))


@flow(name="re-extract", **FLOW_OPTIONS)
def re_extract(
    recipe: RecipeName,
    store: StoreName = "",
    revision: Revision = "",
    retrain: Retrain = False,
    on_workers: OnWorkers = False,
    overrides: Overrides = (),
) -> RunResult:
    """Follow the target and the sources: extract again over the stored answers, and answer only rows that are new."""
    loaded = _recipe(recipe, overrides, store, {"target.revision": revision, "generation.keep_answers": True})
    return run_pipeline(loaded, Scope(until="evaluate" if retrain else "validate", on_workers=on_workers))


@flow(name="train", **FLOW_OPTIONS)
def train(
    recipe: RecipeName,
    store: StoreName = "",
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    overrides: Overrides = (),
    id: DataId = "",
) -> RunResult:
    """Train, export and evaluate a drafter from stored states. Nothing is generated or extracted."""
    keys = {"training.epochs": epochs, "training.learning_rate": learning_rate}
    return run_pipeline(_recipe(recipe, overrides, store, keys), Scope(since="train", takes=id.strip() or None))


@flow(name="evaluate", **FLOW_OPTIONS)
def evaluate(
    recipe: RecipeName,
    store: StoreName = "",
    draft_length: DraftLength = None,
    overrides: Overrides = (),
    drafter: Drafter = "",
    id: DrafterId = "",
    prompts: Prompts = (),
) -> RunResult:
    """Measure a stored drafter's acceptance. Nothing is trained."""
    keys = {"evaluation.draft_length": draft_length}
    return run_evaluation(
        _recipe(recipe, overrides, store, keys), drafter, drafter_id=id.strip() or None, prompts=prompts
    )


@flow(name="follow", **FLOW_OPTIONS)
def follow(
    recipe: RecipeName,
    store: StoreName = "",
    only_if_better: OnlyIfBetter = False,
    epochs: Epochs = None,
    learning_rate: LearningRate = None,
    overrides: Overrides = (),
) -> RunResult:
    """Follow the traffic: take in what is new in the sources, and train on from the latest drafter."""
    keys = {"training.epochs": epochs, "training.learning_rate": learning_rate}
    return run_following(_recipe(recipe, overrides, store, keys), Scope(only_if_better=only_if_better))


@flow(name="build-dataset", **FLOW_OPTIONS)
def build_dataset(recipe: dict[str, Any], until: Literal["generate", "validate"] = "validate") -> RunResult:
    """Builds one dataset of a run with on_workers. That run starts it, and gives it the recipe."""
    send_logs_to_prefect()
    return run_pipeline(parse_recipe(recipe), Scope(until=until, is_part=True))
