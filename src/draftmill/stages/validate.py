"""A verdict on every sample. Only those that pass reach training."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import Any

import polars as pl

from draftmill.errors import DamagedShardError, IntegrityError
from draftmill.integrity import authorship
from draftmill.integrity.checker import Checker, Outcome
from draftmill.integrity.samples import Sample
from draftmill.recipe import ValidationSettings
from draftmill.runtime.excerpts import without_quotes
from draftmill.runtime.hashing import digest
from draftmill.runtime.progress import track
from draftmill.runtime.threads import map_in_order
from draftmill.samples.dataset import DatasetChain, GeneratedWith
from draftmill.samples.stats import prompt_stats, verdict_stats
from draftmill.samples.tables import (
    SCHEMA,
    VERDICTS,
    ScaleCheck,
    Verdict,
    add_findings,
    breach,
    decode_frame,
    describe_quarantine,
    has_shifted_rows,
    passing_content,
    summarise_verdicts,
    to_frame,
    with_findings,
)
from draftmill.stages.recheck import SecondPass
from draftmill.stages.sharding import refusals
from draftmill.stages.state_shards import recall_outcomes
from draftmill.stages.step import Stage, Step
from draftmill.store import Artifact, ArtifactWriter, Shard, Spec, Store
from draftmill.store.artifact import open_artifact
from draftmill.store.states import read_states
from draftmill.store.tables import PARQUET, encode_rows
from draftmill.target import Target, defaults

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
STATES_SHARDS_PER_COMMIT = 64
ONLINE_PROBES = 16
"""Online, the samples of each dataset whose states are checked before training. They give its usual scales."""
# What each sample shows alone is kept apart, so that one rebuilt shard doesn't cost reading all the others again.
CHECKS = "checks/samples-"
_OF_A_SAMPLE = ("sample_id", "split_key", "finish_reason")
"""A verdict depends on these, and on the tokens, for which the shard of states vouches."""


def validate_spec(step: Step) -> Spec:
    settings = step.recipe.validation.model_dump(exclude={"max_quarantined"})
    return Spec(
        stage="validate",
        stage_version=STAGE_VERSION,
        dataset=step.data.name,
        settings={**settings, "profile": step.target.profile.name},
        upstream=(step.data.generations.link(), step.data.states.link()),
    )


def validate(step: Step) -> Artifact:
    verdicts = step.store.obtain(validate_spec(step), partial(_build, step))
    enforce_thresholds(verdicts, step.recipe.validation, step.target, step.data)
    report_authorship(verdicts, step.data.name, step.recipe.answer_temperature(step.data.name))
    return verdicts


def enforce_thresholds(verdicts: Artifact, settings: ValidationSettings, target: Target, data: DatasetChain) -> None:
    """Fails a dataset with too many quarantined samples. It runs after the commit, so that the findings can be read."""
    stats = verdict_stats(verdicts)
    look = "`draftmill inspect RECIPE --quarantined` shows them"
    if reason := breach(stats, settings, target.shape):
        is_damage = stats["damaged"] or has_shifted_rows(stats)
        again = f". To extract again, delete {data.states.uri}" if is_damage and not data.is_online else ""
        raise IntegrityError(f"{reason}; {look}{again}")
    if stats["quarantined"]:
        logger.warning("%s: %s, and are left out; %s", data.name, describe_quarantine(stats), look)


def report_authorship(verdicts: Artifact, dataset: str, assumed_temperature: float) -> None:
    if judged := authorship.judge_authorship(verdict_stats(verdicts), assumed_temperature):
        logger.log(logging.WARNING if judged.is_foreign else logging.INFO, "%s: %s", dataset, judged.description)


def check_shard(
    settings: ValidationSettings, checker: Checker, data: DatasetChain, shard: Shard, samples: Sequence[Sample]
) -> list[Verdict]:
    """Reads the shard, and checks all of it."""
    if data.is_online:
        outcomes = [checker.check_tokens(sample) for sample in samples]
    else:
        outcomes = checker.check(
            samples, *read_states(data.states, shard, quantized=True), refusals([shard]), data.expectations(settings)
        )
    return _to_verdicts(shard, samples, outcomes)


def _verify_or_check(
    settings: ValidationSettings,
    checker: Checker,
    data: DatasetChain,
    earlier: Mapping[str, pl.DataFrame],
    shard: Shard,
    samples: Sequence[Sample],
) -> list[Verdict]:
    """Only verifies the stored bytes, if the states were checked on their way into the store.

    A shard that `earlier` has the checks of costs not even that, as long as its samples are the same.
    """
    outcomes = None if data.is_online else recall_outcomes(checker, data.expectations(settings), samples, shard)
    if outcomes is None:
        return check_shard(settings, checker, data, shard, samples)
    if (checks := earlier.get(shard.name)) is None:
        data.states.verify(shard)
    elif checks.select(_OF_A_SAMPLE).rows() == [attrgetter(*_OF_A_SAMPLE)(sample) for sample in samples]:
        return checks.with_columns(states_shard=pl.lit(shard.name)).to_dicts()
    for sample, outcome in zip(samples, outcomes, strict=True):
        outcome.findings[:0] = checker.check_tokens(sample).findings
    return _to_verdicts(shard, samples, outcomes)


def _to_verdicts(shard: Shard, samples: Sequence[Sample], outcomes: Sequence[Outcome]) -> list[Verdict]:
    return [
        add_findings(
            {
                "sample_id": sample.sample_id,
                "states_shard": shard.name,
                "split_key": sample.split_key,
                "prompt_tokens": len(sample.prompt_ids),
                "output_tokens": len(sample.output_ids),
                "finish_reason": sample.finish_reason,
                "findings": [],
                "scales": outcome.scales,
                "explained": outcome.explained,
            },
            outcome.findings,
        )
        for sample, outcome in zip(samples, outcomes, strict=True)
    ]


def _differing_in_second_pass(store: Store, spec: Spec) -> Artifact | None:
    """Finds the newest validation of the same states whose other checks were the same."""

    def but_for_second_pass(other: Spec) -> object:
        return other.stage_version, other.upstream_content, other.settings | {"second_pass": 0, "max_state_error": 0}

    others = store.of_dataset("validate", str(spec.dataset))
    alike = (made for made in others if but_for_second_pass(made.manifest.spec) == but_for_second_pass(spec))
    return next((made for made in alike if made.is_whole()), None)


def _checked_before(step: Step, spec: Spec) -> dict[str, pl.DataFrame]:
    """Gives the checks of each shard that is a very file of the dataset's last validation, by its name of today."""
    states = step.data.states
    last = next(iter(step.store.of_dataset("validate", step.data.name)), None)
    earlier = open_artifact(states.files, last.manifest.spec.link_to("extract").path) if last else None
    if not (last and earlier) or earlier.path == states.path:
        return {}
    if earlier.manifest.content != last.manifest.spec.link_to("extract").content:  # Some were made again since.
        return {}
    answers = open_artifact(states.files, last.manifest.spec.link_to("generate").path)
    if not answers or GeneratedWith.of(answers.manifest.spec).stop_token_ids != step.data.generated_with.stop_token_ids:
        return {}
    is_alike = (last.manifest.spec.stage_version, last.manifest.spec.settings) == (spec.stage_version, spec.settings)
    if not (is_alike and last.shards(CHECKS) and last.is_intact()):
        return {}
    table = pl.concat(decode_frame(last.read(shard)) for shard in last.shards(CHECKS))
    checks = table.partition_by("states_shard", as_dict=True)
    theirs = {shard.checksum: shard for shard in earlier.whole_shards() if (shard.name,) in checks}
    pairs = ((shard, theirs[shard.checksum]) for shard in states.shards() if shard.checksum in theirs)
    return {
        own.name: checks[other.name,]
        for own, other in pairs
        if states.files.are_one(f"{earlier.path}/{other.file}", f"{states.path}/{own.file}")
    }


