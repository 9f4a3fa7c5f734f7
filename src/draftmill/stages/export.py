"""A folder that a serving back end loads."""

import json
from typing import Any

from draftmill.drafters.family import AnyFamily
from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.model_card import as_code, model_card
from draftmill.drafters.stored import (
    CARD_FILE,
    CONFIG_FILE,
    WEIGHTS,
    WEIGHTS_FILE,
    ExportedWith,
    TrainedWith,
    family_and_config,
)
from draftmill.engines.registry import DEFAULT_BACKEND, SERVING_BACKENDS
from draftmill.errors import DrafterFormatError
from draftmill.recipe import ExportSettings
from draftmill.samples.stats import training_stats
from draftmill.stages.step import Stage
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.tensors import decode_tensors
from draftmill.target import Target

STAGE_VERSION = 1


def check_backend_can_serve(family: AnyFamily, config: Any, target: Target, settings: ExportSettings) -> None:
    name = settings.engine or DEFAULT_BACKEND
    if ignored := family.ignored_options(config, name):
        able = [other for other in SERVING_BACKENDS if not family.ignored_options(config, other)]
        remedy = f"set it to {able[0]}" if able else "so would the other engine"
        title = SERVING_BACKENDS[name].title
        raise DrafterFormatError(f"export.engine: {title} would ignore the drafter's {' and '.join(ignored)}; {remedy}")
    SERVING_BACKENDS[name].layer_ids(target, config.layers, family.algorithm)


def export_spec(target: Target, trained: Artifact, settings: ExportSettings) -> Spec:
    name = settings.engine or DEFAULT_BACKEND
    backend = SERVING_BACKENDS[name]
    family, config = family_and_config(trained)
    model = target.model if backend.export_names_target else None
    exported_with = ExportedWith(name, backend.layer_ids(target, config.layers, family.algorithm), target.dtype, model)
    return Spec(
        stage="export", stage_version=STAGE_VERSION, settings=exported_with.as_settings(), upstream=(trained.link(),)
    )


def export(store: Store, target: Target, trained: Artifact, settings: ExportSettings) -> Artifact:
    spec = export_spec(target, trained, settings)
    family, config = family_and_config(trained)
    check_backend_can_serve(family, config, target, settings)

    def build(writer: ArtifactWriter) -> Artifact:
        weights = decode_tensors(trained.read(trained.shard(WEIGHTS)))["model"]
        wanted = ExportedWith.of(spec)
        encoded = family.export(config, weights, target, wanted.format, wanted.layer_ids)
        files = {
            CONFIG_FILE: json.dumps(encoded.config, indent=2).encode(),
            WEIGHTS_FILE: encoded.weights,
            CARD_FILE: _write_model_card(target, trained, wanted, encoded.card_rows).encode(),
        }
        shards = [writer.commit(name, spec.upstream_content, data, suffix=None, rows=0) for name, data in files.items()]
        return writer.finish(shards, rows=1)

    return store.obtain_verified(spec, build)


def _write_model_card(target: Target, trained: Artifact, exported: ExportedWith, family_rows: dict[str, str]) -> str:
    family, config = family_and_config(trained)
    backend = SERVING_BACKENDS[exported.format]
    settings = Hyperparameters.of(trained.manifest.spec)
    rows = {
        "Target revision": f"`{target.revision}`",
        "Target layers, as transformers' `hidden_states`": list(config.layers),
        f"The same, as {backend.title} numbers them for this target": exported.layer_ids,
        **family_rows,
        "Training samples": f"{trained.manifest.rows:,}",
        "Epochs": training_stats(trained).get("validation", {}).get("best_epoch", settings.epochs),
        **({"Started from the drafter of revision": f"`{settings.init}`"} if settings.init else {}),
    }
    table = "".join(f"| {label} | {value} |\n" for label, value in rows.items())
    command = backend.command(target, family.speculation(config, ".", family.draft_length(config)))
    body = f"""\
A speculative-decoding drafter, built with draftmill. Serve it with {backend.title}, from this folder,
adding the flags that the target needs anyway, such as its tensor parallelism:

{as_code(command)}

| | |
|---|---|
{table}
The drafter shares the target's embedding, and fits no other model or revision.
"""
    tags = [TrainedWith.of(trained.manifest.spec).family, exported.format]
    return model_card(family.title, body, None if target.is_local else target.model, tags)


STAGE = Stage(
    "export",
    per="drafter",
    after="train",
    spec=lambda step: export_spec(step.target, step.input("train"), step.recipe.export),
    build=lambda step: export(step.store, step.target, step.input("train"), step.recipe.export),
)
