"""The defaults on the standard run: τ, τ in long contexts, speculators, and served speed. See docs/benchmarks.md."""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from heavy_target import save_heavy
from long_contexts import ask_in_long_contexts
from quality_store import StoredRun, build, parser_with_overrides
from side_by_side import JOBS, in_a_worker, train_and_evaluate, trainers, validation_tau

from draftmill.drafters.stored import load_exported
from draftmill.engines import Engine, GenerationRequest, Sampling
from draftmill.engines.registry import SGLANG, make_engine
from draftmill.engines.serving import ServerEngine
from draftmill.engines.timing import served_tau, time_server
from draftmill.errors import EngineError
from draftmill.evaluation.divergence import compare_with_plain, describe_outputs
from draftmill.evaluation.replay import choose_prompts, replayed, states_of
from draftmill.evaluation.servers import ServedDrafter, Servers
from draftmill.evaluation.serving_gate import replayed_sampling
from draftmill.evaluation.speeds import describe_shape, requests
from draftmill.planning.preflight import check_recipe
from draftmill.recipe import EngineSettings, LaunchSettings, load_recipe
from draftmill.runtime.devices import default_device, release_memory
from draftmill.samples.sources import StoredStates, read_copies
from draftmill.stages.bench import Contender
from draftmill.stages.step import Node, chain_of
from draftmill.stages.workspace import Workspace
from draftmill.store import Artifact
from draftmill.store.states import SampleStates, with_layers

RECIPE = Path(__file__).with_name("standard.yaml")
_SHARED = "--mem-fraction-static 0.98 --chunked-prefill-size 4096"
GENERATION_ARGS = (
    f"{_SHARED} --max-total-tokens 100000 --max-running-requests 256 --cuda-graph-bs-decode 1 8 32 64 128 192 256 "
    "--cuda-graph-bs-prefill 64 128 256 512"
)
SERVING_ARGS = (
    f"{_SHARED} --max-total-tokens 14000 --max-running-requests 32 --cuda-graph-bs-decode 1 8 16 24 30 32 "
    "--cuda-graph-bs-prefill 64 128 256 512 --sleep-on-idle"
)
"""With so small a cache, all of a target's servers fit on one card."""
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:4.0f} s] {text}", flush=True)


def check_recipe_in(recipe: Path, overrides: Sequence[str]) -> None:
    check_recipe(load_recipe(recipe, overrides))


def time_extraction(workspace: Workspace, threads: ThreadPoolExecutor) -> str:
    """Times the stage, and then the same server reading the same samples with no capture."""
    started = time.perf_counter()
    made = threads.map(lambda name: chain_of(name, build(workspace, Node("extract", name))), workspace.recipe.weights)
    datasets = list(made)
    extracting = time.perf_counter() - started
    if any(data.states.cached for data in datasets):
        return "The states were stored already"
    samples = (sample for data in datasets for sample in data.samples())
    reads = [GenerationRequest(s.sample_id, np.append(s.prompt_ids, s.output_ids[:-1]), 1) for s in samples]
    workspace.engine.forget()
    started = time.perf_counter()
    list(workspace.engine.generate([reads], Sampling(), logprobs=False))
    reading = time.perf_counter() - started
    return (
        f"Extraction took {extracting:.1f} s, at {reading / extracting:.0%} of plain prefill's rate ({reading:.1f} s)"
    )


def train_ours(recipe: Path, overrides: Sequence[str], name: str, seed: int) -> tuple[str, dict[str, Any]]:
    """The drafters are served afterwards, all in one go."""
    keys = [*overrides, f"training.seed={seed}"]
    if seed or name != "eagle3":  # The sweep only chooses the tree that is served.
        keys.append("evaluation.sweep_samples=0")
    exported, results = train_and_evaluate(recipe, keys, name)
    say(f"{name}, seed {seed}: τ {results['tau']:.3f}; {results['validation']}")
    return exported, results


def train_speculators(recipe: Path, overrides: Sequence[str], rate: float, epochs: int) -> dict[str, float]:
    from against_speculators import train_and_score

    keys = [f"training.epochs={epochs}", "training.batch_tokens=2048", "training.draft_vocab_size=8192"]
    taus = train_and_score(StoredRun([*overrides, *keys], recipe, "eagle3"), rate)
    say(f"speculators at {rate:g} for {epochs} epochs: {taus}")
    return taus


