"""A drafter as a clean folder or a repository on the hub, with a model card that names nothing of this machine."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, HfApi, ModelCardData

from draftmill.data.dataset import DatasetChain
from draftmill.drafters.stored import CARD_FILE, CONFIG_FILE, engine_of, family_and_config
from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.engines.serving import BLOCK_ALGORITHMS
from draftmill.errors import DataError, DraftmillError, RecipeError, first_line
from draftmill.evaluation.counts import tau_interval
from draftmill.evaluation.speeds import Speeds, stored_speeds
from draftmill.experiments.listing import open_store, target_in
from draftmill.experiments.stored_runs import LATEST, StoredRun, find_run, stored_runs
from draftmill.recipe import LaunchSettings, Recipe
from draftmill.recipe.datasets import HUB_SCHEME
from draftmill.target import Target

logger = logging.getLogger(__name__)

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_UNNAMED_TARGET = "TARGET_MODEL"


def publish(recipe: Recipe, destination: str, wanted: str, base_model: str | None, *, public: bool) -> tuple[str, str]:
    """Gives the drafter's id, and where it now is."""
    repository = destination.removeprefix(HUB_SCHEME) if "://" in destination else None
    for key, name in (("DESTINATION", repository), ("--base-model", base_model)):
        if name is not None and not _HUB_ID.fullmatch(name):
            form = f"a folder or {HUB_SCHEME}OWNER/NAME" if name is repository else "OWNER/NAME"
            raise RecipeError(f"{key}: {name!r:.100} is not {form}")
    if wanted == LATEST and len(recipe.trained_drafters) > 1:
        choices = " or ".join(f"{LATEST}:{each.name}" for each in recipe.trained_drafters)
        raise RecipeError(f"--id: the recipe has several drafters; give {choices}")
    store = open_store(recipe)
    runs = stored_runs(store)
    run, target = find_run(runs, store, recipe, wanted), target_in(store, recipe)
    run.check_is_for(target)
    if not (exported := run.export):
        raise DataError(f"drafter {run.label} has no export; run `draftmill evaluate --id` on it")
    if target.is_local or base_model:
        target = replace(target, model=base_model or _UNNAMED_TARGET, revision="", commit=None)

    if wanted == LATEST and (newest := next((each for each in runs if not each.is_copy), run)).id != run.id:
        logger.warning("The store has a newer drafter, %s. Give its id with --id to publish that one", newest.label)
    logger.info("Publishing drafter %s", run.label)
    files = {shard.file: exported.read(shard) for shard in exported.shards()}
    files[CONFIG_FILE] = _naming(files[CONFIG_FILE], target.model)
    files[CARD_FILE] = _model_card(run, recipe, target, repository or ".").encode()
    return run.id, _upload(files, repository, public=public) if repository else _write(files, Path(destination))


def _naming(config: bytes, model: str) -> bytes:
    """vLLM's layout names the target, which may be a folder here."""
    fields = json.loads(config)
    if verifier := fields.get("speculators_config", {}).get("verifier"):
        verifier["name_or_path"] = model
    return json.dumps(fields, indent=2).encode()


def _write(files: dict[str, bytes], folder: Path) -> str:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise RecipeError(f"DESTINATION: {folder} is not empty")
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (folder / name).write_bytes(data)
    except OSError as error:
        raise DraftmillError(f"can't write to {folder}: {error.strerror}") from None
    return str(folder.absolute())


def _upload(files: dict[str, bytes], repository: str, *, public: bool) -> str:
    hub = HfApi()
    try:
        url = hub.create_repo(repository, private=not public, exist_ok=True)
        additions = [CommitOperationAdd(name, data) for name, data in files.items()]
        hub.create_commit(repository, additions, commit_message="Add the drafter")
    except Exception as error:  # Those of the hub's HTTP client share no base class with its own.
        raise DraftmillError(
            f"can't upload to {repository}: {first_line(error)}. HF_TOKEN must allow writing"
        ) from None
    return str(url)


