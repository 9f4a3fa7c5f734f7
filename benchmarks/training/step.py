"""Time one forward and backward pass, beside the peers'. See docs/benchmarks.md.

Each case is TRAINER:SHAPE, and runs in a process of its own.

Weights are random. EAGLE-3 has 4 unroll steps, and its times are medians of 12. DSpark has five layers, five states,
the whole vocabulary and 2,048 blocks of seven drafts, and its times are medians of 5. SpecForge uses flex attention,
and speculators is compiled, with its head frozen. The peers hold the embedding on the GPU. Ours stays on the host, and
is looked up outside the timed pass. Short steps also depend on how fast the host launches kernels.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from shapes import DEVICE, Lengths, config_of, frozen_weights, new_trainer, random_sample

from draftmill.drafters.eagle3.batch import pack

OURS = ("bf16", "fp8", "bf16-sampled", "fp8-sampled")
TRAINERS = ("specforge", "speculators", *OURS)
WARM_UP, TIMED = 3, 12


def prepare(trainer: str, shape: str, options: argparse.Namespace) -> Callable[[Lengths], Callable[[], object]]:
    """Gives a function from a batch's lengths to a step."""
    if options.dspark:
        import dspark

        return dspark.prepare(trainer, shape, options)
    config = config_of(shape)
    if trainer in OURS:
        embedding, head = frozen_weights(config)
        ours = new_trainer(config, head, 100, fp8="fp8" in trainer, sampled_unroll="sampled" in trainer)

        def our_step(lengths: Lengths) -> Callable[[], object]:
            samples = [random_sample(config, lengths.prompt, lengths.tokens) for _ in range(lengths.samples)]
            batch = pack(samples, embedding, DEVICE)
            run = ours.step if options.optimizer else ours.compute_gradients
            return lambda: run([batch], len(batch.supervised))

        return our_step

    from peers import peer_loss

    supervised = torch.ones(options.samples, options.tokens, dtype=torch.bool, device=DEVICE)
    model, loss = peer_loss(trainer, config, supervised)

    def their_step(lengths: Lengths) -> Callable[[], object]:
        supervised.copy_(torch.arange(options.tokens) >= lengths.prompt)
        return lambda: (model.zero_grad(), loss().backward())

    return their_step


def timed(step: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        torch.cuda.synchronize()
        started = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def measure(case: str, options: argparse.Namespace) -> None:
    step_for = prepare(*case.split(":"), options)
    batches = [Lengths(options.samples, options.tokens, prompt) for prompt in options.prompts]
    if options.dspark:  # Short answers, of 128 anchors each, take the place of long prompts.
        batches[1:] = [Lengths(4 * options.samples, options.tokens // 4, options.tokens // 4 - 129)]
    first = timed(step_for(batches[0]), 1)
    torch.cuda.empty_cache()
    print(f"{case} is compiled, after {first:.0f} s", file=sys.stderr)
    print(flush=True)
    sys.stdin.read()  # Until it is this one's turn.
    for lengths in batches:
        step = step_for(lengths)
        timed(step, min(WARM_UP, options.repeats))
        torch.cuda.reset_peak_memory_stats()
        figures = {"ms": 1e3 * timed(step, options.repeats), "peak_gib": torch.cuda.max_memory_allocated() / 2**30}
        figures = {name: round(value, 1) for name, value in (figures | {"first_step_s": first}).items()}
        print(json.dumps({"case": case, **lengths._asdict(), **figures}), flush=True)
        if options.profile and lengths == batches[0]:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
                timed(step, 1)
            table = profile.key_averages().table("cuda_time_total", 45, max_name_column_width=110)
            (options.profile / f"{case.replace(':', '-')}.txt").write_text(table)
        del step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help=f"TRAINER is one of {', '.join(TRAINERS)}")
    parser.add_argument("--dspark", action="store_true", help="time DSpark, and not EAGLE-3")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--prompts", type=int, nargs="+", default=[512, 1536])
    parser.add_argument("--repeats", type=int, default=TIMED)
    parser.add_argument("--optimizer", action="store_true", help="include draftmill's, with its memory")
    parser.add_argument("--profile", type=Path, help="a folder for each case's time by kernel")
    parser.add_argument("--together", action="store_true", help="compile all at once, which needs memory for all")
    parser.add_argument("--wait", action="store_true", help="before timing, for other work to leave the card")
    parser.add_argument("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only:
        return measure(options.only, options)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    codes = []
    for cases in [options.cases] if options.together else [[case] for case in options.cases]:
        children = [subprocess.Popen([sys.executable, *sys.argv, f"--only={case}"], **pipes) for case in cases]
        for child in children:
            while child.stdout.readline().strip():
                pass
        if options.wait:
            print("All are compiled. Close standard input once the card is idle.", flush=True)
            sys.stdin.read()
        for child in children:
            print(child.communicate()[0], end="", flush=True)
            codes.append(child.returncode)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    sys.exit(any(codes))


if __name__ == "__main__":
    main()
