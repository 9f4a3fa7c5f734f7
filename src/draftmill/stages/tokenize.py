"""Prompts to `prompt_ids`."""

import json
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from draftmill.engines import TokenIds
from draftmill.errors import DataError, NothingToReadError
from draftmill.prompts.adapting import NOTICES
from draftmill.prompts.notices import IGNORED_ANSWERS, describe_open_questions, describe_passed_over
from draftmill.prompts.prompt import Prompt
from draftmill.prompts.reader import Kept, PromptReader, Reject, Tally, holds_ignored_answers
from draftmill.prompts.rows import FilteredError, UnusableRowError
from draftmill.prompts.sources.files import Source
from draftmill.prompts.sources.resolve import resolve_source
from draftmill.prompts.templating import ChatTemplate
from draftmill.recipe import DatasetSettings
from draftmill.runtime.excerpts import without_quotes
from draftmill.runtime.hashing import digest
from draftmill.runtime.progress import track
from draftmill.samples.stats import prompt_stats
from draftmill.samples.tables import PROMPTS, REJECTS, REJECTS_SCHEMA, Encoded
from draftmill.stages.earlier_tokens import EarlierTokens, Encode
from draftmill.stages.importing import Importer
from draftmill.stages.rotation import SHARD_ROWS, commit_prompts, latest_prompts, report_rotated, with_rotated_rows
from draftmill.stages.source_texts import TextEncoder, texts_settings
from draftmill.stages.step import Stage, Step
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.tables import PARQUET, encode_rows, read_rows
from draftmill.target import Shape, Target

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
ANSWER_READER_VERSION = 2
"""Version 1 took error pages and raw streams for answers."""
_REJECTS_IN_A_SHARD = 65_536
MIN_ROOM_FOR_OUTPUT = 16

# The source's identity stands for where it is.
_NOT_IN_THE_FINGERPRINT = {
    "name",
    "source",
    "revision",
    "config",
    "split",
    "files",
    "shuffle",
    "max_rejected",
    "weight",
    "answers",
    "answer_temperature",
    "regenerate",
}


def tokenize_spec(dataset: DatasetSettings, source_identity: Any, target: Target, template: ChatTemplate) -> Spec:
    return Spec(
        stage="tokenize",
        stage_version=STAGE_VERSION,
        dataset=dataset.name,
        settings={
            "source": source_identity,
            "reading": dataset.model_dump(mode="json", exclude=_NOT_IN_THE_FINGERPRINT, exclude_defaults=True),
            "sampled": dataset.is_sampled,
            "tokenizer": template.fingerprint,
            "context_length": target.shape.context_length,
            "vocab_size": target.shape.vocab_size,
            **({"import": [list(target.stop_token_ids), target.profile.name]} if dataset.imports_answers else {}),
            **({"reader": ANSWER_READER_VERSION} if dataset.imports_answers else {}),
            **({"texts": texts_settings(target, template)} if dataset.teaches_on_text else {}),
            **({"splitting": digest(own)} if dataset.imports_answers and (own := template.own_splitting) else {}),
        },
    )


def tokenize(store: Store, dataset: DatasetSettings, target: Target, template: ChatTemplate) -> Artifact:
    source = resolve_source(dataset)
    if notice := describe_passed_over(source):  # In a cached run too, since such a file changes no fingerprint.
        logger.warning("%s: %s", dataset.name, notice)
    spec = tokenize_spec(dataset, source.identity(), target, template)
    prompts = store.obtain(spec, lambda writer: _build(store, writer, dataset, source, target, template))
    _enforce_max_rejected(prompts, dataset)
    _warn_of_surprises(prompts, dataset)
    if not prompts.cached and holds_ignored_answers(dataset, source):
        logger.warning("%s: %s", dataset.name, IGNORED_ANSWERS)
    return prompts


