"""Drafters served beside plain decoding. Like the report, this follows the graph, and describes several artifacts."""

import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from draftmill.drafters.stored import engine_of, family_and_config
from draftmill.engines.registry import SERVING_BACKENDS
from draftmill.engines.serving import (
    BLOCK_ALGORITHMS,
    MTP_ALGORITHM,
    DraftShape,
    ServingBackend,
    Speculation,
    ngram_speculation,
)
from draftmill.engines.timing import Served
from draftmill.errors import EngineError, first_line
from draftmill.evaluation.comparison import MEASURING_STAGES, collect_results
from draftmill.evaluation.divergence import changes_output, compare_with_plain, describe_outputs
from draftmill.evaluation.recommendation import Advisor
from draftmill.evaluation.results import DrafterResults, Evaluation, OutputCheck, SweptShape, results_in
from draftmill.evaluation.servers import ServedDrafter, Servers
from draftmill.evaluation.speeds import (
    STAGE,
    Flags,
    Gain,
    ServedShape,
    Speeds,
    describe_shape,
    speeds_of,
    stored_speeds,
)
from draftmill.recipe import EvaluationSettings
from draftmill.registry import MTP, NGRAM
from draftmill.runtime.gpus import list_gpus
from draftmill.stages.step import Node
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact, ArtifactWriter, Spec, Store
from draftmill.store.artifact import RESULTS_FILE
from draftmill.target.mtp import has_mtp_head

logger = logging.getLogger(__name__)

STAGE_VERSION = 1
_TREES = (DraftShape(steps=5, topk=4, draft_tokens=16), DraftShape(steps=3, topk=2, draft_tokens=8))
"""Steps, top-k and draft tokens, for a drafter that has no sweep."""
_NEARLY = 0.97
"""A smaller draft that reaches this share of a larger one's τ is served in its place."""


@dataclass(frozen=True)
class Contender:
    """A drafter, with the ways to serve it. The first is the one that was evaluated."""

    name: str
    source: str
    files: Artifact | Path | None
    speculations: Sequence[Speculation]

    @classmethod
    def of_export(
        cls, name: str, store: Store, exported: Artifact, results: DrafterResults | None, settings: EvaluationSettings
    ) -> Self:
        """`results` are those of its evaluation, if it has one."""
        family, config = family_and_config(store.open(exported.manifest.spec.link_to("train").path))
        length = settings.for_drafter(family.draft_length(config)).draft_length
        sweep = results.get("sweep") if results else None
        backend = SERVING_BACKENDS[engine_of(exported)]
        shapes = worth_serving(backend, family.speculation(config, "", length), sweep["shapes"] if sweep else ())
        return cls(name, exported.path, exported, shapes[: 1 + settings.served_shapes])

    @classmethod
    def of_ngram(cls, made: Artifact) -> Self:
        corpus_tokens = made.manifest.spec.settings["corpus_tokens"]
        speculation = ngram_speculation(results_in(made)["settings"], "", corpus_tokens)
        return cls(NGRAM, made.path, made, [speculation])


def mtp_contenders(workspace: Workspace) -> list[Contender]:
    """Lists the target's own head, if it has one. It was trained for one token, so a shorter draft may be faster."""
    if not has_mtp_head(workspace.target):
        return []
    settings = workspace.recipe.evaluation
    lengths = list(dict.fromkeys([settings.draft_length, 1, 2, 3]))[: 1 + settings.served_shapes]
    return [Contender(MTP, MTP, None, [Speculation(MTP_ALGORITHM, "", length) for length in lengths])]


