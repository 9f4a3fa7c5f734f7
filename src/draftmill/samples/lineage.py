"""What a stored drafter came from: its data, and the prompts that it and its ancestors were trained on."""

from collections.abc import Iterable, Sequence

import polars as pl

from draftmill.drafters.hyperparameters import Hyperparameters
from draftmill.drafters.stored import CONFIG_FILE, WEIGHTS_FILE
from draftmill.drafters.warm_start import WarmStart, export_in_folder
from draftmill.runtime.hashing import digest, file_checksum
from draftmill.samples.dataset import DatasetChain, ExtractedWith
from draftmill.samples.split import split_boundary
from draftmill.samples.tables import VERDICTS, decode_frame, read_frame
from draftmill.store import Artifact, Store
from draftmill.store.artifact import open_artifact
from draftmill.store.states.index import SampleRef
from draftmill.target.files import fetch

SEEN = "seen"
"""The train artifact's shard that lists those prompts. It outlives the ancestors, which `gc` may take."""
_SCHEMA = {"sample_id": pl.String, "split_key": pl.Float64}


def chain_behind(store: Store, generations_path: str, verdicts_path: str, layers: tuple[int, ...] = ()) -> DatasetChain:
    """Follows the links back to the prompts, and leaves out what `gc` has taken."""
    files = store.files
    generations, verdicts = open_artifact(files, generations_path), open_artifact(files, verdicts_path)
    states = verdicts and open_artifact(files, verdicts.manifest.spec.link_to("extract").path)
    if not states:  # The drafter stays cached when its data is validated again, or extracted with more layers.
        for other in store.of_dataset("validate", verdicts_path.split("/")[1]):
            answers = other.manifest.spec.link_to("generate")
            extracted = other.manifest.spec.link_to("extract")
            found_states = open_artifact(files, extracted.path) if answers.path == generations_path else None
            if found_states and set(layers) <= set(ExtractedWith.of(found_states.manifest.spec).header.layers):
                verdicts = other
                states = found_states
                break
    prompts = None
    if generations:
        link = generations.manifest.spec.link_to("tokenize")
        # A source that was only saved again gives the same prompts under another path.
        prompts = open_artifact(files, link.path) or next(
            (each for each in store.of_stage("tokenize") if each.manifest.content == link.content), None
        )
    found = [each for each in (prompts, generations, states, verdicts) if each]
    return DatasetChain(verdicts_path.split("/")[1], found)


def revision_of(exported: Artifact) -> str:
    """Gives the revision that the export's folder has as a `training.init`."""
    return digest({name: exported.shard(name).checksum for name in (CONFIG_FILE, WEIGHTS_FILE)})


def keys_of(samples: Iterable[SampleRef], datasets: Iterable[DatasetChain]) -> pl.DataFrame:
    verdicts = pl.concat(read_frame(data.verdicts, list(_SCHEMA), VERDICTS) for data in datasets)
    return verdicts.filter(pl.col("sample_id").is_in([sample.sample_id for sample in samples])).unique()


def seen_by_start(store: Store, start: WarmStart | None) -> pl.DataFrame:
    """Recognises a saved drafter by its weights, so also a published copy. Of other people's, nothing is known."""
    weights = start and fetch(start.model, start.revision, WEIGHTS_FILE)
    if not weights:
        return pl.DataFrame(schema=_SCHEMA)
    checksum = file_checksum(weights)
    in_place = export_in_folder(weights.parent)
    exports = [*store.of_stage("export"), *([in_place] if in_place else [])]
    return _seen_by_exports(each for each in exports if each.shard(WEIGHTS_FILE).checksum == checksum)


def seen_by(trained: Artifact) -> pl.DataFrame:
    """Lists the `sample_id` and `split_key` of each prompt that the drafter, or an ancestor, was trained on."""
    if shards := trained.shards(SEEN):
        return decode_frame(trained.read(shards[0]))
    # An earlier release did not list them. They are the training side of its answers, as far as those are stored.
    spec = trained.manifest.spec
    settings = Hyperparameters.of(trained.manifest.spec)
    exports = Store(trained.files.uri()).of_stage("export") if settings.init else []
    seen = _seen_by_exports((each for each in exports if revision_of(each) == settings.init), settings.init)
    answers = [found for link in spec.links_to("generate") if (found := open_artifact(trained.files, link.path))]
    if not (settings.epochs and answers):
        return seen
    own = pl.concat(read_frame(each, list(_SCHEMA)) for each in answers)
    return pl.concat(
        [seen, own.filter(pl.col("split_key") >= split_boundary(set(own["split_key"]), settings.held_out))]
    )


def unseen(samples: Sequence[SampleRef], datasets: Iterable[DatasetChain], seen: pl.DataFrame) -> list[SampleRef]:
    """Leaves out each conversation of which any turn is among the `seen`."""
    keys = keys_of(samples, datasets)
    touched = pl.concat([keys.join(seen, column, "semi") for column in _SCHEMA])
    kept = set(keys.join(touched, "split_key", "anti")["sample_id"])
    return [sample for sample in samples if sample.sample_id in kept]


def _seen_by_exports(exports: Iterable[Artifact], revision: str | None = None) -> pl.DataFrame:
    trainings = (open_artifact(each.files, each.manifest.spec.link_to("train").path) for each in exports)
    by_settings = ((each, Hyperparameters.of(each.manifest.spec)) for each in trainings if each)
    # A training that kept its start's weights has that `revision` too, and following it would go in a circle.
    learnt = (
        each for each, settings in by_settings if settings.epochs and not (revision and settings.init == revision)
    )
    return pl.concat([pl.DataFrame(schema=_SCHEMA), *map(seen_by, learnt)])
