"""SGLang's command line."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from draftmill.engines.serving import BLOCK_ALGORITHMS, CORPUS_FILE, Speculation
from draftmill.engines.sglang.attention import made_safe
from draftmill.engines.sglang.layers import DEEPSEEK_CLASSES
from draftmill.recipe import EngineSettings, LaunchSettings
from draftmill.recipe.flags import VARIABLE, value_of
from draftmill.target import Target
from draftmill.target.profiles import KIMI

SAMPLING_FLAG = "--speculative-use-rejection-sampling"
_KIMI_PARSERS = ("--reasoning-parser", "--tool-call-parser")
"""Other families' parsers differ between releases of one profile, and a wrong one can empty every answer."""
_USUAL_CONCURRENCY = str(EngineSettings().concurrency)


def speculative_flags(target: Target, speculation: Speculation) -> list[str]:
    if speculation.ngram:
        corpus = f"{speculation.path}/{CORPUS_FILE}"
        return ngram_flags(speculation.ngram, corpus, speculation.ngram["corpus_tokens"])
    # The drafter would inherit the target's back end, and on some GPUs an MLA target's takes nothing but MLA.
    needs_own_backend = target.architecture in DEEPSEEK_CLASSES and not speculation.uses_mla
    needs_own_backend &= speculation.algorithm not in BLOCK_ALGORITHMS  # SGLang replaces such a back end for those.
    return [
        *("--speculative-algorithm", speculation.algorithm),
        *("--speculative-draft-model-path", speculation.path),
        *draft_flags(speculation),
        *(("--speculative-draft-attention-backend", "flashinfer") if needs_own_backend else ()),
    ]


def draft_flags(speculation: Speculation) -> list[str]:
    flags = shape_flags(*speculation.shape, speculation.algorithm, sampled=speculation.sampled)
    return [*flags, "--speculative-adaptive"] if speculation.adaptive else flags


def shape_flags(steps: int, topk: int, draft_tokens: int, algorithm: str, *, sampled: bool) -> list[str]:
    """SGLang's draft tokens count the one that the target has just produced. DSpark and DFlash2 sample unasked."""
    if algorithm == "DSPARK":  # It refuses a number of draft tokens that is not its block's, but takes another block.
        return ["--speculative-dspark-block-size", str(steps)]
    if algorithm == "DFLASH":
        return ["--speculative-num-draft-tokens", str(draft_tokens)]
    return [
        *("--speculative-num-steps", str(steps)),
        *("--speculative-eagle-topk", str(topk)),
        *("--speculative-num-draft-tokens", str(draft_tokens)),
        *([SAMPLING_FLAG] if sampled else []),
    ]


def ngram_flags(settings: Mapping[str, Any], corpus_path: str, corpus_tokens: int) -> list[str]:
    """`settings` are the fields of an `NgramConfig`."""
    values = {
        "max-trie-depth": settings["max_depth"],
        "max-bfs-breadth": settings["max_breadth"],
        "match-type": settings["match_type"],
    }
    if settings["external_budget"]:
        values["external-corpus-path"] = corpus_path
        values["external-corpus-max-tokens"] = corpus_tokens
        values["external-sam-budget"] = settings["external_budget"]
    flags = ["--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", str(settings["draft_tokens"])]
    return flags + [word for name, value in values.items() for word in (f"--speculative-ngram-{name}", str(value))]


def capture_flags(layer_ids: Sequence[int]) -> list[str]:
    """No drafter runs: the algorithm only names the way in which states are captured."""
    return [
        "--enable-return-aux-hidden-states",
        *("--speculative-algorithm", "EAGLE3"),
        *("--return-aux-hidden-state-layer-ids", *map(str, layer_ids)),
    ]


def model_flags(target: Target) -> list[str]:
    flags = ["--model-path", target.model]
    if target.hub_revision:
        flags += ["--revision", target.hub_revision]
    return [*flags, "--trust-remote-code"] if target.trust_remote_code else flags


def launch_flags(launch: LaunchSettings) -> list[str]:
    return ["--tp-size", str(launch.tp), *launch.args]


def serving_flags(target: Target, speculation: Speculation | None, launch: LaunchSettings | None) -> list[str]:
    """Gives all flags but the model's and the address, both for a server that we launch and for the printed command."""
    args, drafting = launch_flags(launch) if launch else [], []
    if speculation:
        speculation, args = made_safe(target, speculation, args)
        drafting = speculative_flags(target, speculation)
        if not value_of(args, "--max-running-requests"):  # With a drafter, SGLang's own is 48.
            args += ["--max-running-requests", _USUAL_CONCURRENCY]
    parsers = (flag for flag in _KIMI_PARSERS if target.profile.name == KIMI.name and not value_of(args, flag))
    return [*drafting, *(word for flag in parsers for word in (flag, "kimi_k2")), *args]


def launch_command(target: Target, speculation: Speculation | None, launch: LaunchSettings | None) -> str:
    words = ["python", "-m", "sglang.launch_server", *model_flags(target), *serving_flags(target, speculation, launch)]
    own = launch.args if launch else ()
    return " ".join(f'"{word}"' if word in own and VARIABLE.fullmatch(word) else shlex.quote(word) for word in words)
