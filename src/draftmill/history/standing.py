"""The drafter that stands: which one a recipe's pointer names, and when a new one takes its place."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import polars as pl

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.stored import engine_of, family_and_config, load_trained
from draftmill.engines.serving import ServerEngine
from draftmill.errors import DataError, RecipeError
from draftmill.evaluation.counts import INITIAL_COUNTS, Difference, count_table, difference, replay_each, stored_counts
from draftmill.history.listing import open_store, target_in
from draftmill.history.stored_runs import StoredRun, find_drafter, id_of
from draftmill.recipe import ExportSettings, Recipe, StageName
from draftmill.registry import NGRAM
from draftmill.runtime.devices import claim_device, default_device
from draftmill.samples.lineage import revision_of, seen_by, unseen
from draftmill.stages.export import export
from draftmill.stages.own_answers import held_out_source, own_answers_identity
from draftmill.stages.recipe_names import name_in, register
from draftmill.stages.step import Node, chain_of
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, Store
from draftmill.store.artifact import open_artifact
from draftmill.store.manifest import Spec
from draftmill.store.pointers import Part, move_latest, pointer_part, read_latest
from draftmill.target import Target

logger = logging.getLogger(__name__)

_CLEAR_LOSS = 0.1
"""With too few conversations for an interval, a τ that is lower by this much counts as worse."""


def standing(workspace: Workspace, name: str) -> dict[str, Artifact]:
    """Gives the artifacts of the drafter's latest by stage. There are none if it is lost, or for other weights."""
    files = workspace.store.files
    part = read_latest(files, workspace.name).get(pointer_part(name))
    if not part or part.revision != workspace.target.revision:
        return {}
    found = {stage: made for stage, path in part.stages.items() if (made := open_artifact(files, path))}
    weights = found.get("ngram" if name == NGRAM else "train")
    is_servable = weights and (weights.is_whole() or ("export" in found and found["export"].is_intact()))
    return found if is_servable else {}


def sound_export(store: Store, target: Target, trained: Artifact, exported: Artifact | None) -> Artifact:
    """Verifies the export's files, and writes them again from the trained weights if they are damaged."""
    if exported and exported.is_intact():
        return exported
    return export(store, target, trained, ExportSettings.model_validate({"engine": exported and engine_of(exported)}))


@dataclass(frozen=True)
class Decision:
    is_taken: bool
    why: str | None = None
    """This compares the new drafter with the latest. It is None where there was nothing to compare."""


def decide_latest(workspace: Workspace, name: str, made: Mapping[Node, Artifact], *, only_if_better: bool) -> Decision:
    """Decides whether the drafter that a run has `made` is to become the latest."""
    first: StageName = "ngram" if name == NGRAM else "train"
    earlier = standing(workspace, name)
    if not earlier or earlier[first].path == made[Node(first, drafter=name)].path:
        return Decision(is_taken=True)
    if name == NGRAM:
        lead = _ngram_lead(made[Node("ngram", drafter=name)], earlier["ngram"])
        only_if_better = False
    else:
        lead = _lead(workspace, name, made, earlier)
    if lead is None:
        return Decision(not only_if_better, "no held-out prompt can tell it from the latest")
    logger.info("%s against the latest: τ %s", name, lead.describe())
    is_worse = lead.verdict == "worse" or (lead.interval is None and lead.tau < -_CLEAR_LOSS)
    is_taken = lead.verdict == "better" if only_if_better else not is_worse
    return Decision(is_taken, f"against the latest, its τ is {lead.describe()}")


def _lead(
    workspace: Workspace, name: str, made: Mapping[Node, Artifact], earlier: Mapping[str, Artifact]
) -> Difference | None:
    """Compares two trained drafters on prompts that neither has seen, by stored counts where those are alike."""
    trained = made[Node("train", drafter=name)]
    evaluation = made[Node("evaluate", drafter=name)]
    own = stored_counts(evaluation)
    settings = evaluation.manifest.spec.settings
    init = Hyperparameters.of(trained.manifest.spec).init
    measured = earlier.get("evaluate")
    theirs = stored_counts(measured) if measured else None
    lead = None
    if "export" in earlier and init == revision_of(earlier["export"]):
        lead = _difference(own, stored_counts(evaluation, INITIAL_COUNTS))
    elif measured and _conditions(measured.manifest.spec) == _conditions(evaluation.manifest.spec):
        lead = _difference(own, theirs)
    if lead:
        return lead

    replayed = partial(_replayed, workspace, made, None if own is None else set(own["sample_id"]))
    family, config = family_and_config(earlier["train"])
    captured = chain_of(workspace.recipe.datasets[0].name, made).layers
    if set(config.layers) <= set(captured) and earlier["train"].is_intact():
        length = min(settings["draft_length"], family.draft_length(config))
        own = own if length == settings["draft_length"] else replayed(trained, length)
        return _difference(own, replayed(earlier["train"], length))
    # It is damaged, or reads layers that this run has not captured, so its own counts are all that there is.
    if measured and (length := measured.manifest.spec.settings["draft_length"]) != settings["draft_length"]:
        family, config = family_and_config(trained)
        own = replayed(trained, length) if length <= family.draft_length(config) else None
    return _difference(own, theirs)


