"""Every drafter of a run beside plain decoding on SGLang, and a test of the fitted costs. See docs/benchmarks.md."""

import argparse
import shlex
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from operator import itemgetter
from typing import Any

import httpx
from quality_store import LARGE_RECIPE, StoredRun, parser_with_overrides

import draftmill
from draftmill.data.sources import StoredStates
from draftmill.drafters.stored import family_and_config
from draftmill.engines import GenerationRequest, Sampling
from draftmill.engines.registry import SGLANG
from draftmill.engines.sglang.command import model_flags
from draftmill.engines.sglang.engine import SGLangEngine
from draftmill.engines.sglang.launcher import LaunchedServer
from draftmill.evaluation.held_out import choose_prompts
from draftmill.evaluation.recommendation import ranked_options
from draftmill.evaluation.serving_gate import served_tau
from draftmill.evaluation.step_costs import Shape
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.target import Target

PLAIN = "plain"
SHAPED = "eagle3"
"""The drafter whose shapes are fitted and predicted."""
TURNS = 8
"""With fewer prompts for each request in flight, the last long answers would set the rate."""
Measured = dict[str, Any]


def measure(url: str, target: Target, requests: Sequence[GenerationRequest], concurrency: int) -> Measured:
    engine = SGLangEngine(target, EngineSettings(kind="sglang", urls=[url], concurrency=concurrency))
    with ExitStack() as stack:
        stack.callback(engine.release)
        warm_up = [replace(request, max_new_tokens=16) for request in requests[:concurrency]]
        list(engine.generate([warm_up], Sampling(), logprobs=False))
        # Or the prefix cache, and the n-gram drafter's trie, would know these prompts.
        httpx.post(f"{url}/flush_cache", trust_env=False, timeout=60).raise_for_status()
        started = time.perf_counter()
        answers = list(engine.generate([requests], Sampling(), logprobs=False))
        seconds = time.perf_counter() - started
    tau = served_tau({answer.sample_id: answer for answer in answers}) or 1  # Plain decoding verifies nothing.
    return {"tau": tau, "tokens_per_second": sum(len(answer.output_ids) for answer in answers) / seconds}


def measure_in_turns(
    servers: Mapping[Any, LaunchedServer],
    target: Target,
    requests: Mapping[int, Sequence[GenerationRequest]],
    rounds: int,
) -> dict[Any, dict[int, Measured]]:
    """Gives each server's median round. They take turns, since the host's speed drifts, and the others idle."""
    runs = defaultdict(list)
    for _, key, concurrency in product(range(rounds), servers, requests):
        runs[key, concurrency].append(run := measure(servers[key].url, target, requests[concurrency], concurrency))
        print(key, concurrency, run, flush=True)
    speed = itemgetter("tokens_per_second")
    return {key: {each: sorted(runs[key, each], key=speed)[rounds // 2] for each in requests} for key in servers}


def show_table(measured: Mapping[Any, Mapping[int, Measured]], names: Sequence[str]) -> None:
    print("| Drafter | Requests | τ | Tokens a second | Speed-up |\n|---|---|---|---|---|")
    for concurrency, plain in measured[PLAIN].items():
        for name in names:
            tau, speed = measured[name][concurrency].values()
            print(f"| {name} | {concurrency} | {tau:.2f} | {speed:,.0f} | {speed / plain['tokens_per_second']:.2f} |")


def show_predictions(
    run: StoredRun, results: Measured, measured: Mapping[Any, Mapping[int, Measured]], options: argparse.Namespace
) -> None:
    """Fits the costs as a run does, to the evaluated chain and `--fit`, and compares its estimates for `--predict`."""
    name = run.drafter.name
    for concurrency, plain in measured[PLAIN].items():
        shapes = [
            dict(zip(("steps", "topk", "draft_tokens"), shape, strict=True)) | measured[shape][concurrency]
            for shape in options.fit
        ]
        served = measured[name][concurrency] | {"concurrency": concurrency, "shapes": shapes}
        served["tokens_per_second_without_drafter"] = plain["tokens_per_second"]
        for option in ranked_options({name: results | {"served": served}}, run.recipe.evaluation):
            if (shape := (option.steps, option.topk, option.draft_tokens)) in options.predict:
                actual = measured[shape][concurrency]["tokens_per_second"] / plain["tokens_per_second"]
                figures = f"predicted {option.speed_up:.2f}, served {actual:.2f} ({option.speed_up / actual - 1:+.0%})"
                print(f"{name} {shape}, {concurrency} at a time: {figures}")


def parse_shape(text: str) -> Shape:
    steps, topk, draft_tokens = map(int, text.split(","))
    return steps, topk, draft_tokens


def main() -> None:
    parser = parser_with_overrides(__doc__, LARGE_RECIPE)
    parser.add_argument("python", help="of SGLang's environment")
    parser.add_argument("--args", default="", help="more flags for every server")
    parser.add_argument("--samples", type=int, default=32, help=f"or {TURNS} times the concurrency, if that is more")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    for flag in ("--fit", "--predict"):
        parser.add_argument(flag, type=parse_shape, nargs="+", default=[], metavar="STEPS,TOPK,TOKENS")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument("--together", type=int, default=1, help="servers that start side by side on the same GPUs")
    options = parser.parse_args()

    result = draftmill.evaluate(draftmill.load_recipe(options.recipe, options.overrides))
    run = StoredRun(options.overrides, options.recipe, SHAPED)
    target = run.target
    commands: dict[Any, str] = {PLAIN: SGLANG.plain_command(target), **result.serve_commands}
    family, config = family_and_config(run.train())
    ranked = ranked_options({SHAPED: result.evaluation[SHAPED]}, run.recipe.evaluation)
    swept = {(option.steps, option.topk, option.draft_tokens): option for option in ranked if not option.sampled}
    for shape in (*options.fit, *options.predict):
        if shape not in swept:
            parser.error(f"the sweep has no shape {shape}; it has {sorted(swept)}")
        speculation = swept[shape].applied_to(family.speculation(config, result.drafters[SHAPED], shape[0]))
        commands[shape] = SGLANG.command(target, speculation)
    launch, requests = LaunchSettings(python=options.python, args=options.args), {}
    for concurrency in options.concurrency:
        count = max(options.samples, TURNS * concurrency)
        prompts = choose_prompts(run.corpus, run.sides()[2], target, count, StoredStates())
        requests[concurrency] = [each.request for each in prompts]

    measured: dict[Any, dict[int, Measured]] = {}
    keys = list(commands)
    for start in range(0, len(keys), options.together):
        with ExitStack() as stack, ThreadPoolExecutor(options.together) as threads:
            servers = {}
            for key in keys[start : start + options.together]:
                flags = shlex.split(commands[key])[3 + len(model_flags(target)) :]
                servers[key] = LaunchedServer(target, launch, flags, None)
                stack.callback(servers[key].stop)
            list(threads.map(LaunchedServer.ensure_running, servers.values()))
            measured |= measure_in_turns(servers, target, requests, options.rounds)
    show_table(measured, [PLAIN, *result.serve_commands])
    show_predictions(run, result.evaluation[SHAPED], measured, options)


if __name__ == "__main__":
    main()
