"""The report as an artifact, so that a cached run reuses it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftmill import __version__
from draftmill.errors import DamagedShardError
from draftmill.inspection.lookup import Lookup, StoredDataset
from draftmill.stages.comparison import DRAFTER_NAMES, evaluation_in
from draftmill.store import Artifact, ArtifactWriter, Spec
from draftmill.target import defaults

STAGE_VERSION = 1
PAGE_FILE, UI_FILE = "report.html", "artifacts.json"


def report(
    lookup: Lookup,
    datasets: Sequence[StoredDataset],
    shared: Sequence[Artifact],
    *,
    serve_commands: Mapping[str, str] | None = None,
    failure: str | None = None,
) -> Artifact:
    """`shared` are the ngram, train, export and evaluate artifacts, as far as the run got."""
    checked = lookup.checked
    artifacts = [*(artifact for dataset in datasets for artifact in dataset.artifacts), *shared]
    corpus, held_out = lookup.corpus(list(datasets)), defaults.held_out(lookup.recipe.training, checked.target.shape)
    spec = Spec(
        stage="report",
        stage_version=STAGE_VERSION,
        settings={
            "version": __version__,
            "model": checked.target.model,
            "datasets": {dataset.name: len(dataset.artifacts) for dataset in datasets},
            "built": [[artifact.manifest.created, artifact.manifest.seconds] for artifact in artifacts],
            "use": {"held_out": held_out, **(corpus.selection if corpus else {})},
            "serve_commands": serve_commands,
            "draft_cost": lookup.recipe.evaluation.draft_cost,
            "verify_cost": lookup.recipe.evaluation.verify_cost,
            "failure": failure,
        },
        upstream=tuple(artifact.link() for artifact in artifacts),
    )

    def build(writer: ArtifactWriter) -> Artifact:
        # matplotlib takes a second to import, which a cached run is spared.
        from draftmill.report.content import Content
        from draftmill.report.data_sections import add_data, uses_of
        from draftmill.report.drafter_sections import (
            add_acceptance,
            add_costs,
            add_shapes,
            add_training,
            add_warm_start,
        )
        from draftmill.report.rendering import to_html, to_ui_artifacts

        commands = {DRAFTER_NAMES[drafter]: command for drafter, command in (serve_commands or {}).items()}
        content = Content(checked.target.model, checked.target.revision, failure, commands)
        add_data(content, datasets, uses_of(corpus, held_out), checked)
        if judged := [dataset.verdicts.manifest.stats for dataset in datasets if dataset.verdicts]:
            for name, key in (("samples checked", "samples"), ("quarantined", "quarantined")):
                content.headline.append((name, f"{sum(stats[key] for stats in judged):,}"))
        by_stage = {artifact.manifest.spec.stage: artifact for artifact in shared}
        if trained := by_stage.get("train"):
            with suppress(DamagedShardError):  # The next run trains again.
                add_training(content, trained)
        if evaluation := evaluation_in(shared):
            add_acceptance(content, evaluation, lookup.recipe.evaluation.draft_cost)
            add_warm_start(content, evaluation)
            add_shapes(content, evaluation, lookup.recipe.evaluation)
        add_costs(content, datasets, shared)

        files = {PAGE_FILE: to_html(content), UI_FILE: json.dumps(to_ui_artifacts(content))}
        inputs = spec.upstream_content
        shards = [writer.commit(name, inputs, text.encode(), suffix=None, rows=0) for name, text in files.items()]
        return writer.finish(shards, rows=1)

    def read_back() -> Artifact:
        made = checked.store.obtain(spec, build)
        for shard in made.shards():
            made.read(shard)
        return made

    try:
        return read_back()
    except DamagedShardError:  # It has lost its commit record, so this makes it again.
        return read_back()


def ui_artifacts(made: Artifact) -> list[dict[str, Any]]:
    return list(json.loads(made.read(made.shard(UI_FILE))))