def count_servers(workspace: Workspace) -> int:
    """Counts those that a run ends with: the target alone, and each shape of each drafter."""
    recipe = workspace.recipe
    count = 1 + (NGRAM in recipe.drafters) + sum(len(each.speculations) for each in mtp_contenders(workspace))
    for drafter in (workspace.drafters[each.name] for each in recipe.trained_drafters):
        length = recipe.evaluation.for_drafter(drafter.family.draft_length(drafter.config)).draft_length
        shapes = worth_serving(
            SERVING_BACKENDS[recipe.served_on], drafter.family.speculation(drafter.config, "", length), ()
        )
        count += min(len(shapes), 1 + recipe.evaluation.served_shapes)
    return count


def contenders_among(workspace: Workspace, made: Mapping[Node, Artifact]) -> list[Contender]:
    """Lists the evaluated drafters of a run, its n-gram drafter, and the target's own head."""
    store = workspace.store
    settings = workspace.recipe.evaluation
    evaluation = _evaluation_in(made)
    own = [
        Contender.of_ngram(made[Node("ngram", drafter=name)])
        if name == NGRAM
        else Contender.of_export(name, store, made[Node("export", drafter=name)], results, settings)
        for name, results in evaluation.items()
    ]
    return [*own, *mtp_contenders(workspace)]


def advisor_for(workspace: Workspace, made: Mapping[Node, Artifact]) -> Advisor:
    """Gathers what is known of a run's drafters: their evaluations, and the newest measurement of their speed."""
    evaluation = _evaluation_in(made)
    names = {each.path: str(node.drafter) for node, each in made.items() if node.stage in ("export", "ngram")}
    names = {path: name for path, name in names.items() if name in evaluation}
    recipe = workspace.recipe
    target = workspace.target
    takes_trees = SERVING_BACKENDS[recipe.served_on].verifies_trees(target)
    if not names:
        return Advisor(evaluation, recipe.evaluation, None, takes_trees)
    measured = [each for each in stored_speeds(workspace.store) if each.engine == recipe.served_on]
    speeds = speeds_of(measured, target.revision, names | {MTP: MTP})
    return Advisor(evaluation, recipe.evaluation, speeds, takes_trees, has_mtp_head(target))


def _evaluation_in(made: Mapping[Node, Artifact]) -> Evaluation:
    return collect_results({str(node.drafter): each for node, each in made.items() if node.stage in MEASURING_STAGES})