def _build(
    store: Store,
    writer: ArtifactWriter,
    dataset: DatasetSettings,
    source: Source,
    target: Target,
    template: ChatTemplate,
) -> Artifact:
    shards: list[Shard] = []
    rows: list[dict[str, Any]] = []
    rejects: list[Reject] = []
    reject_shards: list[Shard] = []
    first: Reject | None = None
    adaptations: Counter[str] = Counter()
    split_keys: set[float] = set()
    encode, importer = encoding_of(dataset, target, template, EarlierTokens(store, writer.spec).sparing)

    def commit_rows() -> None:
        shards.append(commit_prompts(writer, len(shards), rows))
        rows.clear()

    def commit_rejects() -> None:
        table = [{**asdict(reject), **asdict(reject.place)} for reject in rejects]
        name = REJECTS + f"-{len(reject_shards):05d}" * bool(reject_shards)
        data = encode_rows(table, REJECTS_SCHEMA)
        reject_shards.append(writer.commit(name, digest(table), data, suffix=PARQUET, rows=len(table)))
        rejects.clear()

    reader = PromptReader(dataset, source, encode)
    with track(f"tokenize {dataset.name}", "prompts", dataset.limit if dataset.is_sampled else None) as meter:
        for item in reader:
            meter.advance(isinstance(item, Kept))
            if isinstance(item, Reject):
                rejects.append(item)
                first = min(first or item, item, key=lambda reject: (reject.kind != "unusable", reject.row_kept))
                if len(rejects) == _REJECTS_IN_A_SHARD:
                    commit_rejects()
                continue
            rows.append(_row(item))
            split_keys.add(rows[-1]["split_key"])
            adaptations.update(item.prepared.adaptations)
            if len(rows) == SHARD_ROWS:
                commit_rows()
    reader.check_named_columns()
    if reader.open_questions:
        logger.warning("%s: %s", dataset.name, describe_open_questions(reader.open_questions))
    if rows:
        commit_rows()
    if source.identity() != writer.spec.settings["source"]:
        raise DataError(f"{dataset.source} changed while it was read; run again")

    # Only the prompts count as content, so a file that was merely saved again keeps its generations.
    content = digest([shard.content for shard in shards])
    if rejects:
        commit_rejects()
    stats = {
        **vars(reader.tally),
        "first_reject": f"{first.place}: {first.reason}" if first else None,
        "adaptations": adaptations,
        "split": _summarise_split(split_keys),
        **({"answers": importer.stats} if importer else {}),
    }
    return writer.finish([*shards, *reject_shards], rows=reader.tally.prompts, content=content, stats=stats)


def encode_prompt(template: ChatTemplate, shape: Shape, prompt: Prompt) -> TokenIds:
    return _encode(template, shape, None, prompt).token_ids


