"""SGLang's command line."""

import shlex
from collections.abc import Sequence

from draftmill.engines.sglang.layers import DEEPSEEK_CLASSES
from draftmill.target import Target


def speculative_flags(target: Target, drafter_path: str, draft_length: int) -> list[str]:
    # The drafter would inherit the target's back end, and on some GPUs an MLA target's takes nothing but MLA.
    uses_mla = target.architecture in DEEPSEEK_CLASSES
    return [
        *("--speculative-algorithm", "EAGLE3"),
        *("--speculative-draft-model-path", drafter_path),
        *("--speculative-num-steps", str(draft_length)),
        *("--speculative-eagle-topk", "1"),
        # SGLang counts the token that the target has just produced.
        *("--speculative-num-draft-tokens", str(draft_length + 1)),
        *(("--speculative-draft-attention-backend", "flashinfer") if uses_mla else ()),
    ]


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


def serve_command(target: Target, drafter_path: str, draft_length: int, extra_flags: Sequence[str] = ()) -> str:
    flags = [*model_flags(target), *speculative_flags(target, drafter_path, draft_length), *extra_flags]
    return shlex.join(["python", "-m", "sglang.launch_server", *flags])