def _build(step: Step, writer: ArtifactWriter) -> Artifact:
    settings = step.recipe.validation
    checker = step.workspace.checker
    engine = step.workspace.engine
    data = step.data
    earlier = _differing_in_second_pass(step.store, writer.spec)
    if earlier:
        for shard in earlier.shards(CHECKS):
            writer.adopt(shard.name, earlier, shard)
    known = _checked_before(step, writer.spec)
    checks = _check_all(writer, data, partial(_verify_or_check, settings, checker, data, known))

    checked = pl.concat(decode_frame(writer.read(shard)) for shard in checks)
    outliers = ScaleCheck(checked, data.layers).find_outliers(checked)
    # Ids are hashes, so the lowest are a fair draw.
    sound = checked.filter(~pl.col("quarantined"), ~pl.col("sample_id").is_in(list(outliers))).sort("sample_id")
    drawn = sound.head(max(ONLINE_PROBES if data.is_online else 0, settings.second_pass)).to_dicts()
    # Online, a comparison tells only of the engine as it was then.
    second_pass = SecondPass(
        settings, checker, engine, data, earlier.manifest.stats if earlier and not data.is_online else {}
    )
    compared = second_pass.run(drawn)
    if data.is_online:
        _enforce_probes(compared, len(drawn), settings, checker.target)
        probed = to_frame(
            {"sample_id": key, "scales": o.scales, "explained": o.explained} for key, o in compared.items()
        )
        checked = checked.update(probed.select("sample_id", "scales", "explained"), on="sample_id")
    verdicts = with_findings(checked, outliers | {key: outcome.findings for key, outcome in compared.items()})

    shards = []
    start = 0
    for number, source in enumerate(checks):
        rows = verdicts[start : start + source.rows].to_dicts()
        start += source.rows
        inputs = digest(source.checksum, [row["findings"] for row in rows])
        table = encode_rows(rows, SCHEMA)
        shards.append(writer.commit(f"{VERDICTS}{number:05d}", inputs, table, suffix=PARQUET, rows=len(rows)))

    stats: dict[str, Any] = dict(summarise_verdicts(verdicts))
    stats |= {"second_pass": len(compared), "second_pass_differs": sum(each.fails for each in compared.values())}
    stats |= second_pass.stats
    if data.is_imported:
        counts = checker.count_top_choices(second_pass.sound_states(sound.head(authorship.SAMPLES).to_dicts()))
        stated = prompt_stats(data.prompts)["answers"]["temperatures"]
        stats |= {"top_choices": asdict(counts), "stated_temperatures": stated}
    content = passing_content(data.states.manifest.spec.fingerprint, verdicts)
    return writer.finish([*shards, *checks], rows=stats["samples"] - stats["quarantined"], content=content, stats=stats)