def _model_card(run: StoredRun, recipe: Recipe, target: Target, path: str) -> str:
    (family, config), results = family_and_config(run.trained), run.results
    assert run.export
    engine, is_named = engine_of(run.export), target.model != _UNNAMED_TARGET
    sources = {data.name: _hub_set_of(data) for data in run.datasets}
    front = ModelCardData(
        base_model=target.model if is_named else None,
        datasets=sorted({source for source in sources.values() if source}) or None,
        tags=[run.family_name, "speculative-decoding", engine, "draftmill"],
    )
    speculation = family.speculation(config, path, results.get("draft_length") or family.draft_length(config))
    launch = LaunchSettings(tp=recipe.engine.launch.tp) if recipe.engine.launch else None  # Its args may hold paths.
    backends = [b for name, b in SERVING_BACKENDS.items() if name == engine or _serves_as_it_is(run, target, name)]
    commands = "".join(f"With {b.title}:\n\n    {b.command(target, speculation, launch)}\n\n" for b in backends)
    speeds = run.speeds_among(stored_speeds(run.store))
    rows = "".join(
        f"| {name} | {source or 'Not public'} | {_number(run.settings.get(f'datasets.{name}.samples'), ',')} "
        f"| {_number(results.get('by_dataset', {}).get(name, {}).get('tau'), '.2f')} |\n"
        for name, source in sorted(sources.items())
    )
    return f"""---
{front.to_yaml()}
---

# {family.title} drafter{f" for {target.model}" if is_named else ""}

A speculative-decoding drafter, built with draftmill. It reads the target's hidden states {list(config.layers)}, as
transformers numbers them, and fits only the weights that it was trained on.

## Serving

{commands}## Results

{_describe_results(run, results)} {_describe_speed(speeds, results)}

| Dataset | Source | Samples | Acceptance length |
|---|---|---|---|
{rows}"""


def _hub_set_of(data: DatasetChain) -> str | None:
    """Asks the store and not the recipe, whose sources may have changed since the training."""
    identity = prompts.manifest.spec.settings["source"] if (prompts := data.find("tokenize")) else None
    return identity["hub"] if isinstance(identity, dict) else None


def _serves_as_it_is(run: StoredRun, target: Target, engine: str) -> bool:
    """Tells whether one layout suits both engines, as a block drafter's does."""
    family, config = family_and_config(run.trained)
    has_hook = family.algorithm in target.family.numbering or SERVING_BACKENDS[engine] is not SGLANG
    return family.algorithm in BLOCK_ALGORITHMS and has_hook and not family.ignored_options(config, engine)


def _describe_results(run: StoredRun, results: dict[str, Any]) -> str:
    if not results:
        return "It has not been evaluated."
    counts = run.stored_counts()
    interval = None if counts is None else tau_interval(counts)
    within = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    return (
        f"Its acceptance length τ, the tokens produced for each verification step, is {results['tau']:.2f}{within} on "
        f"{results['samples']:,} held-out prompts, with {results['draft_length']} tokens drafted."
    )


def _describe_speed(speeds: Speeds | None, results: dict[str, Any]) -> str:
    if speeds and speeds.ranked(speeds.loads[0]):
        rows = ""
        for plain in speeds.plain:
            best = speeds.ranked(plain.concurrency)[0]
            timing, flags = best.at(plain.concurrency), " ".join(SGLANG.draft_flags(best.speculation))
            rows += f"| {plain.concurrency} | {plain.tokens_per_second:,.0f} | {timing.tokens_per_second:,.0f} "
            rows += f"| {timing.speed_up:.2f} | `{flags}` |\n"
        heading = "| Requests | Tokens/s without it | With it | Speed-up | Its fastest draft |\n|---|---|---|---|---|"
        return f"Its speed was measured with {speeds.where}:\n\n{heading}\n{rows.rstrip()}"
    if not (served := results.get("served")):
        return "Its serving speed has not been measured."
    return (
        f"Served by SGLang, {served['concurrency']} requests at a time, the target gave "
        f"{served['tokens_per_second']:,.0f} tokens/s with it and {served['tokens_per_second_without_drafter']:,.0f} "
        "without."
    )


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
