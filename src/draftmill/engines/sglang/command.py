"""SGLang's command line."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from draftmill.engines.serving import BLOCK_ALGORITHMS, CORPUS_FILE, Speculation
from draftmill.engines.sglang.layers import DEEPSEEK_CLASSES
from draftmill.recipe import LaunchSettings
from draftmill.target import Target

SAMPLING_FLAG = "--speculative-use-rejection-sampling"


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


def launch_command(target: Target, flags: Sequence[str], launch: LaunchSettings | None) -> str:
    own = ["--tp-size", str(launch.tp), *launch.args] if launch else []
    return shlex.join(["python", "-m", "sglang.launch_server", *model_flags(target), *flags, *own])
