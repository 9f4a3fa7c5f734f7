"""Fitting a launched vLLM to the cards.

vLLM sizes its own cache, but refuses to start unless one request of the whole context fits there. While it captures,
every card also keeps each running token's states in that cache.
"""

from collections.abc import Sequence

from draftmill.engines.protocol import MemoryFit
from draftmill.engines.server.host import gpus_after_trainer
from draftmill.engines.server.memory import (
    LOADED_SIZE,
    Budget,
    cache_bytes_per_token,
    concurrency_for,
    loaded_bytes,
    smallest_card,
    value_bytes,
)
from draftmill.engines.vllm.command import PROGRAM
from draftmill.errors import EngineError
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import value_of
from draftmill.runtime.excerpts import in_bytes
from draftmill.runtime.gpus import Gpu
from draftmill.target import Target

_FRACTION_FLAG = "--gpu-memory-utilization"
_USUAL_FRACTION = 0.92
"""Given none, vLLM takes this or, on a GPU, all that it measures to be free."""
_ACTIVATION_SHARE = 0.03
_CONTEXT_MARGIN = 2
"""The cache's size is only estimated, so the context is left whole only where it fits this many times."""
# With one of these, the weights or the cache don't take what the arithmetic says.
_BEYOND_THE_ARITHMETIC = (
    *("--cpu-offload-gb", "--offload-", "--kv-cache-memory-bytes", "--nnodes", "--quantization", "--device-ids"),
    *("--pipeline-parallel-size", "-pp", "--enable-expert-parallel", "-ep", "--decode-context-parallel-size", "-dcp"),
)


def beside_trainer(launch: LaunchSettings, target: Target, trainer_gpus: int) -> tuple[str, ...]:
    """Gives the flags that leave room for a trainer on this host's first GPUs."""
    if value_of(launch.args, "--device-ids", _FRACTION_FLAG):
        return ()
    own = gpus_after_trainer(PROGRAM, launch, target, trainer_gpus)
    return ("--device-ids", ",".join(map(str, own))) if own else (_FRACTION_FLAG, "0.5")


def fit_to_gpus(
    settings: EngineSettings, target: Target, weight_bytes: int, gpus: Sequence[Gpu], layers: Sequence[int] = ()
) -> MemoryFit | None:
    """Gives None if this host's cards say nothing about it, and raises an EngineError if it could not start on them."""
    launch = settings.launch
    assert launch
    if any(word.replace("_", "-").startswith(_BEYOND_THE_ARITHMETIC) for word in launch.args):
        return None
    total = smallest_card(gpus, launch.tp, PROGRAM.title)
    if not total:
        return None
    shape = target.shape
    dtype = value_of(launch.args, "--dtype")
    share = loaded_bytes(target, weight_bytes, dtype) / launch.tp
    per_token = cache_bytes_per_token(shape, launch.tp, dtype, value_of(launch.args, "--kv-cache-dtype"))
    if layers:
        per_token += (len(layers) + 1) * shape.hidden_size * value_bytes(dtype)
    budget = Budget(total, LOADED_SIZE * share, per_token)

    given = _given_fraction(launch)
    if share >= budget.bytes_at(given or 1):
        remedy = f"raise {_FRACTION_FLAG} or engine.launch.tp" if given else "raise engine.launch.tp"
        raise EngineError(
            f"the weights take about {in_bytes(budget.weights)} on each of {launch.tp} x {gpus[0].name}, and vLLM may "
            f"use {in_bytes(budget.bytes_at(given or 1))}; {remedy}, or use larger cards or quantised weights"
        )
    fraction = given or _USUAL_FRACTION
    cache_tokens = budget.cache_tokens(fraction - _ACTIVATION_SHARE)
    concurrency = concurrency_for(settings, shape, cache_tokens)
    is_tight = cache_tokens < _CONTEXT_MARGIN * shape.context_length
    flags = ("--max-model-len", "auto") if is_tight and not value_of(launch.args, "--max-model-len") else ()
    return MemoryFit(flags, concurrency, fraction, round(budget.weights), cache_tokens)


def _given_fraction(launch: LaunchSettings) -> float | None:
    given = value_of(launch.args, _FRACTION_FLAG)
    try:
        return float(given) if given else None
    except ValueError:
        raise EngineError(f"engine.launch.args: {_FRACTION_FLAG} takes a number, not {given:.40}") from None
