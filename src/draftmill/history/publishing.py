"""A drafter as a clean folder or a repository on the hub, with a model card that names nothing of this machine."""

import json
import logging
from dataclasses import replace

import polars as pl

from draftmill.drafters.model_card import as_code, model_card
from draftmill.drafters.stored import CARD_FILE, CONFIG_FILE, engine_of, family_and_config
from draftmill.engines.registry import SERVING_BACKENDS, SGLANG
from draftmill.engines.serving import BLOCK_ALGORITHMS, CORPUS_FILE, ngram_speculation
from draftmill.errors import RecipeError
from draftmill.evaluation.comparison import collect_results
from draftmill.evaluation.counts import stored_counts, tau_interval
from draftmill.evaluation.recommendation import Advisor
from draftmill.evaluation.results import DrafterResults, results_in, server_of
from draftmill.evaluation.speeds import Speeds, speeds_of, stored_speeds
from draftmill.history.destinations import HUB_ID, Destination
from draftmill.history.listing import open_store, target_in
from draftmill.history.standing import sound_export
from draftmill.history.stored_runs import LATEST, StoredRun, find_drafter, id_of
from draftmill.recipe import LaunchSettings, Recipe
from draftmill.registry import NGRAM
from draftmill.samples.dataset import DatasetChain
from draftmill.stages.recipe_names import name_in
from draftmill.store.artifact import RESULTS_FILE, Artifact, open_artifact
from draftmill.store.pointers import pointer_part, read_latest
from draftmill.target import Target

logger = logging.getLogger(__name__)

_UNNAMED_TARGET = "TARGET_MODEL"


def publish(recipe: Recipe, destination: Destination, wanted: str, base_model: str | None) -> tuple[str, str]:
    """Gives the drafter's id, and where it now is."""
    if base_model is not None and not HUB_ID.fullmatch(base_model):
        raise RecipeError(f"--base-model: {base_model!r:.100} is not OWNER/NAME")
    if wanted == LATEST and len(recipe.trained_drafters) > 1:
        choices = " or ".join(f"{LATEST}:{each.name}" for each in recipe.trained_drafters)
        raise RecipeError(f"--id: the recipe has several drafters; give {choices}")
    store = open_store(recipe)
    found = find_drafter(store, recipe, wanted)
    target = target_in(store, recipe)
    named = target
    if target.is_local or base_model:
        named = replace(target, model=base_model or _UNNAMED_TARGET, revision="", commit=None)
    launch = LaunchSettings(tp=recipe.engine.launch.tp) if recipe.engine.launch else None  # Its args may hold paths.
    if not isinstance(found, StoredRun):
        if not SGLANG.verifies_trees(target):
            raise RecipeError(f"--id: SGLang can't verify an n-gram drafter's trees for {target.family.title}")
        logger.warning("An n-gram drafter's corpus is your model's answers, in plain text")
        return id_of(found), destination.receive(_ngram_files(found, named, launch))

    found.check_is_for(target)
    if wanted == LATEST:
        _check_ngram_is_not_faster(found, recipe, target)
    logger.info("Publishing drafter %s", found.label)
    exported = sound_export(store, target, found.trained, found.export)
    files = {shard.file: exported.read(shard) for shard in exported.shards()}
    files[CONFIG_FILE] = _naming(files[CONFIG_FILE], named.model)
    files[CARD_FILE] = _model_card(found, engine_of(exported), named, launch, destination.repository or ".").encode()
    return found.id, destination.receive(files)


def _check_ngram_is_not_faster(run: StoredRun, recipe: Recipe, target: Target) -> None:
    """Its corpus is users' text, so it is never published unasked. Nor is a slower drafter published in its place."""
    part = read_latest(run.store.files, name_in(run.store, recipe)).get(pointer_part(NGRAM))
    if not (part and part.revision == target.revision and NGRAM in recipe.drafters and SGLANG.verifies_trees(target)):
        return
    ngram = open_artifact(run.store.files, part.stages["ngram"])
    if not (ngram and run.evaluation and run.export):
        return
    name = recipe.trained_drafters[0].name
    speeds = speeds_of(stored_speeds(run.store), target.revision, {run.export.path: name, ngram.path: NGRAM})
    choice = Advisor(collect_results({name: run.evaluation, NGRAM: ngram}), recipe.evaluation, speeds).choose()
    if choice and choice.drafter == NGRAM:
        raise RecipeError(
            f"--id: the n-gram drafter is the one to serve, and its corpus is your model's answers in plain text. "
            f"Give {LATEST}:{NGRAM} to publish it, or {LATEST}:{name} for the slower, trained one"
        )