def tau_in_long_contexts(run: StoredRun, exported: Artifact, long: Sequence[SampleStates]) -> tuple[float, float]:
    """Gives τ on those questions without their long contexts, and with them."""
    family, captured = run.drafter.family, run.sample_set.datasets[0].layers
    drafter = family.drafter(load_exported(family, exported, run.target), run.target, default_device())
    asked = {states.sample_id for states in long}
    short = read_copies(StoredStates(), [sample for sample in run.sides()[2] if sample.sample_id in asked])
    length = family.draft_length(run.drafter.config)
    own_layers = (with_layers(states, captured, run.drafter.layers) for states in long)
    return replayed(drafter, short, length).tau or 0, replayed(drafter, own_layers, length).tau or 0


def time_servers(
    title: str, servers: Servers, engines: dict[ServedDrafter | None, Future[Any]], names: dict[ServedDrafter, str]
) -> list[str]:
    """Times servers that were started side by side, one at a time, while the others idle."""
    plain = time_server(engines[None].result(), servers.workload, "plain", is_plain=True)
    rows = [f"| {title} | None | " + " | ".join(f"{t.tokens_per_second:,.0f} tokens/s" for t in plain.timings) + " | |"]
    say(rows[0])
    for way, name in names.items():
        try:
            served = time_server(engines[way].result(), servers.workload, name, is_plain=False)
        except EngineError as error:
            say(f"{title}, {name}: {error}")
            continue
        cells = [
            f"{own.tokens_per_second / alone.tokens_per_second:.2f}x (τ {own.tau:.2f})"
            for own, alone in zip(served.timings, plain.timings, strict=True)
        ]
        outputs = describe_outputs(compare_with_plain(served.greedy, plain.greedy))
        rows.append(f"| {title} | {name} | {' | '.join(cells)} | {outputs} |")
        say(rows[-1])
    return rows


def ways_of(contenders: Sequence[Contender]) -> dict[ServedDrafter, str]:
    """Takes EAGLE-3's chain and its large tree, and a block drafter's whole block. More would not fit on one card."""
    return {
        ServedDrafter(contender.files, speculation): f"{contender.name}, {describe_shape(speculation)}"
        for contender in contenders
        for speculation in contender.speculations[: 2 if contender.name == "eagle3" else 1]
    }


def check_sampling(run: StoredRun, way: ServedDrafter, engine: ServerEngine, extractor: Engine, count: int) -> str:
    """Serves held-out prompts at temperature 1, and replays the very same answers."""
    target, family, sampling = run.target, run.drafter.family, Sampling(1)
    prompts = choose_prompts(run.sample_set, run.sides()[2], target, count, StoredStates())
    answers = list(engine.generate([[prompt.request for prompt in prompts]], sampling, logprobs=False))
    states = states_of(prompts, {a.sample_id: a.output_ids for a in answers}, extractor, run.drafter.layers)
    drafter = family.drafter(load_exported(family, way.files, target), target, default_device())
    draws = SGLANG.samples_drafts(way.speculation, LaunchSettings())
    offline = replayed_sampling(drafter, states, way.speculation.draft_length, sampling, target, draws=draws)
    return f"{run.drafter.name} at temperature 1: τ {served_tau(answers):.3f} served, {offline.tau:.3f} replayed"


