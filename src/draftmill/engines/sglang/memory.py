"""Fitting a launched SGLang to the cards: its memory fraction, and how many requests run at once.

SGLang gives a fraction of each card to the weights and the KV cache, and the rest to activations and CUDA graphs.
Its own choice (`srt/arg_groups/memory_hook.py`) does not look at the weights, so it can be less than they take.
"""

import argparse
import math
from collections.abc import Sequence

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.server.host import gpus_after_trainer
from draftmill.engines.server.memory import (
    LOADED_SIZE,
    MIB,
    TYPICAL_TOKENS,
    Budget,
    cache_bytes_per_token,
    concurrency_for,
    loaded_bytes,
    smallest_card,
    value_bytes,
)
from draftmill.engines.sglang.command import PROGRAM
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import value_of
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.gpus import Gpu
from draftmill.target import Target

_LEAST_VISION_FACTOR = 0.76
"""SGLang scales its fraction by up to this for a model that sees. We send no pictures."""
_CAPTURE_BYTES = 1024 * MIB
_SMALL_CHUNK = 2048
# With one of these, the weights don't take what the files say.
_BEYOND_THE_ARITHMETIC = ("--cpu-offload-gb", "--offload-", "--nnodes", "--device", "--pp", "--pipeline-parallel-size")


def beside_trainer(launch: LaunchSettings, target: Target, trainer_gpus: int) -> tuple[str, ...]:
    """Gives the flags that leave room for a trainer on this host's first GPUs."""
    if value_of(launch.args, "--base-gpu-id", "--mem-fraction-static"):
        return ()
    own = gpus_after_trainer(PROGRAM, launch, target, trainer_gpus)
    return ("--base-gpu-id", str(own.start)) if own else ("--mem-fraction-static", "0.5")