def _ngram_files(made: Artifact, target: Target, launch: LaunchSettings | None) -> dict[str, bytes]:
    results = results_in(made)
    corpus_tokens = made.manifest.spec.settings["corpus_tokens"]
    command = SGLANG.command(target, ngram_speculation(results["settings"], ".", corpus_tokens), launch)
    body = f"""\
A corpus for SGLang's NGRAM algorithm, built with draftmill. `{CORPUS_FILE}` holds the target's answers, in plain text.
Serve it from this folder:

{as_code(command)}

{_describe_results(stored_counts(made), results)}
"""
    card = model_card("n-gram", body, _public_name(target), [NGRAM])
    return {name: made.read(made.shard(name)) for name in (CORPUS_FILE, RESULTS_FILE)} | {CARD_FILE: card.encode()}


def _naming(config: bytes, model: str) -> bytes:
    """vLLM's layout names the target, which may be a folder here."""
    fields = json.loads(config)
    if verifier := fields.get("speculators_config", {}).get("verifier"):
        verifier["name_or_path"] = model
    return json.dumps(fields, indent=2).encode()


def _model_card(run: StoredRun, engine: str, target: Target, launch: LaunchSettings | None, path: str) -> str:
    family, config = family_and_config(run.trained)
    results = run.results
    sources = {data.name: _hub_set_of(data) for data in run.datasets}
    speculation = family.speculation(config, path, results["draft_length"] if results else family.draft_length(config))
    backends = [b for name, b in SERVING_BACKENDS.items() if name == engine or _serves_as_it_is(run, target, name)]
    commands = "".join(f"With {b.title}:\n\n{as_code(b.command(target, speculation, launch))}\n\n" for b in backends)
    if not _public_name(target):
        commands += (
            f"`{_UNNAMED_TARGET}` stands for the model that it was trained for. If that is an adapter, give the merged "
            "model, and not its base.\n\n"
        )
    speeds = run.speeds_among(stored_speeds(run.store))
    taus = {name: each["tau"] for name, each in results["by_dataset"].items()} if results else {}
    rows = "".join(
        f"| {name} | {source or 'Not public'} | {_number(run.settings.get(f'datasets.{name}.samples'), ',')} "
        f"| {_number(taus.get(name), '.2f')} |\n"
        for name, source in sorted(sources.items())
    )
    body = f"""\
A speculative-decoding drafter, built with draftmill. It reads the target's hidden states {list(config.layers)}, as
transformers numbers them, and fits only the weights that it was trained on.

## Serving

{commands}## Results

{_describe_results(run.stored_counts(), results)} {_describe_speed(speeds, results)}

| Dataset | Source | Samples | Acceptance length |
|---|---|---|---|
{rows}"""
    hub_sets = sorted({source for source in sources.values() if source})
    return model_card(family.title, body, _public_name(target), [run.family_name, engine], hub_sets)


def _public_name(target: Target) -> str | None:
    return None if target.model == _UNNAMED_TARGET else target.model


def _hub_set_of(data: DatasetChain) -> str | None:
    """Asks the store and not the recipe, whose sources may have changed since the training."""
    identity = prompts.manifest.spec.settings["source"] if (prompts := data.find("tokenize")) else None
    return identity["hub"] if isinstance(identity, dict) else None


def _serves_as_it_is(run: StoredRun, target: Target, engine: str) -> bool:
    """Tells whether one layout suits both engines, as a block drafter's does."""
    family, config = family_and_config(run.trained)
    has_hook = family.algorithm in target.family.numbering or SERVING_BACKENDS[engine] is not SGLANG
    return family.algorithm in BLOCK_ALGORITHMS and has_hook and not family.ignored_options(config, engine)


def _describe_results(counts: pl.DataFrame | None, results: DrafterResults | None) -> str:
    if not results:
        return "It has not been evaluated."
    interval = None if counts is None else tau_interval(counts)
    within = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    return (
        f"Its acceptance length τ, the tokens produced for each verification step, is {results['tau']:.2f}{within} on "
        f"{results['samples']:,} held-out prompts, with {results['draft_length']} tokens drafted."
    )


def _describe_speed(speeds: Speeds | None, results: DrafterResults | None) -> str:
    if speeds and speeds.ranked(speeds.loads[0]):
        rows = ""
        for plain in speeds.plain:
            best = speeds.ranked(plain.concurrency)[0]
            timing = best.at(plain.concurrency)
            flags = " ".join(speeds.backend.draft_flags(best.speculation) or ())
            rows += f"| {plain.concurrency} | {plain.tokens_per_second:,.0f} | {timing.tokens_per_second:,.0f} "
            rows += f"| {timing.speed_up:.2f} | `{flags}` |\n"
        heading = "| Requests | Tokens/s without it | With it | Speed-up | Its fastest draft |\n|---|---|---|---|---|"
        return f"Its speed was measured with {speeds.where}:\n\n{heading}\n{rows.rstrip()}"
    served = results.get("served") if results else None
    if not served:
        return "Its serving speed has not been measured."
    return (
        f"Served by {server_of(served)}, {served['concurrency']} requests at a time, the target gave "
        f"{served['tokens_per_second']:,.0f} tokens/s with it and {served['tokens_per_second_without_drafter']:,.0f} "
        "without."
    )


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