def parse_with_engine(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options of the server that generates, and puts that engine first among the overrides."""
    parser.add_argument("python", help="of SGLang's environment")
    parser.add_argument("--generation-args", default=GENERATION_ARGS)
    options = parser.parse_args()
    launch = {"python": options.python, "args": options.generation_args}
    options.overrides.insert(0, f"engine={json.dumps({'kind': 'sglang', 'launch': launch})}")
    return options


def parse_options() -> argparse.Namespace:
    parser = parser_with_overrides(__doc__, RECIPE)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--speculators", nargs="*", default=["1.5e-3,5", "7e-4,3"], metavar="RATE,EPOCHS")
    parser.add_argument("--questions", type=int, default=90, help="that are asked again in long contexts")
    parser.add_argument("--sampled", type=int, default=48, help="prompts that are served at temperature 1")
    parser.add_argument("--contexts", type=int, nargs="+", default=[4100, 5600, 7200])
    parser.add_argument("--earlier-answers", choices=["target", "source"], default="target", help="in those contexts")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 30])
    parser.add_argument("--targets", nargs="*", choices=["heavy", "plain"], default=["heavy", "plain"])
    parser.add_argument("--serving-args", default=SERVING_ARGS)
    parser.add_argument("--jobs", type=int, default=JOBS, help="trainings side by side")
    return parse_with_engine(parser)


def main(options: argparse.Namespace, heavy_folder: Path, stack: ExitStack) -> None:
    workspace = check_recipe(load_recipe(options.recipe, options.overrides))
    recipe, target, store = workspace.recipe, workspace.target, workspace.store
    stack.callback(workspace.engine.release)
    threads = stack.enter_context(ThreadPoolExecutor(16))
    processes = stack.enter_context(trainers(options.jobs))
    heavy = threads.submit(save_heavy, target, heavy_folder) if "heavy" in options.targets else None
    for _ in range(options.jobs):  # They import torch while the target answers.
        processes.submit(check_recipe_in, options.recipe, options.overrides)
    workspace.engine.connect()
    say("The server has started")
    list(threads.map(lambda name: build(workspace, Node("generate", name)), recipe.weights))
    say(time_extraction(workspace, threads))
    datasets = list(threads.map(lambda name: chain_of(name, build(workspace, Node("validate", name))), recipe.weights))
    say(f"The answers have {workspace.sample_set_of(datasets).output_tokens:,} tokens")

    given = options.recipe, options.overrides
    ours = {
        (name, seed): processes.submit(in_a_worker, train_ours, *given, name, seed)
        for seed in range(options.seeds)
        for name in reversed(workspace.drafters)  # The block drafter takes longest.
    }
    peers = {
        (rate, epochs): processes.submit(in_a_worker, train_speculators, *given, float(rate), int(epochs))
        for rate, epochs in (each.split(",") for each in options.speculators)
    }
    runs = {name: StoredRun(options.overrides, options.recipe, name) for name in workspace.drafters}
    held_out = sorted(runs["eagle3"].sides()[2], key=lambda sample: sample.sample_id)
    asked = list(read_copies(StoredStates(), held_out[: options.questions]))
    prompts = [data.prompts for data in datasets]
    long = ask_in_long_contexts(workspace, prompts, asked, options.contexts, options.earlier_answers)
    workspace.engine.release()
    lengths = [states.prompt_length for states in long["new answers"]]
    say(f"{len(lengths)} of {len(asked)} answers after {min(lengths):,} to {max(lengths):,} tokens don't loop")

    rows, contenders = [], []
    for name, run in runs.items():
        exported, results = store.open(ours[name, 0].result()[0]), ours[name, 0].result()[1]
        contenders.append(Contender.of_export(name, store, exported, results, recipe.evaluation))
        say(f"{name} chose {results['chosen']}")
        for answers in long:
            short_tau, long_tau = tau_in_long_contexts(run, exported, long[answers])
            rows.append(f"{name}: τ {long_tau:.3f} on {answers} in long contexts, and {short_tau:.3f} without those")
            say(rows[-1])
    long.clear()
    release_memory()

    launch = LaunchSettings(python=options.python, args=options.serving_args)
    settings = recipe.engine.model_copy(update={"launch": launch})
    workload, ways = workspace.servers(datasets, options.concurrency).workload, ways_of(contenders)
    busy, servers, engines = {*ours.values(), *peers.values()}, {}, {}
    for title in options.targets:
        if title == "heavy" and heavy:
            heavy.result()
        own = replace(target, model=str(heavy_folder)) if title == "heavy" else target
        servers[title] = Servers(own, settings, workload)
        engines[title] = {way: threads.submit(servers[title].start, way, stack) for way in (None, *ways)}
        while len(busy) > 1:  # The next target's servers need the memory of the trainings.
            busy = wait(busy, return_when=FIRST_COMPLETED).not_done
    wait([*busy, *(engine for started in engines.values() for engine in started.values())])
    processes.shutdown()
    say("The servers have started, and the card is idle")
    served = [row for title in options.targets for row in time_servers(title, servers[title], engines[title], ways)]

    extractor = make_engine(target, EngineSettings(), None)
    for way, label in ways.items() if "plain" in engines else ():
        if way.speculation.topk == 1:
            engine = engines["plain"][way].result()
            rows.append(check_sampling(runs[label.partition(",")[0]], way, engine, extractor, options.sampled))
            say(rows[-1])

    print("\n| Drafter | Validation τ | Held-out τ | Mean |\n|---|---|---|---|")
    for name in runs:
        seeds = [ours[name, seed].result()[1] for seed in range(options.seeds)]
        validation = [validation_tau(each) for each in seeds]
        taus = [each["tau"] for each in seeds]
        print(f"| {name} | {listed(validation)} | {listed(taus)} | {mean(taus):.3f} |")
    for (rate, epochs), peer in peers.items():
        in_validation, tau = peer.result().values()
        print(f"| speculators, at {rate} for {epochs} epochs | {in_validation:.3f} | {tau:.3f} | |")
    loads = " | ".join(map(requests, workload.loads))
    print("", *rows, "", f"| Target | Drafter | {loads} | Outputs |", *served, sep="\n")


def listed(taus: Sequence[float]) -> str:
    return ", ".join(f"{tau:.3f}" for tau in taus)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, ExitStack() as resources:
        main(parse_options(), Path(folder), resources)