def worth_serving(backend: ServingBackend, chain: Speculation, swept: Sequence[SweptShape]) -> list[Speculation]:
    """Lists the evaluated chain, and then the shapes that are likeliest to be faster at some load.

    Each takes a start of the server. An idle GPU verifies a large draft at little cost, and a busy one a short draft.
    """
    half = replace(chain, draft_length=max(1, chain.draft_length // 2))
    if chain.algorithm in BLOCK_ALGORITHMS:
        return list(dict.fromkeys([chain, half]))
    large, small = (chain.with_shape(_smallest_good_tree(swept, usual)) for usual in _TREES)
    # SGLang's adaptive chains start from a length in its own table.
    adaptive = replace(chain, draft_length=3, adaptive=True)
    sampled = [replace(chain, sampled=True)] if any(shape["sampled"] for shape in swept) else []
    longer = replace(chain, draft_length=chain.draft_length + 2)
    shapes = dict.fromkeys([chain, large, *sampled, adaptive, small, half, longer])
    return [each for each in shapes if backend.draft_flags(each)]


def _smallest_good_tree(swept: Sequence[SweptShape], usual: DraftShape) -> DraftShape:
    trees = [shape for shape in swept if shape["topk"] > 1 and shape["draft_tokens"] <= usual.draft_tokens]
    if not trees:
        return usual
    good = (shape for shape in trees if shape["tau"] >= _NEARLY * max(each["tau"] for each in trees))
    best = min(good, key=lambda shape: (shape["steps"], shape["draft_tokens"], -shape["tau"]))
    return DraftShape(best["steps"], best["topk"], best["draft_tokens"])


def bench_spec(servers: Servers, contenders: Sequence[Contender], asked_at: str | None = None) -> Spec:
    """A run reuses its measurement. One that a user asks for has the time in its fingerprint, and so is made anew."""
    return Spec(
        stage=STAGE,
        stage_version=STAGE_VERSION,
        settings={
            **servers.identity,
            "served": [[each.source, list(map(asdict, each.speculations))] for each in contenders],
            "asked_at": asked_at,
        },
        upstream=tuple(each.files.link() for each in contenders if isinstance(each.files, Artifact)),
    )


def bench(store: Store, servers: Servers, contenders: Sequence[Contender], asked_at: str | None = None) -> Artifact:
    def build(writer: ArtifactWriter) -> Artifact:
        plain = servers.serve(None, "the target alone")
        served = _serve_in_time(servers, contenders, plain)
        for shape in served:
            shape.timings = [timing for timing in shape.timings if timing.concurrency in servers.loads]
        speeds = Speeds(
            revision=servers.target.revision,
            engine=servers.backend.program.kind,
            temperature=servers.workload.sampling.temperature,
            gpus=[gpu.name for gpu in list_gpus()],
            plain=[plain.at(load) for load in servers.loads],
            plain_flags=_flags(servers, None),
            served=served,
        )
        results = speeds.model_dump(mode="json")
        data = json.dumps(results, indent=2).encode()
        shard = writer.commit(RESULTS_FILE, writer.spec.upstream_content, data, suffix=None, rows=0)
        return writer.finish([shard], rows=len(speeds.served), stats={STAGE: results})

    return store.obtain(bench_spec(servers, contenders, asked_at), build)


def _serve_in_time(servers: Servers, contenders: Sequence[Contender], plain: Served) -> list[ServedShape]:
    """Serves every drafter as it was evaluated, and then its other shapes, for as long as a budget has time."""
    served = [[serve_beside_plain(servers, each, each.speculations[0], plain)] for each in contenders]
    for contender, own in zip(contenders, served, strict=True):
        for speculation in contender.speculations[1:]:
            has_time = servers.has_time_for_another
            shape = serve_beside_plain(servers, contender, speculation, plain, is_optional=True) if has_time else None
            if shape and (shape.fault or len(shape.timings) == len(servers.loads)):
                own.append(shape)
            else:
                logger.info("The budget has no time to serve %s with %s", contender.name, describe_shape(speculation))
    return [shape for own in served for shape in own]


def serve_beside_plain(
    servers: Servers, contender: Contender, speculation: Speculation, plain: Served, *, is_optional: bool = False
) -> ServedShape:
    drafter = ServedDrafter(contender.files, speculation)
    flags = _flags(servers, drafter)
    shape = ServedShape(drafter=contender.name, source=contender.source, speculation=speculation, flags=flags)
    try:
        if not servers.backend.can_draft(servers.target, speculation):
            raise EngineError(f"{servers.backend.title} can't verify a tree for this target")
        served = servers.serve(drafter, shape.title, is_optional=is_optional)
    except EngineError as error:
        shape.fault = first_line(error)
    else:
        shape.outputs = compare_with_plain(served.greedy, plain.greedy)
        shape.fault = _why_unsound(served, shape.outputs)
    if shape.fault:
        logger.warning("%s is left out: %s", shape.title, shape.fault)
    else:
        shape.timings = [
            Gain(**own.model_dump(), speed_up=own.tokens_per_second / plain.at(own.concurrency).tokens_per_second)
            for own in served.timings
            if own.concurrency in servers.loads
        ]
    return shape


def _why_unsound(served: Served, outputs: OutputCheck) -> str | None:
    if changes_output(outputs):
        return f"it changes the target's output: {describe_outputs(outputs)}"
    if served.ignores_temperature:
        return "the server decodes greedily with it, whatever the temperature"
    return None


def _flags(servers: Servers, drafter: ServedDrafter | None) -> Flags:
    launch = servers.launch_for(drafter)
    return Flags(tp=launch.tp, args=launch.args)