def fit_to_gpus(settings: EngineSettings, target: Target, weight_bytes: int, gpus: Sequence[Gpu]) -> MemoryFit | None:
    """Chooses what the recipe leaves open, or gives None if this host's cards say nothing about it.

    Raises an EngineError if the server could not start on them.
    """
    launch = settings.launch
    if launch is None or not gpus or any(word.startswith(_BEYOND_THE_ARITHMETIC) for word in launch.args):
        return None
    given = _given_flags(launch)
    if given.quantization and not target.quantization:
        return None
    cards = gpus[given.base_gpu_id :: given.gpu_id_step]
    total = smallest_card(cards, launch.tp, PROGRAM.title)
    if not total:
        return None
    share = _weight_bytes_on_a_card(target, weight_bytes, launch.tp, given)
    per_token = cache_bytes_per_token(
        target.shape, launch.tp, given.dtype, given.kv_cache_dtype, max(1, given.attn_dp_size)
    )
    budget = Budget(total, LOADED_SIZE * share, max(1, per_token // max(1, given.dcp_size)))
    tokens_each = min(TYPICAL_TOKENS, target.shape.context_length)
    wanted = budget.fraction_for(settings.concurrency * tokens_each)

    flags: dict[str, object] = {}
    chunk, graph_batch = _usual_sizes(total, launch.tp)
    chunk = given.chunked_prefill_size or chunk
    usual = round(1 - reserved_bytes(total, launch.tp, chunk, graph_batch, has_floor=True) / total, 3)
    fraction = given.mem_fraction_static or usual
    if not given.mem_fraction_static and wanted > usual:
        # Smaller prefill batches, and graphs only for the requests that will run, leave more to the cache.
        chunk = given.chunked_prefill_size or _SMALL_CHUNK
        graph_batch = given.max_running_requests or settings.concurrency
        most = 1 - (reserved_bytes(total, launch.tp, chunk, graph_batch, has_floor=False) + _CAPTURE_BYTES) / total
        raised = min(math.ceil(100 * wanted), math.floor(100 * most)) / 100
        if raised > usual:
            fraction = raised
            flags = {"chunked_prefill_size": chunk, "max_running_requests": graph_batch}
    if wanted > _LEAST_VISION_FACTOR * usual:
        flags["mem_fraction_static"] = fraction
    if target.shape.mla and cards[0].compute_capability.startswith("12."):
        flags["attention_backend"] = "flashinfer"  # RTX Blackwell cards lack the kernels of the default for MLA.

    if share >= budget.bytes_at(fraction):
        raise EngineError(_too_little(budget, fraction, given.mem_fraction_static, launch, cards[0]))
    cache_tokens = budget.cache_tokens(fraction)
    concurrency = concurrency_for(settings, target.shape, cache_tokens)
    if "max_running_requests" in flags:
        flags["max_running_requests"] = concurrency
    unset = {name: value for name, value in flags.items() if getattr(given, name) is None}
    words = tuple(word for name, value in unset.items() for word in (f"--{name.replace('_', '-')}", str(value)))
    return MemoryFit(words, concurrency, fraction, round(budget.weights), cache_tokens)


def reserved_bytes(total: int, tp: int, chunk: int, graph_batch: int, *, has_floor: bool) -> int:
    """SGLang's estimate of what activations and CUDA graphs take, for an MLA target, which needs the most."""
    mebibytes = 512 + 1.5 * max(chunk, _SMALL_CHUNK) + 128 * tp + 2 * graph_batch + 1536
    return round(MIB * (max(mebibytes, 10 * 1024) if has_floor and total > 60 * 1024 * MIB else mebibytes))


def _usual_sizes(total: int, tp: int) -> tuple[int, int]:
    """Gives SGLang's own prefill chunk and largest graph for a card of this size."""
    gibibytes = total / (1024 * MIB)
    if gibibytes < 20:
        return 2048, 8
    if gibibytes < 60:
        return 4096, 128 if tp < 4 else 160
    return (8192, 256 if tp < 4 else 512) if gibibytes < 160 else (16384, 512)


def _weight_bytes_on_a_card(target: Target, weight_bytes: int, tp: int, given: argparse.Namespace) -> float:
    """With data-parallel attention, each group of cards holds all of the attention's weights."""
    shape = target.shape
    attention = value_bytes(given.dtype) * shape.num_layers * 2 * shape.hidden_size * shape.num_heads * shape.head_dim
    copies: int = given.attn_dp_size
    return (loaded_bytes(target, weight_bytes, given.dtype) + (copies - 1) * attention) / tp


def _given_flags(launch: LaunchSettings) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--mem-fraction-static", type=float)
    parser.add_argument("--chunked-prefill-size", type=int)
    parser.add_argument("--max-running-requests", type=int)
    for flag in ("--attention-backend", "--quantization", "--dtype", "--kv-cache-dtype"):
        parser.add_argument(flag)
    parser.add_argument("--attn-dp-size", "--attention-data-parallel-size", type=int, default=1)
    parser.add_argument("--dcp-size", "--decode-context-parallel-size", type=int, default=1)
    parser.add_argument("--base-gpu-id", type=int, default=0)
    parser.add_argument("--gpu-id-step", type=int, default=1)
    try:
        return parser.parse_known_args(launch.args)[0]
    except argparse.ArgumentError as error:
        raise EngineError(f"engine.launch.args: {error}") from None


def _too_little(budget: Budget, fraction: float, given: float | None, launch: LaunchSettings, card: Gpu) -> str:
    reason = (
        f"the weights take about {in_bytes(budget.weights)} on each of {launch.tp} x {card.name}, "
        f"and a memory fraction of {fraction:g} gives {in_bytes(budget.bytes_at(fraction))}"
    )
    if given and budget.fraction_for(TYPICAL_TOKENS) < 0.92:
        return f"{reason}; take --mem-fraction-static out of engine.launch.args, and draftmill chooses one that fits"
    return f"{reason}; raise engine.launch.tp, or use larger cards or quantised weights"