def _conditions(measured: Spec) -> object:
    """Identifies the draft's length and the answers of a measurement."""
    answers = sorted(link.content for link in measured.links_to("generate"))
    return measured.settings["draft_length"], measured.settings.get("own_answers"), answers


def _replayed(
    workspace: Workspace, made: Mapping[Node, Artifact], evaluated: set[str] | None, trained: Artifact, length: int
) -> pl.DataFrame | None:
    """Replays a drafter on the held-out samples that this run has `evaluated`, or else on all.

    Any that the drafter was trained on are left out.
    """
    family, config = family_and_config(trained)
    datasets = [chain_of(name, made) for name in workspace.recipe.weights]
    sample_set = workspace.sample_set_of(datasets, config.layers)
    samples = unseen(sample_set.split(workspace.held_out_share)[1], datasets, seen_by(trained))
    samples = [sample for sample in samples if evaluated is None or sample.sample_id in evaluated]
    source = held_out_source(workspace, datasets, workspace.state_source(sample_set), config.layers)
    claim_device()
    if isinstance(workspace.engine, ServerEngine) and (
        sample_set.is_online or own_answers_identity(workspace, datasets)
    ):
        workspace.engine.connect()  # Before a drafter is on the GPU: a server refuses GPUs that are unevenly full.
    drafter = family.drafter(load_trained(trained), workspace.target, default_device())
    return count_table(replay_each([drafter], samples, source, length)[0], datasets)


def _ngram_lead(own: Artifact, other: Artifact) -> Difference | None:
    """Whole conversations are paired, since an earlier release's counts have no ids."""
    if _conditions(own.manifest.spec) != _conditions(other.manifest.spec):  # Other answers are easier, or harder.
        return None

    def by_conversation(made: Artifact) -> pl.DataFrame | None:
        counts = stored_counts(made)
        if counts is None:
            return None
        totals = counts.group_by("split_key").agg(pl.col("tokens", "steps").sum())
        return totals.with_columns(sample_id=pl.col("split_key"))

    return _difference(by_conversation(own), by_conversation(other))


def _difference(own: pl.DataFrame | None, other: pl.DataFrame | None) -> Difference | None:
    if own is None or other is None or own.join(other, "sample_id", "semi").is_empty():
        return None
    return difference(own, other)


def promote(recipe: Recipe, wanted: str, slot: str | None = None) -> tuple[str, str]:
    """Makes a stored drafter the recipe's latest, whatever its τ. Gives its id, and its name in the recipe."""
    store = open_store(recipe)
    name = name_in(store, recipe)
    target = target_in(store, recipe)
    found = find_drafter(store, recipe, wanted)
    if isinstance(found, StoredRun):
        found.check_is_for(target)
        slot = _slot_for(recipe, found.family_name, slot)
        if not found.trained.is_intact():
            raise DataError(f"the weights of drafter {found.label} are damaged; run its recipe again")
        chain = [found.trained, sound_export(store, target, found.trained, found.export), found.evaluation]
    else:
        slot = NGRAM
        chain = [found]
    stages = {each.manifest.spec.stage: each.path for each in chain if each}
    register(store, name, recipe)
    move_latest(
        store.files, name, {pointer_part(slot): Part(model=target.model, revision=target.revision, stages=stages)}
    )
    return id_of(found), slot


def _slot_for(recipe: Recipe, family: str, slot: str | None) -> str:
    names = [each.name for each in recipe.trained_drafters if each.family == family and slot in (None, each.name)]
    if len(names) == 1:
        return names[0]
    if names:
        raise RecipeError(f"--as: the recipe has several drafters of family {family}; give {' or '.join(names)}")
    raise RecipeError(f"drafters: the recipe has no drafter of family {family}{f' called {slot:.64}' if slot else ''}")