def _check_all(
    writer: ArtifactWriter, data: DatasetChain, check: Callable[[Shard, Sequence[Sample]], list[Verdict]]
) -> list[Shard]:
    shards: list[Shard] = []
    damaged: list[DamagedShardError] = []
    sources = data.sharded_artifact.shards()
    members = data.by_shard()

    def attempt(member: tuple[Shard, list[Sample]]) -> tuple[list[Verdict], int]:
        try:
            return check(*member), len(member[1])
        except DamagedShardError as error:
            damaged.append(error)  # Go on, so that one more run rebuilds them all.
            return [], len(member[1])

    with track(f"validate {data.name}", "samples", data.generations.manifest.rows) as meter:
        for start in range(0, len(sources), STATES_SHARDS_PER_COMMIT):
            group = sources[start : start + STATES_SHARDS_PER_COMMIT]
            name = f"{CHECKS}{start // STATES_SHARDS_PER_COMMIT:05d}"
            inputs = digest([source.checksum for source in group], data.generations.manifest.content)
            shard = writer.committed(name, inputs)
            rows = []
            damaged_before = len(damaged)
            if shard:
                meter.resumed += sum(len(samples) for _, samples in islice(members, len(group)))
            for verdicts, count in () if shard else map_in_order(attempt, islice(members, len(group))):
                rows += verdicts
                meter.advance(count)
                writer.computed += 0 if data.is_online else count
            if len(damaged) == damaged_before:
                shards.append(
                    shard or writer.commit(name, inputs, encode_rows(rows, SCHEMA), suffix=PARQUET, rows=len(rows))
                )
        next(members, None)  # It raises if samples are left over.
    if damaged:
        raise DamagedShardError(f"{damaged[0]} and {len(damaged) - 1} more") if damaged[1:] else damaged[0]
    return shards


def _enforce_probes(probes: Mapping[str, Outcome], drawn: int, settings: ValidationSettings, target: Target) -> None:
    """Fails before the commit, since probes tell of the engine as it is now, and the next run must try again."""
    if drawn and not probes:
        raise IntegrityError(f"the engine could not extract any of the {drawn} samples that were tried")
    errors = [next(f for f in probe.findings if f.severity == "error") for probe in probes.values() if probe.fails]
    if len(errors) > defaults.quarantine_ceilings(settings, target.shape)[0] * len(probes):
        raise IntegrityError(
            f"the states of {len(errors)} of the {len(probes)} samples that were tried failed their checks, a larger "
            f"share than validation.max_quarantined allows. Such as {errors[0].code}: "
            f"{without_quotes(errors[0].message)}"
        )


STAGE = Stage("validate", per="dataset", after="extract", spec=validate_spec, build=validate)