def _encode(template: ChatTemplate, shape: Shape, max_tokens: int | None, prompt: Prompt) -> Encoded:
    rendering = template.render(prompt)
    # Megabytes take seconds to encode.
    _check_length(shape, max_tokens, len(rendering.text) // template.longest_token, "at least ")
    ids = template.encode(rendering.text)
    _check_length(shape, max_tokens, len(ids))
    if max(ids) >= shape.vocab_size:
        raise UnusableRowError(f"token {max(ids)} is outside the model's vocabulary of {shape.vocab_size}")
    return Encoded(prompt.id, prompt.split_key, prompt, np.array(ids, dtype=np.int32), rendering.adaptations)


def _check_length(shape: Shape, max_tokens: int | None, tokens: int, about: str = "") -> None:
    if max_tokens is not None and tokens > max_tokens:
        raise FilteredError(f"the prompt has {about}{tokens:,} tokens, more than max_prompt_tokens")
    if tokens > shape.context_length - MIN_ROOM_FOR_OUTPUT:
        raise UnusableRowError(f"the prompt has {about}{tokens:,} tokens, and the context is {shape.context_length:,}")


def encoding_of(
    dataset: DatasetSettings,
    target: Target,
    template: ChatTemplate,
    sparing: Callable[[Encode], Encode] = lambda encode: encode,
) -> tuple[Encode, Importer | None]:
    """Gives the function that encodes the dataset's prompts, and its importer, if it has one.

    `sparing` wraps the part of it that turns text into tokens.
    """
    limits = target.shape, dataset.max_prompt_tokens
    encode = partial(_encode, template, *limits)
    if dataset.teaches_on_text:
        return sparing(TextEncoder(target, template, encode).encode), None
    if not dataset.imports_answers:
        return sparing(encode), None
    importer = Importer(target, template, encode, partial(_check_length, *limits), sparing)
    return importer.encode, importer


def _row(kept: Kept[Encoded]) -> dict[str, Any]:
    encoded = kept.prepared
    return {
        "sample_id": encoded.sample_id,
        **asdict(kept.place),
        "turn": kept.turn,
        "split_key": encoded.split_key,
        "prompt_ids": encoded.token_ids,
        "messages": json.dumps(encoded.prompt.messages, ensure_ascii=False),
        "tools": json.dumps(encoded.prompt.tools, ensure_ascii=False),
        "template_args": json.dumps(dict(encoded.prompt.template_args)) if encoded.prompt.template_args else None,
        "output_ids": encoded.output_ids,
        "source_id": encoded.source_id,
        "adaptations": encoded.adaptations,
        "encoded_from": encoded.encoded_from,
    }


def _enforce_max_rejected(prompts: Artifact, dataset: DatasetSettings) -> None:
    """Fails a dataset with too many unusable rows. It runs after the commit, so that the rejects can be read."""
    stats = prompt_stats(prompts)
    tally = Tally.from_stats(stats)
    if not tally.rows_read:
        raise NothingToReadError(f"{dataset.source} is empty")
    if not stats["first_reject"]:
        return
    files = prompts.shard_uri(prompts.shard(REJECTS))
    files = files.rpartition("/")[0] if prompts.shards(REJECTS)[1:] else files
    where = f"{without_quotes(stats['first_reject'])}. All are in {files}"
    found = f"{tally.rows_set_aside['unusable']} of {tally.rows_read} rows can't be used"
    if not tally.prompts:
        kind = DataError if tally.rows_set_aside["unusable"] else NothingToReadError
        raise kind(f"none of {tally.rows_read} rows gave a prompt; {where}")
    if tally.unusable_share > dataset.max_rejected:
        raise DataError(f"{found}, more than datasets.{dataset.name}.max_rejected allows; {where}")
    if tally.rows_set_aside["unusable"] or tally.turns_set_aside["unusable"]:
        logger.warning("%s: %s; %s", dataset.name, tally.describe(), where)
    elif not prompts.cached:
        logger.info("%s: %s", dataset.name, tally.describe())


def _warn_of_surprises(prompts: Artifact, dataset: DatasetSettings) -> None:
    if dataset.is_sampled and prompts.manifest.rows != dataset.limit:
        logger.warning("%s has only %d of the %d prompts asked for", dataset.name, prompts.manifest.rows, dataset.limit)
    for name, count in prompt_stats(prompts)["adaptations"].items():
        if name in NOTICES:
            logger.warning(
                "%s: in %d prompts, the chat template has no place for %s", dataset.name, count, NOTICES[name]
            )


def _summarise_split(keys: set[float]) -> dict[str, float]:
    return {"conversations": len(keys), "lowest_key": min(keys, default=0), "highest_key": max(keys, default=0)}


def warn_if_one_sided(prompts: Artifact, dataset: str, held_out_share: float) -> None:
    """Says so now, since training would show it only after all the answers are paid for."""
    split = prompt_stats(prompts).get("split") or _summarise_split(
        {row["split_key"] for row in read_rows(prompts, ["split_key"], PROMPTS)}
    )
    if split["lowest_key"] < held_out_share <= split["highest_key"]:
        return
    count = split["conversations"]
    rows = prompts.manifest.rows
    side = "held-out" if split["highest_key"] < held_out_share else "training"
    if count < rows / 2:
        cause = (
            f"They count as {count:,} conversation{'s' * (count > 1)}; set group_by to a column that tells them apart"
        )
    else:
        cause = f"They are too few for training.held_out, {held_out_share}"
    logger.warning("%s: all of its %s prompts fall on the %s side of the split. %s", dataset, f"{rows:,}", side, cause)


def _step_spec(step: Step) -> Spec:
    source = resolve_source(step.dataset_settings).identity()
    return tokenize_spec(step.dataset_settings, source, step.target, step.workspace.template)


def latest_prompts_of(step: Step) -> Artifact | None:
    wanted = tokenize_spec(step.dataset_settings, None, step.target, step.workspace.template)
    return latest_prompts(step.store, step.workspace.name, wanted)


def _read(step: Step) -> Artifact:
    return tokenize(step.store, step.dataset_settings, step.target, step.workspace.template)


def _following(step: Step, earlier: Artifact) -> Artifact:
    name = step.dataset_settings.name
    if step.dataset_settings.limit or not earlier.is_whole():  # A limit lets go of rows on purpose.
        return _read(step)
    step.store.claim(earlier.path)
    try:
        present = _read(step)
    except NothingToReadError as error:
        logger.warning("%s: %s. Its %s stored prompts are kept", name, error, f"{earlier.manifest.rows:,}")
        return earlier
    is_unchanged = present.manifest.spec.settings["source"] == earlier.manifest.spec.settings["source"]
    prompts = earlier if is_unchanged else with_rotated_rows(step.store, present, earlier)
    report_rotated(prompts, name)
    return prompts


def _build_step(step: Step) -> Artifact:
    earlier = latest_prompts_of(step) if step.workspace.keeps_rotated_rows else None
    prompts = _following(step, earlier) if earlier else _read(step)
    if not step.workspace.is_round:
        warn_if_one_sided(prompts, step.dataset_settings.name, step.workspace.held_out_share)
    return prompts


STAGE = Stage("tokenize", per="dataset", after=None, spec=_step_spec, build=_build_step)
