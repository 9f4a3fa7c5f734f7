"""The report as an artifact, so that a cached run reuses it."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftmill import __version__
from draftmill.errors import DamagedShardError, StoreError
from draftmill.evaluation.comparison import title_of, trained_only
from draftmill.history.scaling import describe_scaling, runs_on_shares
from draftmill.history.stored_runs import stored_runs
from draftmill.registry import DEFAULT_FAMILY, NGRAM
from draftmill.report.opening import add_answers, add_reuse, shown_settings
from draftmill.runtime.hashing import digest
from draftmill.samples.dataset import DatasetChain
from draftmill.samples.stats import verdict_stats
from draftmill.stages.bench import advisor_for
from draftmill.stages.step import Node, chain_of
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, ArtifactWriter, Spec

STAGE_VERSION = 6
PAGE_FILE = "report.html"
UI_FILE = "artifacts.json"


def write_report(
    workspace: Workspace,
    found: Mapping[Node, Artifact],
    *,
    serve_commands: Mapping[str, str] | None = None,
    failure: str | None = None,
    command: str | None = None,
    advice: str | None = None,
) -> Artifact:
    """Reports on the artifacts that were `found`, which go as far as the run got."""
    recipe = workspace.recipe
    datasets = [chain_of(dataset.name, found) for dataset in workspace.recipe.datasets]
    shared = {node: artifact for node, artifact in found.items() if node.drafter}
    artifacts = [*(artifact for dataset in datasets for artifact in dataset.artifacts), *shared.values()]
    sample_set = workspace.sample_set_of(datasets) if all(dataset.find("validate") for dataset in datasets) else None
    held_out = workspace.held_out_share
    advisor = advisor_for(workspace, shared)
    scaling = _scaling(workspace, datasets, trained_only(advisor.evaluation))
    spec = Spec(
        stage="report",
        stage_version=STAGE_VERSION,
        settings={
            "version": __version__,
            "model": workspace.target.model,
            "datasets": {dataset.name: len(dataset.artifacts) for dataset in datasets},
            "built": [[artifact.manifest.created, artifact.manifest.seconds] for artifact in artifacts],
            "use": {"held_out": held_out, **(sample_set.selection if sample_set else {})},
            "serve_commands": serve_commands,
            "draft_cost": recipe.evaluation.draft_cost,
            "verify_cost": recipe.evaluation.verify_cost,
            "speeds": advisor.speeds and digest(advisor.speeds.model_dump(mode="json")),
            "scaling": scaling,
            "failure": failure,
            "recipe": [recipe.name, shown_settings(recipe)],
            "recommended": [command, advice],
            **(
                {"drafters": names} if set(names := [node.drafter for node in shared]) - {DEFAULT_FAMILY, NGRAM} else {}
            ),
        },
        upstream=tuple(artifact.link() for artifact in artifacts),
    )

    def build(writer: ArtifactWriter) -> Artifact:
        # matplotlib takes a second to import, which a cached run is spared.
        from draftmill.report.content import Content
        from draftmill.report.data_sections import add_data, uses_of
        from draftmill.report.drafter_sections import (
            add_costs,
            add_held_out_results,
            add_scaling,
            add_shapes,
            add_speeds,
            add_training,
            add_warm_start,
        )
        from draftmill.report.rendering import to_html, to_ui_artifacts

        commands = {title_of(drafter): command for drafter, command in (serve_commands or {}).items()}
        content = Content(workspace.target.model, workspace.target.revision, failure, commands)
        content.recipe = recipe.name
        content.settings = shown_settings(recipe)
        content.command = command
        content.built = max((artifact.manifest.created for artifact in artifacts), default="")[:16].replace("T", " at ")
        add_data(content, datasets, uses_of(sample_set, held_out), workspace)
        add_reuse(content, datasets)
        if judged := [verdict_stats(dataset.verdicts) for dataset in datasets if dataset.find("validate")]:
            content.headline.append(("samples checked", f"{sum(stats['samples'] for stats in judged):,}"))
            content.headline.append(("quarantined", f"{sum(stats['quarantined'] for stats in judged):,}"))
        trained = {str(node.drafter): artifact for node, artifact in shared.items() if node.stage == "train"}
        for name, artifact in trained.items():
            with suppress(DamagedShardError):  # The next run trains again.
                add_training(content, artifact, name if len(trained) > 1 else None)
            if name in scaling:
                add_scaling(content, scaling[name], name if len(trained) > 1 else None)
        if advisor.evaluation:
            add_held_out_results(content, advisor)
            add_warm_start(content, advisor.evaluation)
            add_speeds(content, advisor)
            add_shapes(content, advisor)
        content.advice = advice or content.advice
        add_answers(content, workspace, datasets, trained, has_speed=bool(advisor.speeds))
        add_costs(content, datasets, list({artifact.path: artifact for artifact in shared.values()}.values()))

        files = {PAGE_FILE: to_html(content), UI_FILE: json.dumps(to_ui_artifacts(content))}
        inputs = spec.upstream_content
        shards = [writer.commit(name, inputs, text.encode(), suffix=None, rows=0) for name, text in files.items()]
        return writer.finish(shards, rows=1)

    def read_back() -> Artifact:
        made = workspace.store.obtain(spec, build)
        for shard in made.shards():
            made.read(shard)
        return made

    try:
        return read_back()
    except DamagedShardError:  # It has lost its commit record, so this makes it again.
        return read_back()


def _scaling(workspace: Workspace, datasets: Sequence[DatasetChain], names: Collection[str]) -> dict[str, Any]:
    """Gives τ against the data for each of these drafters that `draftmill scaling` has trained on shares."""
    found = {}
    with suppress(StoreError):  # Another run's artifact may be damaged, or of a newer format.
        runs = stored_runs(workspace.store) if names else []
        for name in names:
            drafter = workspace.drafters[name]
            on_shares = runs_on_shares(runs, drafter, workspace.sample_set_of(datasets, drafter.layers))
            tables = [run.stored_counts() for run in on_shares]
            if tables and all(table is not None for table in tables):
                found[name] = describe_scaling(on_shares, tables)
    return found


def ui_artifacts(made: Artifact) -> list[dict[str, Any]]:
    return list(json.loads(made.read(made.shard(UI_FILE))))
